"""A network for connect four that reads every line of four cells with the same weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

ROWS, COLUMNS = 6, 7
_LINES = [
    [(row + k * down) * COLUMNS + column + k * across for k in range(4)]
    for row, column in np.ndindex(ROWS, COLUMNS)
    for down, across in [(0, 1), (1, 0), (1, 1), (1, -1)]
    if row + 3 * down < ROWS and 0 <= column + 3 * across < COLUMNS
]
CELLS_OF_LINE = np.eye(ROWS * COLUMNS, dtype=np.float32)[_LINES].sum(1)  # [69, 42]


class LineNetwork(eqx.Module):
    """For each column, the lines through its next cell and the one above; and the mean line."""

    line: eqx.nn.Linear

    def __init__(self, observation: dict[str, jax.Array], key: jax.Array) -> None:
        self.line = eqx.nn.Linear(12, 16, key=key)

    def __call__(self, observation: dict[str, jax.Array]) -> jax.Array:
        own, other = jnp.moveaxis(observation["observation"], -1, 0)  # the top row comes first
        taken = jnp.pad(own + other, [(0, 2), (0, 0)], constant_values=1)
        landing, above = taken[1:-1] - taken[:-2], taken[2:] - taken[1:-1]
        counts = CELLS_OF_LINE @ jnp.stack([own, other, landing], -1).reshape(-1, 3)
        one_hots = jax.nn.one_hot(counts.round().astype(int), 4).reshape(-1, 12)
        lines = jax.nn.relu(jax.vmap(self.line)(one_hots))
        cells = (CELLS_OF_LINE.T @ lines).reshape(ROWS, COLUMNS, -1)
        columns = jnp.einsum("krc,rcf->kcf", jnp.stack([landing, above]), cells)
        return jnp.concatenate([columns.ravel() / 2, lines.mean(0)])

"""A gated recurrent unit (Cho et al. 2014)."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.networks.mlp import Linear


class GRU(eqx.Module):
    of_input: Linear  # each gives the reset gate, the update gate and the candidate
    of_memory: Linear

    @classmethod
    def create(cls, inputs: int, size: int, rng: np.random.Generator) -> Self:
        of_input, of_memory = (
            Linear.orthogonal(rows, 3 * size, 3**0.5, rng, offset=False) for rows in (inputs, size)
        )
        # At first the units keep what they saw for 2 to 20 steps (Tallec and Ollivier 2018).
        # With no bias all would halve it each step, and an early cue would get no gradient.
        of_input.bias[size : 2 * size] = np.log(np.linspace(1, 19, size))
        return cls(of_input, of_memory)

    @property
    def size(self) -> int:
        return len(self.of_memory.weight)

    def __call__(self, x: jax.Array, state: jax.Array) -> jax.Array:
        """The hidden state after an input: [B, F] and [B, M] to [B, M]."""
        return self._gated(self.of_input(x), state)

    def unroll(
        self, x: jax.Array, first: jax.Array, state: jax.Array, present: jax.Array | None = None
    ) -> jax.Array:
        """The hidden state after each row, [T, B, M].

        It is cleared before each `first` row, and stays as it is where an agent is not `present`.
        """

        def later(state: jax.Array, row: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
            projected, first_t, present_t = row
            before = jnp.where(first_t[:, None], 0.0, state)
            state = self._gated(projected, before)
            if present_t is not None:
                state = jnp.where(present_t[:, None], state, before)
            return state, state

        return jax.lax.scan(later, state, (self.of_input(x), first, present))[1]

    def _gated(self, projected: jax.Array, state: jax.Array) -> jax.Array:
        x_reset, x_keep, x_new = jnp.split(projected, 3, axis=-1)
        m_reset, m_keep, m_new = jnp.split(self.of_memory(state), 3, axis=-1)
        keep = jax.nn.sigmoid(x_keep + m_keep)
        new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + m_reset) * m_new)
        return keep * state + (1 - keep) * new

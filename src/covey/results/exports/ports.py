"""The named arrays that an exported policy takes and gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from covey.envs.spaces import masks
from covey.envs.spaces.translation import Spaces
from covey.experience import Leaves


class Port(NamedTuple):
    name: str
    shape: tuple[Any, ...]  # of one row. A number of entities is symbolic.
    dtype: str
    carrier: str | None = None  # what the policy takes it as, if that differs
    origin: tuple[float, ...] = ()  # of each of its rows, from which it counts in 32 bits
    bounds: Mapping[str, Any] = {}  # its `low` and `high`

    @property
    def declared(self) -> tuple[int | str, ...]:
        return tuple(size if isinstance(size, int) else str(size) for size in self.shape)

    @property
    def narrow(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(self.carrier or self.dtype)


class Signature(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    act: Callable[..., Sequence[jax.Array]]  # on one row of each input
    fault: Callable[..., jax.Array]  # likewise: 1 if no action can follow from it, or else 0
    sizes: Mapping[str, int] = {}  # a value for each symbolic size, to try it with


def observation_ports(
    spaces: Spaces, prefix: str, origins: Mapping[str, tuple[float, ...]], with_mask: bool = True
) -> list[Port]:
    fields = spaces.spec.observation
    ports = [
        Port(
            ".".join([f"{prefix}observation", *map(str, route)]),
            field.shape,
            str(leaf.dtype),
            "float64" if field.name in origins else field.dtype,
            origins.get(field.name, ()),
            bounds_of(leaf),
        )
        for route, leaf, field in zip(spaces.routes, spaces.leaves, fields, strict=False)
        if field.role != "critic"
    ]
    beside = (x for x in fields if x.role == "mask" and with_mask)
    return ports + [Port(f"{prefix}action_mask", each.shape, each.dtype) for each in beside]


def action_ports(spaces: Spaces, prefix: str = "") -> list[Port]:
    parts = zip(spaces.action_routes, spaces.action_fields, spaces.action_origins, strict=True)
    return [
        Port(
            ".".join([f"{prefix}action", *map(str, route)]),
            x.shape,
            x.dtype,
            None,
            origin,
            bounds_of(masks.at(spaces.action, route)),
        )
        for route, x, origin in parts
    ]


def bounds_of(leaf: Any) -> dict[str, Any]:
    """One number where all entries share it, and None for an entry without a bound."""
    ends: Any = 0, 1
    if isinstance(leaf, Box):
        ends = leaf.low, leaf.high
    elif isinstance(leaf, Discrete | MultiDiscrete):
        ends = leaf.start, leaf.start + (leaf.n if isinstance(leaf, Discrete) else leaf.nvec) - 1
    found = (np.ravel(x)[: 1 if len(np.unique(x)) == 1 else None] for x in ends)
    plain = [[float(str(x)) if np.isfinite(x) else None for x in each + 0] for each in found]
    return {key: x[0] if len(x) == 1 else x for key, x in zip(("low", "high"), plain, strict=True)}


def fault_unless(sound: Sequence[jax.Array]) -> jax.Array:
    """0 if all those flags are true, and else 1."""
    return 1 - jnp.stack(sound).astype(jnp.int32).min() if sound else jnp.int32(0)


def stateful(
    inputs: list[Port],
    outputs: list[Port],
    frames: int,
    hidden_size: int,
    act: Callable[[Leaves, jax.Array], tuple[list[jax.Array], jax.Array]],
) -> tuple[list[Port], list[Port], Callable[..., Sequence[jax.Array]]]:
    """All that lasts between steps is one vector, which is zeros at an episode's start.

    It holds any hidden state, then for a frame stack a 1 and each input's older frames.
    """
    older = [(frames - 1) * int(np.prod(port.shape)) for port in inputs if frames > 1]
    size = hidden_size + (frames > 1) + sum(older)
    if not size:
        return inputs, outputs, lambda *seen: act(seen, jnp.zeros(0))[0]

    def step(*arrays: jax.Array) -> list[jax.Array]:
        *seen, state = arrays
        kept, start = [jnp.ones(1)] * (frames > 1), hidden_size + 1
        for index, frame in enumerate(seen if frames > 1 else ()):
            before = state[start : (start := start + older[index])].reshape(-1, *frame.shape)
            newest = frame[None].astype(jnp.float32)
            stack = jnp.concatenate([jnp.where(state[hidden_size] > 0, before, newest), newest])
            seen[index] = stack.astype(frame.dtype)
            kept.append(stack[1:].ravel())
        actions, after = act(tuple(seen), state[:hidden_size])
        return [*actions, jnp.concatenate([after] * bool(hidden_size) + kept)]

    state = Port("memory", (size,), "float32")
    return [*inputs, state], [*outputs, state._replace(name="next_memory")], step

"""The leaves of a Gymnasium space: finding them, and converting the values of one."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from covey.envs.spaces import checks
from covey.envs.spaces.checks import MisfitError
from covey.errors import UsageError
from covey.spec import ActionSpec, Choices, Continuous, Field, Mixed

Leaf = Box | Discrete | MultiDiscrete | MultiBinary
Route = tuple[Any, ...]  # the keys that lead to a leaf


def path(route: Route) -> str:
    """As options and a `Spec` name it."""
    return "/".join(map(str, route)) or "observation"


def label(route: Route, role: str = "observation") -> str:
    """As the user's code would."""
    return role + "".join(f"[{key!r}]" for key in route)


def is_under(name: str, key: str) -> bool:
    """Whether the `path` is that key, or lies within it."""
    return f"{name}/".startswith(f"{key}/")


def walk(
    space: Space,
    role: str,
    route: Route = (),
    also: tuple[type, ...] = (),
    but: Sequence[Route] = (),
) -> Iterator[tuple[Route, Any]]:
    """The kinds in `also` count as leaves, and what lies under a route in `but` is left out."""
    if route in but:
        return
    if isinstance(space, Dict | Tuple):
        children = space.items() if isinstance(space, Dict) else enumerate(space)
        for key, child in children:
            yield from walk(child, role, (*route, key), also, but)
    elif isinstance(space, (Leaf, *also)):
        yield route, space
    else:
        raise UsageError(
            f"The {label(route, role)} space is a"
            f" {type(space).__module__}.{type(space).__name__}, which Covey does not support."
            " It takes Gymnasium's Box, Discrete, MultiDiscrete and MultiBinary, Dict and Tuple of"
            " them, and for a single agent's observation also Sequence and Graph. Convert it with a"
            " wrapper: --wrapper module:name."
        )


def leaves_of(space: Space, role: str, but: Sequence[Route] = ()) -> tuple[list[Route], list[Leaf]]:
    found = list(walk(space, role, but=but))
    if not but and not any(field_of(leaf).size for _, leaf in found):
        raise UsageError(f"The {role} space {space} is empty.")
    return [route for route, _ in found], [leaf for _, leaf in found]


def field_of(space: Leaf) -> Field:
    shape, dtype = tuple(int(n) for n in space.shape or ()), str(space.dtype)
    if isinstance(space, Box | MultiBinary):
        return Field(shape, dtype)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    choices, starts = (tuple(np.ravel(x).tolist()) for x in (counts, space.start))
    return Field(shape, dtype, choices, starts)


def part_at(observation: Any, route: Route, terminal: bool = False) -> Any:
    value = observation
    for depth, key in enumerate(route):
        try:
            value = value[key]
        except (KeyError, IndexError, TypeError, ValueError):
            if terminal and value is None:
                return None
            name = label(route[:depth])
            has = f"has the keys {list(value)}" if isinstance(value, Mapping) else None
            raise MisfitError(
                f"The {name} {has or f'is {checks.shown(value)}'}, but its space has a part"
                f" {key!r}. Return every part at every step, or correct the space."
            ) from None
    return value


def assemble(space: Space, leaves: Iterator[Any]) -> Any:
    if isinstance(space, Dict):
        return {key: assemble(child, leaves) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(assemble(child, leaves) for child in space)
    return next(leaves)


class ActionPart:
    """One leaf of an action space, as `size` consecutive numbers of the policy's action."""

    def __init__(self, space: Leaf) -> None:
        self.space = space
        field = field_of(space)
        self.shape, self.size = field.shape, field.size
        self.counts = (2,) * self.size if isinstance(space, MultiBinary) else field.choices
        self.offset, self.scale = np.array(field.starts or [0]), np.array([1])
        self.origin: Any = 0
        if isinstance(space, Box):
            self.low, self.high = (b.ravel().astype(np.float64) for b in (space.low, space.high))
            self.integer = space.dtype is not None and space.dtype.kind != "f"
            # Some environments write "no bound" as the largest float32.
            both = (space.bounded_below & space.bounded_above).ravel()
            both &= (self.low > -1e30) & (self.high < 1e30)
            self.bounded = bool(both.all())
            # Half a unit more at each end gives every integer an equal share of [-1, 1].
            margin = 0.5 if self.integer else 0.0
            low = np.where(both, self.low - margin, -1)
            high = np.where(both, self.high + margin, 1)
            self.offset, self.scale = (high + low) / 2, (high - low) / 2
            if space.dtype == np.float64 and (np.abs(self.offset) > 100 * self.scale).any():
                self.origin = self.offset

    @functools.cached_property
    def _in_float32(self) -> tuple[Any, ...]:
        """For the usual Box, around 0: a scale or None, and bounds. They round as `scaled` does."""
        is_usual = isinstance(self.space, Box) and self.space.dtype == np.float32
        if not is_usual or len(self.shape) != 1 or self.offset.any():
            return ()
        scale, low, high = (x.astype(np.float32)[None] for x in (self.scale, self.low, self.high))
        return None if (scale == 1).all() else scale, low, high

    def to_env(self, actions: np.ndarray) -> Any:
        if isinstance(self.space, Discrete):
            choices, start = actions.ravel().tolist(), self.offset.item()
            return [each + start for each in choices] if start else choices
        if self._in_float32 and actions.dtype == np.float32:
            scale, low, high = self._in_float32
            values = np.minimum(
                np.maximum(actions if scale is None else actions * scale, low), high
            )
            return [values[row] for row in range(len(values))]
        values = self.scaled(actions).astype(self.space.dtype)
        return list(values) if self.shape else [value.reshape(()) for value in values[:, None]]

    def scaled(self, actions: Any, origin: Any = 0) -> Any:
        """[B, size] to [B, *shape], with the values that the space has, less an origin."""
        values = actions * self.scale[None] + (self.offset - origin)[None]
        if isinstance(self.space, Box):
            xp, values = values.__array_namespace__(), values.round() if self.integer else values
            low, high = self.low - origin, self.high - origin
            values = xp.minimum(xp.maximum(values, low[None]), high[None])
        return values.reshape(-1, *self.shape)


def action_spec(parts: list[ActionPart]) -> ActionSpec:
    """All choices share one array and all Boxes another, so that each kind is computed at once."""
    boxes = [part for part in parts if isinstance(part.space, Box)]
    others = [part for part in parts if part not in boxes]
    continuous = Continuous(sum(part.size for part in boxes), all(part.bounded for part in boxes))
    binary = all(isinstance(part.space, MultiBinary) for part in others)
    choices = Choices(tuple(count for part in others for count in part.counts), binary)
    if boxes and others:
        return Mixed(choices, continuous)
    return continuous if boxes else choices

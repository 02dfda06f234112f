"""Translation between Gymnasium's spaces and plain arrays. No other module looks into a space."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from covey.envs import checks, keys
from covey.envs.checks import FieldCheck, MisfitError
from covey.envs.images import Channels, image_of
from covey.errors import UsageError
from covey.spec import Choices, Continuous, Field, Network, Spec

Leaf = Box | Discrete | MultiDiscrete | MultiBinary
Route = tuple[Any, ...]  # the keys that lead to a leaf


class View(NamedTuple):
    """How a policy meets its environment."""

    frames: int = 1
    channels: Channels = "auto"
    screen_size: int = 0  # not 0 if they are an Atari game's screens, shrunk to this
    opponents: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    network: str | None = None  # the user's own


class Spaces:
    """An environment's two spaces, with their `Spec` and the conversions for both."""

    def __init__(self, observation: Space, action: Space, view: View = View()) -> None:  # noqa: B008
        observation, action = keys.plain_space(observation), keys.plain_space(action)
        self.observation, self.action, self.view = observation, action, view
        self.routes, self.leaves = _leaves(observation, "observation")
        self.action_routes, action_leaves = _leaves(action, "action")
        self.action_fields = [_field(leaf) for leaf in action_leaves]
        self._parts = [_ActionPart(leaf) for leaf in action_leaves]
        self._cuts = np.cumsum([part.size for part in self._parts])[:-1]
        fields = tuple(
            replace(
                _field(leaf),
                dtype=checks.carrier(leaf),
                image=image_of(leaf, view.channels, self.field_name(index)),
            )
            if isinstance(leaf, Box)
            else _field(leaf)
            for index, leaf in enumerate(self.leaves)
        )
        self._checks = [
            (self.routes[index], FieldCheck(self.leaves[index], field, self.field_name(index)))
            for index, field in enumerate(fields)
        ]
        nesting = _assemble(observation, iter(range(len(fields))))
        network = Network(view.network, nesting) if view.network else None
        self.spec = Spec(fields, _action_spec(self._parts), view.frames, network=network)

    def split(self, observation: Any, terminal: bool = False) -> list[Any]:
        """An observation's arrays, checked, in the space's order. They may not be copies."""
        arrays = []
        for route, check in self._checks:
            value = _part(observation, route, terminal) if route else observation
            exact = type(value) is np.ndarray and value.shape == check.shape
            arrays.append(value if exact and value.dtype in check.safe else check(value, terminal))
        return arrays

    def checked(self, observation: Any) -> tuple[np.ndarray, ...]:
        """As `split`, for an observation that the user gives, and copied."""
        if self.has_labels:
            observation = keys.to_plain(observation)
        return self.copied(self.split(observation))

    def copied(self, arrays: Sequence[Any]) -> tuple[np.ndarray, ...]:
        pairs = zip(arrays, self.spec.observation, strict=True)
        return tuple(np.array(value, field.dtype) for value, field in pairs)

    def out_of_range(self, arrays: Sequence[np.ndarray], limit: float = np.inf) -> str | None:
        """The first NaN, or value as large as the limit, in one observation, with its place."""
        for index, array in enumerate(arrays):
            if array.dtype.kind == "f" and (beyond := checks.beyond(array, limit)).any():
                element = np.argwhere(beyond)[0].tolist()
                return f"{array[tuple(element)]!s} as its {self.field_name(index)}{element or ''}"
        return None

    @functools.cached_property
    def has_labels(self) -> bool:
        return keys.has_labels(self.observation) or keys.has_labels(self.action)

    def field_name(self, index: int) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.routes[index])

    def to_env(self, actions: np.ndarray) -> Sequence[Any]:
        """From the policy's actions, [B, A], to B new values that the action space contains."""
        if not isinstance(self.action, Dict | Tuple):
            return self._parts[0].to_env(actions)
        columns = zip(self._parts, np.split(actions, self._cuts, axis=1), strict=True)
        values = zip(*(part.to_env(column) for part, column in columns), strict=True)
        return [_assemble(self.action, iter(leaves)) for leaves in values]

    def action_arrays(self, actions: Any) -> list[Any]:
        """As `to_env`, but an array for each leaf of the space, and for JAX's arrays too."""
        bounds = zip(self._parts, [0, *self._cuts], strict=True)
        return [part.scaled(actions[:, start : start + part.size]) for part, start in bounds]

    def from_env(self, action: Any) -> np.ndarray:
        """One of the environment's actions in the policy's space, [A]."""
        values = [functools.reduce(operator.getitem, route, action) for route in self.action_routes]
        pairs = zip(values, self._parts, strict=True)
        parts = [(np.ravel(value) - part.offset) / part.scale for value, part in pairs]
        return np.concatenate(parts).astype(self.spec.action.dtype)

    def mismatch(self, other: "Spaces") -> str | None:
        """Why a policy made for these spaces cannot act in the other ones, if it cannot."""
        if other.spec.team:
            return "it has one agent, not several"
        if self.action != other.action or self.spec.action != other.spec.action:
            return f"its actions are {self.action}, not {other.action}"
        if self._layout() != other._layout():
            return f"its observations are {self.observation}, not {other.observation}"
        return None

    def _layout(self) -> list[tuple[Any, ...]]:
        fields = zip(self.routes, self.spec.observation, strict=True)
        return [(route, field.shape, field.choices, field.starts) for route, field in fields]


class _ActionPart:
    """One leaf of an action space, as `size` consecutive numbers of the policy's action."""

    def __init__(self, space: Leaf) -> None:
        self.space = space
        field = _field(space)
        self.shape, self.size = field.shape, field.size
        self.counts = (2,) * self.size if isinstance(space, MultiBinary) else field.choices
        self.offset, self.scale = np.array(field.starts or [0]), np.array([1])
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

    def to_env(self, actions: np.ndarray) -> Any:
        if isinstance(self.space, Discrete):
            return (actions[:, 0] + self.offset).tolist()
        values = self.scaled(actions).astype(self.space.dtype)
        return list(values) if self.shape else [value.reshape(()) for value in values[:, None]]

    def scaled(self, actions: Any) -> Any:
        """[B, size] to [B, *shape], with the values that the space has."""
        values = actions * self.scale[None] + self.offset[None]
        if isinstance(self.space, Box):
            xp, values = values.__array_namespace__(), values.round() if self.integer else values
            values = xp.minimum(xp.maximum(values, self.low[None]), self.high[None])
        return values.reshape(-1, *self.shape)


def _part(observation: Any, route: Route, terminal: bool) -> Any:
    value = observation
    for depth, key in enumerate(route):
        try:
            value = value[key]
        except (KeyError, IndexError, TypeError, ValueError):
            if terminal and value is None:
                return None
            name = "observation" + "".join(f"[{each!r}]" for each in route[:depth])
            has = f"has the keys {list(value)}" if isinstance(value, Mapping) else None
            raise MisfitError(
                f"The {name} {has or f'is {checks.shown(value)}'}, but its space has a part"
                f" {key!r}. Return every part at every step, or correct the space."
            ) from None
    return value


def _leaves(space: Space, role: str) -> tuple[list[Route], list[Leaf]]:
    found = list(_walk(space, role, ()))
    if not any(_field(leaf).size for _, leaf in found):
        raise UsageError(f"The {role} space {space} is empty.")
    return [route for route, _ in found], [leaf for _, leaf in found]


def _walk(space: Space, role: str, route: Route) -> Iterator[tuple[Route, Leaf]]:
    if isinstance(space, Dict | Tuple):
        children = space.items() if isinstance(space, Dict) else enumerate(space)
        for key, child in children:
            yield from _walk(child, role, (*route, key))
    elif isinstance(space, Leaf):
        yield route, space
    else:
        raise UsageError(
            f"The {role}{''.join(f'[{key!r}]' for key in route)} space is a"
            f" {type(space).__module__}.{type(space).__name__}, which Covey does not support."
            " It takes Gymnasium's Box, Discrete, MultiDiscrete and MultiBinary, and Dict and"
            " Tuple of them. Convert it with a wrapper: --wrapper module:name."
        )


def _field(space: Leaf) -> Field:
    shape, dtype = tuple(int(n) for n in space.shape or ()), str(space.dtype)
    if isinstance(space, Box | MultiBinary):
        return Field(shape, dtype)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    choices, starts = (tuple(np.ravel(x).tolist()) for x in (counts, space.start))
    return Field(shape, dtype, choices, starts)


def _action_spec(parts: list[_ActionPart]) -> Continuous | Choices:
    boxes = [isinstance(part.space, Box) for part in parts]
    if all(boxes):
        return Continuous(sum(part.size for part in parts), all(part.bounded for part in parts))
    if any(boxes):
        raise UsageError(
            "The action space mixes continuous and discrete parts, and Covey needs all of one"
            " kind. Convert one kind with a wrapper: --wrapper module:name."
        )
    binary = all(isinstance(part.space, MultiBinary) for part in parts)
    return Choices(tuple(count for part in parts for count in part.counts), binary)


def _assemble(space: Space, leaves: Iterator[Any]) -> Any:
    if isinstance(space, Dict):
        return {key: _assemble(child, leaves) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(_assemble(child, leaves) for child in space)
    return next(leaves)

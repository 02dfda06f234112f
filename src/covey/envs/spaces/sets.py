"""Where an observation holds entities, and how they are read into padded arrays.

A set is a `Sequence`, a `Graph`, or the rows of some arrays that `--entities` names.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import gymnasium.spaces as gym
import numpy as np

from covey.envs.spaces import checks, masks
from covey.envs.spaces.checks import FieldCheck, MisfitError
from covey.envs.spaces.leaves import Leaf, Route, field_of, is_under, label, part_at, path, walk
from covey.errors import UsageError, suggestion
from covey.spec import Field

MOST_ENTITIES, MOST_EDGES = 1024, 65_536


class Column:
    """One leaf of each entity or edge."""

    def __init__(self, route: Route, name: str, shown: str, row: Leaf) -> None:
        self.route, self.shown, self.row = route, shown, row
        field = replace(field_of(row), name=name, dtype=checks.carrier(row), role="entity")
        is_flag = isinstance(row, gym.MultiBinary) or field.dtype == "bool"
        self.field = replace(field, may_be_flags=is_flag, columns=field.size)
        self._check = functools.cache(lambda n: FieldCheck(row, self.field.repeated(n), shown))

    def padded(self, value: Any, count: int, capacity: int, present: Any = None) -> np.ndarray:
        """A row that is not `present` may hold anything."""
        field = self.field
        found = np.zeros((capacity, *field.shape), field.dtype)
        array = None if present is None else checks.as_numbers(value)
        if array is not None and array.shape == (count, *field.shape):
            filler = np.reshape(field.starts, field.shape) if field.starts else 0
            value = np.where(present.reshape(count, *[1] * len(field.shape)), array, filler)
        if count:
            check = self._check(count)
            is_exact = type(value) is np.ndarray and value.shape == check.shape
            found[:count] = value if is_exact and value.dtype in check.safe else check(value)
        return found


class Read(NamedTuple):
    """One observation's set, as the environment gave it."""

    rows: int
    columns: list[Any]
    present: np.ndarray | None = None
    edges: Sequence[Any] = ()
    links: np.ndarray | None = None


class EntitySet:
    """A `Sequence`. Its leaves are each column and then the flags of those that are present."""

    rows: int | None = None  # that its space fixes
    has_gaps, edge_columns = True, list[Column]()

    def __init__(self, route: Route, space: Any) -> None:
        self.name, self.shown, self.routes, self._space = path(route), label(route), [route], space
        self.columns = self._columns(space.feature_space, self.name, self.shown)

    def fields(self, capacity: int, edges: int) -> list[tuple[Field, str]]:
        """Each with its name for the user."""
        present = Field((capacity,), "bool", name=f"{self.name}/present", role="entity")
        return [
            *((x.field.repeated(capacity), x.shown) for x in self.columns),
            (present, self.shown),
        ]

    def read(self, observation: Any) -> Read:
        value = part_at(observation, self.routes[0])
        is_stacked = self._space.stack or not self.columns[0].route or isinstance(value, Mapping)
        try:
            if is_stacked:
                columns = [masks.at(value, each.route) for each in self.columns]
            else:
                columns = [[masks.at(row, each.route) for row in value] for each in self.columns]
            return Read(len(columns[0]), columns)
        except (KeyError, IndexError, TypeError):
            raise MisfitError(
                f"The {self.shown} is {checks.shown(value)}, but its space is {self._space}."
            ) from None

    def padded(self, read: Read, capacity: int, edges: int) -> list[np.ndarray]:
        present = np.zeros(capacity, bool)
        present[: read.rows] = True if read.present is None else read.present
        pairs = zip(self.columns, read.columns, strict=True)
        return [*(each.padded(x, read.rows, capacity, read.present) for each, x in pairs), present]

    @staticmethod
    def _columns(space: Any, name: str, shown: str) -> list[Column]:
        return [
            Column(route, "/".join([name, *map(str, route)]), shown + label(route, ""), leaf)
            for route, leaf in walk(space, shown)
        ]


class GraphSet(EntitySet):
    """Its leaves go on with each column of the edges, their two ends, and their flags."""

    def __init__(self, route: Route, space: gym.Graph) -> None:
        self.name, self.shown, self.routes, self._space = path(route), label(route), [route], space
        self.columns = self._columns(space.node_space, f"{self.name}/nodes", f"{self.shown}.nodes")
        if space.edge_space is not None:
            self.edge_columns = self._columns(
                space.edge_space, f"{self.name}/edges", f"{self.shown}.edges"
            )

    def fields(self, capacity: int, edges: int) -> list[tuple[Field, str]]:
        links = Field((edges, 2), "int32", name=f"{self.name}/edge_links", role="entity")
        linked = Field((edges,), "bool", name=f"{self.name}/linked", role="entity")
        own = [(each.field.repeated(edges), each.shown) for each in self.edge_columns]
        return [
            *super().fields(capacity, edges),
            *own,
            *((x, f"{self.shown}.edge_links") for x in (links, linked)),
        ]

    def read(self, observation: Any) -> Read:
        value = part_at(observation, self.routes[0])
        try:
            names = gym.GraphInstance._fields
            nodes, edges, given = map(value.get, names) if isinstance(value, Mapping) else value
            columns = [masks.at(nodes, x.route) for x in self.columns]
            count, links = len(columns[0]), np.reshape(() if given is None else given, (-1, 2))
            own = [masks.at(edges, x.route) if len(links) else () for x in self.edge_columns]
            is_whole = given is None or not len(links) or np.shape(given) == links.shape
        except (KeyError, IndexError, TypeError, ValueError):
            is_whole = False
        if not is_whole or links.dtype.kind not in "iuf":
            raise MisfitError(
                f"The {self.shown} is {checks.shown(value)}, and should be a GraphInstance of"
                " nodes, edges and edge_links, which has a row of two nodes for each edge."
            )
        if (wrong := ~((links >= 0) & (links < count) & (links == np.floor(links)))).any():
            edge = int(wrong.any(1).argmax())
            raise MisfitError(
                f"Edge {edge} of the {self.shown} links {links[edge].tolist()}, and there is no"
                f" node {links[wrong][0]} among its {count}. Number the nodes from 0, as they now"
                " stand."
            )
        return Read(count, columns, None, own, links)

    def padded(self, read: Read, capacity: int, edges: int) -> list[np.ndarray]:
        assert read.links is not None
        count, links = len(read.links), np.zeros((edges, 2), np.int32)
        links[:count] = read.links
        own = (
            each.padded(x, count, edges)
            for each, x in zip(self.edge_columns, read.edges, strict=True)
        )
        return [*super().padded(read, capacity, edges), *own, links, np.arange(edges) < count]


class Table(EntitySet):
    """Arrays with a row for each entity, from "KEY,KEY:PRESENT"."""

    rows: int

    def __init__(self, text: str, leaves: Mapping[Route, Any]) -> None:
        keys, _, flags = text.partition(":")
        self.name, self._flags = keys.split(",")[0], None
        if flags:
            self._flags, *others = _named(flags, leaves, text)
            if others or len(leaves[self._flags].shape) != 1:
                raise UsageError(f"In --entities {text}, {flags} should be one flag for each row.")
        found = [route for key in keys.split(",") for route in _named(key, leaves, text)]
        found = [route for route in dict.fromkeys(found) if route != self._flags]
        self.routes = [*found, self._flags] if self._flags else found
        self.has_gaps = bool(flags)
        sizes = {(leaves[route].shape or [0])[0] for route in self.routes}
        if not found or len(sizes) > 1 or 0 in sizes:
            shapes = ", ".join(f"{label(x)} has the shape {leaves[x].shape}" for x in self.routes)
            raise UsageError(
                f"--entities {text} needs arrays with a row for each entity, and {shapes}."
            )
        self.shown, self.rows = label(found[0]), leaves[found[0]].shape[0]
        self.columns = [Column(x, path(x), label(x), row_of(leaves[x], label(x))) for x in found]

    def count_in(self, observation: Any) -> int:
        """Of an observation that need not be of this size."""
        value = part_at(observation, self.routes[0])
        return len(value) if hasattr(value, "__len__") else self.rows

    def read(self, observation: Any) -> Read:
        present = None
        if self._flags is not None:
            given = checks.as_numbers(value := part_at(observation, self._flags))
            if (
                given is None
                or given.shape != (self.rows,)
                or ((present := given != 0) != given).any()
            ):
                raise MisfitError(
                    f"The {label(self._flags)} is {checks.shown(value)}, and should be {self.rows}"
                    " flags: 1 for each row that is an entity, and 0 for the others."
                )
        return Read(self.rows, [part_at(observation, x.route) for x in self.columns], present)


def sets_in(space: Any, tables: Sequence[str]) -> list[EntitySet]:
    leaves = dict(walk(space, "observation", also=(gym.Sequence, gym.Graph)))
    found: list[EntitySet] = [
        GraphSet(route, each) if isinstance(each, gym.Graph) else EntitySet(route, each)
        for route, each in leaves.items()
        if isinstance(each, gym.Sequence | gym.Graph)
    ]
    arrays = {route: each for route, each in leaves.items() if isinstance(each, Leaf)}
    found += [Table(text, arrays) for text in tables if text not in [each.name for each in found]]
    routes = [x.route for each in found if isinstance(each, Table) for x in each.columns]
    if len(set(routes)) < len(routes):
        raise UsageError(f"--entities names {path(max(routes, key=routes.count))} twice.")
    return found


def has_sets(space: Any) -> bool:
    if isinstance(space, gym.Dict | gym.Tuple):
        return any(map(has_sets, space.values() if isinstance(space, gym.Dict) else space))
    return isinstance(space, gym.Sequence | gym.Graph)


def row_of(space: Any, shown: str) -> Leaf:
    """The space of one row, wide enough for all."""
    if isinstance(space, gym.Box):
        return gym.Box(space.low.min(0), space.high.max(0), space.shape[1:], space.dtype.type)
    if isinstance(space, gym.MultiBinary):
        row = space.shape[1:]
        return gym.MultiBinary(row) if row else gym.Box(0, 1, (), cast(Any, np.bool_))
    if (space.nvec != space.nvec[0]).any() or (space.start != space.start[0]).any():
        raise UsageError(f"The rows of the {shown} are entities', so each needs the same options.")
    if space.nvec.ndim == 1:
        return gym.Discrete(space.nvec[0], start=space.start[0])
    return gym.MultiDiscrete(space.nvec[0], space.dtype, start=space.start[0])


def _named(key: str, leaves: Mapping[Route, Any], text: str) -> list[Route]:
    found = [route for route in leaves if is_under(path(route), key)]
    if not found:
        names = list(map(path, leaves))
        raise UsageError(
            f"In --entities {text}, the observation has no array {key}.{suggestion(key, names)} It"
            f" has: {', '.join(names)}."
        )
    return found

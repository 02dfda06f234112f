"""The spaces of an environment with entities. Copies of different sizes share one padded `Spec`.

In the policy's space, a choice among entities has its ordinary options first. So an action, a mask
and every other array mean the same however far they are padded.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium.spaces as gym
import numpy as np

from covey.envs.spaces import keys, masks, sets
from covey.envs.spaces.checks import MisfitError
from covey.envs.spaces.leaves import Route, is_under, part_at
from covey.envs.spaces.masks import Source
from covey.envs.spaces.sets import MOST_EDGES, MOST_ENTITIES, EntitySet, GraphSet, Table
from covey.envs.spaces.translation import Spaces, View
from covey.errors import UsageError, suggestion
from covey.experience import Action
from covey.spec import Choices, Continuous, Entities, Field, MaskSpec, SetSpec, Spec

WIDTH, LAYERS = 32, 2


def spaces_for(observation: Any, action: Any, view: View) -> Spaces:
    """Of one agent."""
    if view.entities or view.act_on or sets.has_sets(observation):
        return EntitySpaces(observation, action, view)
    if view.max_entities or view.max_edges or view.entity_width or view.entity_layers is not None:
        raise UsageError(
            "The options for entities need a Sequence or a Graph in the observation, or --entities."
        )
    return Spaces(observation, action, view)


class EntitySpaces(Spaces):
    """With `grows`, it pads as far as an observation needs. `rows` are other sizes for tables."""

    def __init__(
        self,
        observation: Any,
        action: Any,
        view: View,
        grows: bool = False,
        rows: Sequence[int] = (),
    ) -> None:
        if view.frames > 1:
            raise UsageError(
                "--frame-stack cannot apply to entities, which come and go. Use --recurrent."
            )
        self._wishes, self._grows = view, grows
        self.sets = sets.sets_in(keys.plain_space(observation), view.entities)
        for table, count in zip(self._tables, rows, strict=False):
            table.rows = count
        self._acted = self._acted_on(view.act_on)
        self._mask_routes = list[Route]()
        if self._acted and isinstance(observation, gym.Dict) and masks.KEY in observation.spaces:
            # A mask has the size of the action, so it cannot be an ordinary field.
            self._mask_routes = [(masks.KEY,)]
            self.sets = [each for each in self.sets if each.routes != self._mask_routes]
        self._left_out = [route for each in self.sets for route in each.routes] + self._mask_routes
        own = view._replace(action_mask="none") if self._acted else view
        super().__init__(observation, action, own._replace(network=None))
        self.entity_count, self._ordinary = self._action_rows()
        self._capacities = list(map(self._capacity, self.sets))
        layers = LAYERS if view.entity_layers is None else view.entity_layers
        self.view = view._replace(
            action_mask=self._mask_source() if self._acted else self.view.action_mask,
            ordinary_options=self._ordinary,
            entity_width=view.entity_width or WIDTH,
            entity_layers=layers,
        )
        self.spec = self._with_entities(self.spec)
        self._twins = functools.lru_cache(64)(self._twin)

    def of_copy(self, observation: Any, action: Any, grows: bool) -> Spaces:
        """Those of one copy of the environment, which may be of another size."""
        found = EntitySpaces(observation, action, self.view, grows)
        return found.for_actor if self._unread else found

    def fitting(self, observation: Any, mask: Any) -> Spaces:
        """For an observation of the user's, of any size."""
        observation = keys.to_plain(observation) if self.has_labels else observation
        rows, count = tuple(each.count_in(observation) for each in self._tables), self.entity_count
        if isinstance(self._acted, Table):
            count = rows[self._tables.index(self._acted)]
        elif self._acted:
            given = part_at(observation, (masks.KEY,)) if self._mask_routes else mask
            if given is not None and self.spec.mask and self.view.action_mask != "none":
                count = (masks.size_of(given) - self._ordinary) // self._row_options
            count = max(count, self._acted.read(observation).rows)
        return self._twins(rows, count)

    def split(self, observation: Any, terminal: bool = False) -> list[Any]:
        arrays = super().split(observation, terminal)
        for each, capacity in zip(self.sets, self._capacities, strict=True):
            try:
                arrays += self._padded(each, observation, capacity)
            except MisfitError:
                if not terminal:
                    raise
                fields = each.fields(capacity, self.view.max_edges)
                arrays += [np.zeros(field.shape, field.dtype) for field, _ in fields]
        if self._acted and self.view.action_mask == "observation":  # `include_mask` takes it
            arrays.append(part_at(observation, (masks.KEY,), terminal))
        return arrays

    def include_mask(self, arrays: list[Any], given: Any, live: bool, name: str = "") -> None:
        if not self._acted:
            return super().include_mask(arrays, given, live, name)
        source = self.view.action_mask
        offered = [arrays.pop()] if source == "observation" else []
        offered += [given] * (given is not None or source in masks.PASSED_IN)
        place = name or masks.PLACES.get(source, "")
        try:
            arrays.append(self._mask(arrays[self._present], offered, place))
        except MisfitError:
            if live:
                raise
            arrays.append(np.zeros(self.spec.observation[-1].shape, bool))

    def masks(self, observation: Sequence[Any], frames: int = 1) -> Any:
        if self._acted and self.spec.mask:
            return observation[-1]
        return super().masks(observation, frames)

    def narrowed(self, arrays: Sequence[Any], given: Any) -> Any:
        """`include_mask` has narrowed a mask of entities already."""
        return None if self._acted and self.spec.mask else super().narrowed(arrays, given)

    def field_name(self, index: int) -> str:
        count = len(self.routes)
        return super().field_name(index) if index < count else self._names[index - count]

    def to_env(self, actions: Action) -> Sequence[Any]:
        if self._acted is None:
            return super().to_env(actions)
        if not self._is_choice:
            return super().to_env(_resized(actions, self._parts[0].size))
        is_ordinary = actions < self._ordinary
        own = np.where(is_ordinary, actions + self.entity_count, actions - self._ordinary)
        return super().to_env(own)

    def from_env(self, action: Any, *rows: int) -> Action:
        own = super().from_env(action, *rows)
        if self._acted is None:
            return own
        if not self._is_choice:
            return _resized(own, self.spec.action.size)
        is_known = (own >= 0) & (own < self.entity_count + self._ordinary)
        found = np.where(own < self.entity_count, own + self._ordinary, own - self.entity_count)
        return np.where(is_known, found, -1).astype(np.int32)

    def where_present(self, action: Action, seen: Sequence[Any]) -> Action:
        if self._acted and (kind := self.spec.action.choices) and kind.row:
            return action * np.repeat(seen[self._present], kind.row)
        return action

    def log_unit(self, action: Action, seen: Sequence[Any] = ()) -> float:
        if self._acted and (kind := self.spec.action.continuous):  # one at a bound is left out
            action = np.where(np.repeat(seen[self._present][0], kind.row), action, 1)
        return super().log_unit(action, seen)

    def by_choice(self, probabilities: np.ndarray) -> Any:
        if self._acted is None:
            return super().by_choice(probabilities)
        if not self._is_choice:
            return super().by_choice(probabilities)[: self._parts[0].size]
        return np.roll(probabilities[0, : self._ordinary + self.entity_count], -self._ordinary)

    def mismatch(self, other: Spaces) -> str | None:
        if other.spec.agents:
            return "it has one agent, not several"
        try:
            theirs = EntitySpaces(other.observation, other.action, self.view, grows=True)
        except UsageError as error:
            return str(error).rstrip(".")
        if self._action_outline != theirs._action_outline:
            return f"its actions are {self.action}, not {other.action}"
        unread = self._unread
        if self._layout(unread) != theirs._layout(unread) or self._outline != theirs._outline:
            return f"its observations are {self.observation}, not {other.observation}"
        return None

    @property
    def is_masked(self) -> bool:
        return self.spec.mask is not None

    @property
    def capacity(self) -> int:
        return max(self._capacities)

    @property
    def unsized(self) -> list[str]:
        """The sets whose largest size is unknown."""
        pairs = zip(self.sets, self._capacities, strict=True)
        return [each.shown for each, capacity in pairs if not capacity]

    @property
    def _tables(self) -> list[Table]:
        return [each for each in self.sets if isinstance(each, Table)]

    @property
    def _is_choice(self) -> bool:
        return isinstance(self.action, gym.Discrete)

    @property
    def _row_options(self) -> int:
        return 1 if self._is_choice else sum(self._parts[0].counts) // max(self.entity_count, 1)

    @property
    def _outline(self) -> list[Any]:
        every = [[*each.columns, *each.edge_columns] for each in self.sets]
        return [
            [(x.field.name, x.field.shape, x.field.choices, x.field.starts) for x in own]
            for own in every
        ]

    @property
    def _action_outline(self) -> Any:
        """What must stay the same at another size. An entity's own bounds may differ."""
        if self._acted is None:
            return self.action
        if self._is_choice:
            return self._ordinary, int(self._parts[0].offset[0])
        row = sets.row_of(self.action, "action")
        return type(self.action), row.shape, row if self.spec.action.choices else self.lacks_bounds

    def _acted_on(self, key: str | None) -> EntitySet | None:
        names = {each.name: each for each in self.sets}
        if key is not None and key not in names:
            raise UsageError(
                f"--act-on {key} names no entities.{suggestion(key, names)} "
                + (f"There are: {', '.join(names)}. " * bool(names))
                + f"If they are the rows of an array, add --entities {key}."
            )
        return None if key is None else names[key]

    def _mask_source(self) -> Source:
        wish = self._wishes.action_mask
        is_read = any(route in each.routes for each in self.sets for route in self._mask_routes)
        if self._mask_routes and not (self.spec.action.choices or wish == "none" or is_read):
            raise UsageError(
                f"A continuous action has no mask, so {masks.KEY} would go unread. If it flags the"
                f" real entities, use --entities KEY:{masks.KEY}; if it describes them, --entities"
                f" KEY,{masks.KEY}; or else --action-mask none."
            )
        if not self.spec.action.choices or wish == "none":
            return "none"
        return wish if wish in masks.PASSED_IN else "observation" if self._mask_routes else "none"

    def _action_rows(self) -> tuple[int, int]:
        """The entities that this copy's action has room for, and its ordinary options."""
        acted, view, action = self._acted, self._wishes, self.action
        if acted is None:
            return 0, 0
        if isinstance(action, gym.Dict | gym.Tuple) or not (self._is_choice or action.shape):
            raise UsageError(
                "--act-on needs a Discrete action that chooses an entity, or a Box,"
                f" MultiDiscrete or MultiBinary with a row for each, and the action is {action}."
            )
        size = int(action.n) if isinstance(action, gym.Discrete) else (action.shape or [0])[0]
        ordinary = 0
        if self._is_choice and view.ordinary_options is not None:
            ordinary = view.ordinary_options
        elif self._is_choice:
            ordinary = max(size - (acted.rows or view.max_entities or size), 0)
        if acted.rows not in (None, size - ordinary) or size < ordinary:
            more = f", and {ordinary} more" * bool(ordinary)
            kind = f"option{more}" if self._is_choice else "row"
            raise UsageError(
                f"With --act-on {acted.name}, each of the {acted.rows} entities needs its own"
                f" {kind}, and the action is {action}."
            )
        return size - ordinary, ordinary

    def _capacity(self, own: EntitySet) -> int:
        needed = self.entity_count if own is self._acted else own.rows or 0
        most = self._wishes.max_entities
        is_fixed = most and not self._grows
        if needed > (most if is_fixed else MOST_ENTITIES):
            limit = f"--max-entities is {most}" if is_fixed else f"the limit is {MOST_ENTITIES:,}"
            raise UsageError(
                f"The spaces have room for {needed:,} entities in the {own.shown}, and {limit}."
            )
        return max(needed, most)

    def _with_entities(self, spec: Spec) -> Spec:
        """They follow the ordinary fields, and any mask beside the observation comes last."""
        count, view, found = len(self.routes), self.view, []
        fields, self._names = list(spec.observation[:count]), list[str]()
        for each, capacity in zip(self.sets, self._capacities, strict=True):
            if any(is_under(each.name, key) for key in view.critic_only):
                raise UsageError(
                    f"--critic-only cannot apply to entities, as those of {each.name}."
                )
            first, present = len(fields), len(fields) + len(each.columns)
            for field, name in each.fields(capacity, view.max_edges):
                fields.append(field)
                self._names.append(name)
            edges = range(present + 1, present + 1 + len(each.edge_columns))
            links = len(fields) - 2 if isinstance(each, GraphSet) else None
            found.append(SetSpec(tuple(range(first, present)), present, tuple(edges), links))
        action, mask = spec.action, spec.mask
        acted = self.sets.index(self._acted) if self._acted else None
        if mask and spec.observation[count:]:
            mask = replace(mask, fields=(len(fields),))
            fields += spec.observation[count:]
        if acted is not None:
            self._present = found[acted].present
            action = self._padded_action(self._capacities[acted])
            if action.choices:
                shape = (sum(action.choices.counts),)
                mask = MaskSpec((len(fields),), (shape,), action.choices.counts)
                fields.append(Field(shape, "bool", name="mask", role="mask"))
        self._names.append("action mask")
        is_padded = bool(view.max_entities) or any(each.has_gaps for each in self.sets)
        size = view.entity_width, view.entity_layers or 0
        entities = Entities(tuple(found), acted, self._ordinary, is_padded, *size)
        numbers = {each.routes[0]: number for number, each in enumerate(self.sets)}
        return replace(
            spec,
            observation=tuple(fields),
            action=action,
            mask=mask,
            entities=entities,
            network=self._network(view.network, numbers),
        )

    def _padded_action(self, capacity: int) -> Any:
        own = self.spec.action
        if self._is_choice:
            return Choices((self._ordinary + capacity,))
        sets.row_of(self.action, "action")
        row = own.size // self.entity_count
        if isinstance(own, Choices):
            return replace(own, counts=own.counts[:row] * capacity, row=row)
        assert isinstance(own, Continuous)
        return replace(own, size=row * capacity, row=row)

    def _padded(self, own: EntitySet, observation: Any, capacity: int) -> list[np.ndarray]:
        read, edges = own.read(observation), self.view.max_edges
        if own is self._acted and read.rows > self.entity_count:
            more = ", and raise --max-entities" * bool(self.view.max_entities)
            raise MisfitError(
                f"The {own.shown} has {read.rows:,} entities, and the action has room for"
                f" {self.entity_count:,}. Give it room for the most{more}."
            )
        capacity = self._room(read.rows, capacity, MOST_ENTITIES, own, "entities")
        if read.links is not None:
            edges = self._room(len(read.links), edges, MOST_EDGES, own, "edges")
        return own.padded(read, capacity, edges)

    def _room(self, count: int, capacity: int, limit: int, own: EntitySet, what: str) -> int:
        """Beyond its capacity it doubles, as each size is compiled anew."""
        if count <= capacity and capacity:
            return capacity
        if count > limit or (capacity and not self._grows):
            own_limit = f"--max-{what} is {capacity:,}. Raise that."
            cure = f"the limit is {limit:,}." if count > limit else own_limit
            raise MisfitError(f"The {own.shown} has {count:,} {what}, and {cure}")
        return max(1 << (count - 1).bit_length(), 8)

    def _mask(self, present: np.ndarray, offered: Sequence[Any], name: str) -> np.ndarray:
        """An absent entity cannot be chosen, and its own choice has only the first option."""
        ordinary, width = self._ordinary, self._row_options
        legal = np.concatenate([np.ones(ordinary, bool), present.repeat(width)])
        # That of a Sequence may have flags for only the entities that there are. With ordinary
        # options, its size is what tells a loaded policy their numbers.
        may_be_short = self._acted and not (self._acted.rows or ordinary)
        for value in offered:
            is_short = may_be_short and masks.size_of(value) == width * present.sum()
            count = int(present.sum()) if is_short else self.entity_count
            flags = masks.flattened(value, [count * width + ordinary], name)
            legal[:ordinary] &= flags[count * width :]
            legal[ordinary : ordinary + count * width] &= flags[: count * width]
        if self._is_choice:
            if not legal.any():
                why = f"that the action mask, {name}, allows" if present.any() else "at all"
                raise MisfitError(
                    f"There is no entity to choose {why}, and the episode has not ended. End it"
                    " there, or give the action one more option, such as waiting."
                    + " If it has that, tell it from the entities' with --max-entities."
                    * (not self.view.max_entities and not self._tables)
                )
            return legal
        assert self.spec.action.choices is not None
        counts = self.spec.action.choices.counts[: self.spec.action.choices.row]
        rows, starts = legal.reshape(len(present), width), np.cumsum([0, *counts[:-1]])
        rows[:, starts] |= ~present[:, None]
        if not (any_legal := np.logical_or.reduceat(rows, starts, 1).all(1)).all():
            raise MisfitError(
                f"The action mask, {name}, leaves entity {any_legal.argmin()} no legal option, and"
                " the episode has not ended. Keep one such as doing nothing legal."
            )
        return legal

    def _twin(self, rows: tuple[int, ...], count: int) -> Spaces:
        action: Any = self.action
        if self._acted and count != self.entity_count:
            action = _action_for(action, count, self._ordinary)
        return EntitySpaces(self.observation, action, self.view, True, rows)


def _action_for(action: Any, count: int, ordinary: int) -> Any:
    """That space with room for so many entities."""
    if count + ordinary < 1:
        raise MisfitError("There is no entity to act on.")
    if isinstance(action, gym.Discrete):
        return gym.Discrete(count + ordinary, start=action.start)
    shape, own = (count, *action.shape[1:]), action
    if isinstance(action, gym.MultiBinary):
        return gym.MultiBinary(shape)
    if isinstance(action, gym.MultiDiscrete):
        return gym.MultiDiscrete(
            np.resize(own.nvec, shape), own.dtype, start=np.resize(own.start, shape)
        )
    if (own.low != own.low[0]).any() or (own.high != own.high[0]).any():
        raise MisfitError(
            f"Each entity's action has bounds of its own, and those of {count} entities are"
            " unknown. Use policy.for_env(env)."
        )
    return gym.Box(np.resize(own.low, shape), np.resize(own.high, shape), shape, own.dtype.type)


def _resized(rows: np.ndarray, size: int) -> np.ndarray:
    """Cut or padded along its last axis."""
    found = np.zeros((*rows.shape[:-1], size), rows.dtype)
    found[..., : rows.shape[-1]] = rows[..., :size]
    return found

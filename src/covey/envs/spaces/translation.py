"""Translation between Gymnasium's spaces and plain arrays."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from covey.envs.sources.conventions import Convention
from covey.envs.spaces import checks, keys, masks
from covey.envs.spaces.checks import FieldCheck, MisfitError
from covey.envs.spaces.fields import fields_of
from covey.envs.spaces.images import Channels
from covey.envs.spaces.leaves import (
    ActionPart,
    Route,
    action_spec,
    assemble,
    field_of,
    is_under,
    label,
    leaves_of,
    part_at,
)
from covey.envs.spaces.masks import Source
from covey.errors import UsageError, suggestion
from covey.experience import Action, action_mask, join_action, split_action
from covey.spec import FORMAT, Field, MaskSpec, Network, Origins, Spec


class View(NamedTuple):
    """How a policy meets its environment."""

    frames: int = 1
    channels: Channels = "auto"
    screen_size: int = 0  # not 0 if they are an Atari game's frames, shrunk to this
    opponents: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    network: str | None = None  # the user's own
    action_mask: masks.Source = "none"
    sides: tuple[tuple[str, ...], ...] = ()  # any agents that are left out make one more
    self_play: bool = False
    convention: Convention = "parallel"  # in which a team's environment is written
    format: int = FORMAT  # in which the run began
    origins: Origins = ()
    critic_only: tuple[str, ...] = ()  # parts of the observation, by their paths
    signals: tuple[str, ...] = ()  # keys of `info`
    entities: tuple[str, ...] = ()  # the tables whose rows are, as "KEY:PRESENT"
    act_on: str | None = None
    max_entities: int = 0  # that a set is padded to; 0 leaves it to the spaces
    max_edges: int = 0
    ordinary_options: int | None = None  # of a choice among entities, if known from another size
    entity_width: int = 0
    entity_layers: int | None = None
    columns: str = ""  # of the logs that it learned from, as JSON


class Spaces:
    """An environment's two spaces, with their `Spec` and the conversions for both."""

    _unread: Sequence[Route] = ()
    _left_out: Sequence[Route] = ()  # of the observation, for a subclass to read

    def __init__(self, observation: Space, action: Space, view: View = View()) -> None:  # noqa: B008
        observation, action = keys.plain_space(observation), keys.plain_space(action)
        self.observation, self.action, self._format = observation, action, view.format
        self.routes, self.leaves = leaves_of(observation, "observation", self._left_out)
        self.action_routes, action_leaves = leaves_of(action, "action")
        self.action_fields = [field_of(leaf) for leaf in action_leaves]
        self._parts = [ActionPart(leaf) for leaf in action_leaves]
        self._lone_part = None if isinstance(action, Dict | Tuple) else self._parts[0]
        fields = fields_of(
            self.routes, self.leaves, view.channels, view.critic_only, bool(view.network)
        )
        self._checks: list[tuple[Route, Any]] = [
            (route, FieldCheck(leaf, field, label(route)))
            for route, leaf, field in zip(self.routes, self.leaves, fields, strict=True)
        ]
        self._inputs = [x for x, field in zip(self.routes, fields, strict=True) if field.is_input]
        spec = Spec(
            fields,
            action_spec(self._parts),
            view.frames,
            network=self._network(view.network),
            format=view.format,
            origins=view.origins,
            signals=view.signals,
        )
        self.spec, source = self._masked(spec, view.action_mask)
        self.view = view._replace(action_mask=source)  # "none" if the wish cannot be met

    def of_copy(self, observation: Space, action: Space, grows: bool) -> "Spaces":
        """For one copy of the environment. Only those with entities may differ."""
        return self

    def fitting(self, observation: Any, mask: Any) -> "Spaces":
        """Likewise, for one observation of the user's."""
        return self

    @property
    def is_masked(self) -> bool:
        return self.view.action_mask != "none"

    @functools.cached_property
    def for_actor(self) -> "Spaces":
        """These, with zeros for what only critics see, whether an observation has that or not."""
        if not (hidden := self.spec.places("critic")):
            return self
        twin, fields = copy.copy(self), self.spec.observation
        twin._checks = [
            ((), _Unread(fields[index])) if index in hidden else each
            for index, each in enumerate(self._checks)
        ]
        twin._unread = [self.routes[index] for index in hidden]
        return twin

    def refuse_unfit_critic_only(self) -> None:
        everyone = [own.spec.observation for _, own in self.agent_spaces()]
        names = [field.name for fields in everyone for field in fields if field.role != "mask"]
        for key in self.view.critic_only:
            if not any(isinstance(own.observation, Dict) for _, own in self.agent_spaces()):
                raise UsageError(
                    f"--critic-only {key} names a part of a Dict observation, and this is none."
                    " Put what the policy may see and the rest under two keys."
                )
            if not any(is_under(name, key) for name in names):
                raise UsageError(
                    f"The observation has no part {key}.{suggestion(key, names)} --critic-only"
                    f" takes any of: {', '.join(dict.fromkeys(names))}."
                )
            if key.split("/")[0] == masks.KEY:
                raise UsageError(f"A policy needs its {masks.KEY}, so that is not --critic-only.")
        if not all(any(x.is_input or x.role == "entity" for x in fields) for fields in everyone):
            raise UsageError("--critic-only names every part, so the policy would see nothing.")

    def split(self, observation: Any, terminal: bool = False) -> list[Any]:
        """An observation's arrays, checked, in the space's order. They may not be copies."""
        arrays = []
        for route, check in self._checks:
            value = part_at(observation, route, terminal) if route else observation
            exact = type(value) is np.ndarray and value.shape == check.shape
            arrays.append(value if exact and value.dtype in check.safe else check(value, terminal))
        return arrays

    def include_mask(self, arrays: list[Any], given: Any, live: bool, name: str = "") -> None:
        """Check the mask among those arrays, or append the one that is `given` beside them.

        Where the episode is no longer `live`, anything will do.
        """
        spec, source = self.spec.mask, self.view.action_mask
        assert spec is not None
        value = given if source in masks.PASSED_IN else [arrays[index] for index in spec.fields]
        name = name if name and source in masks.PASSED_IN else masks.PLACES[source]
        try:
            if source in masks.PASSED_IN:
                self._refuse_unordered(masks.holds_dict(value), name)
            mask = masks.checked(value, spec.counts, self._choice_routes, name)
        except MisfitError:
            if live:
                raise
            mask = np.zeros(sum(spec.counts), bool)
        if source in masks.PASSED_IN:
            arrays.append(mask)

    def mask_in(self, holder: Any) -> Any:
        """Of an info or an observation, as the environment gave it; None if it has none."""
        return holder.get(masks.KEY) if isinstance(holder, Mapping) else None

    def masks(self, observation: Sequence[Any], frames: int = 1) -> Any:
        """The legal options, [..., options], of observations with any first axes; or None."""
        return self.spec.mask and action_mask(self.spec.mask, tuple(observation), frames)

    def narrowed(self, arrays: Sequence[Any], given: Any) -> Any:
        """One observation's mask, narrowed by the user's own. None if there are no choices."""
        if (choices := self.spec.action.choices) is None:
            if given is not None:
                raise UsageError("A mask applies to discrete actions, and these are continuous.")
            return None
        mask = self.masks(arrays) if self.spec.mask else np.ones(sum(choices.counts), bool)
        if given is not None:
            self._refuse_unordered(masks.holds_dict(given), "as passed")
            mask &= masks.checked(given, choices.counts, self._choice_routes, "as passed")
            masks.refuse_empty(mask, choices.counts, "together with the observation's")
        return mask

    def checked(self, observation: Any, mask: Any = None, live: bool = True) -> tuple[Any, ...]:
        """As `split` and `include_mask`, for an observation that the user gives, and copied."""
        arrays = self.split(keys.to_plain(observation) if self.has_labels else observation)
        if self.spec.mask:
            self.include_mask(arrays, mask, live, "as passed")
        return self.copied(arrays)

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

    @property
    def lacks_bounds(self) -> bool:
        """Whether some continuous action does."""
        parts = (own.spec.action.continuous for _, own in self.agent_spaces())
        return any(each and not each.bounded for each in parts)

    def field_name(self, index: int) -> str:
        return label(self.routes[index]) if index < len(self.routes) else "action mask"

    def action_entries(self) -> Iterator[tuple[str, range]]:
        """The name of each number of an action, and its options unless it is continuous."""
        for route, part in zip(self.action_routes, self._parts, strict=True):
            name, starts = label(route, "action"), np.resize(part.offset, part.size)
            for index, place in enumerate(np.ndindex(part.shape)):
                start, count = (starts[index], part.counts[index]) if part.counts else (0, 0)
                yield name + str(list(place)) * (part.size > 1), range(start, start + count)

    def to_env(self, actions: Action) -> Sequence[Any]:
        """From the policy's actions, [B, A], to B new values that the action space contains."""
        if self._lone_part is not None:
            return self._lone_part.to_env(actions)
        values = zip(*map(ActionPart.to_env, self._parts, self._columns(actions)), strict=True)
        return [assemble(self.action, iter(leaves)) for leaves in values]

    def action_arrays(self, actions: Action, from_origins: bool = False) -> list[Any]:
        """As `to_env`, but an array for each leaf of the space, and for JAX's arrays too."""
        pairs = zip(self._parts, self._columns(actions), strict=True)
        return [part.scaled(x, part.origin if from_origins else 0) for part, x in pairs]

    @property
    def action_origins(self) -> list[tuple[float, ...]]:
        """For each leaf, the middle of its bounds if 32 bits could not hold an action beside it."""
        return [tuple(np.ravel(x.origin).tolist()) if np.any(x.origin) else () for x in self._parts]

    def batch_to_env(self, actions: Action) -> Any:
        """As `to_env`, but one value with a first axis, as a vector environment takes."""
        pairs = zip(self.action_arrays(actions), self.action_fields, strict=True)
        in_numpy = isinstance(jax.tree.leaves(actions)[0], np.ndarray)
        narrow = np.dtype if in_numpy else jax.dtypes.canonicalize_dtype
        return self.assembled_action([array.astype(narrow(field.dtype)) for array, field in pairs])

    def split_batch(self, observation: Any, terminal: np.ndarray) -> list[np.ndarray]:
        """As `split`, for a vector environment's, and copied."""
        arrays = []
        for (route, check), field in zip(self._checks, self.spec.observation, strict=False):
            value = part_at(observation, route, False)
            shape = getattr(value, "shape", None)
            if shape != (len(terminal), *check.shape) or value.dtype not in check.safe:
                if not np.iterable(value) or len(value) != len(terminal):  # type: ignore[arg-type]
                    raise MisfitError(
                        f"The observations are {checks.shown(value)}, and should have a first axis"
                        f" for its {len(terminal)} copies."
                    )
                value = list(map(check, value, terminal))
            arrays.append(np.array(value, field.dtype))
        return arrays

    def from_env(self, action: Any, *rows: int) -> Action:
        """One of the environment's actions in the policy's space, [A], or so many rows of them."""
        choices, continuous = list[np.ndarray](), list[np.ndarray]()
        for route, part in zip(self.action_routes, self._parts, strict=True):
            value = np.reshape(masks.at(action, route), (*rows, -1)) - part.offset
            scale = np.where(part.scale > 0, part.scale, 1)  # a Box's bounds may be equal
            (choices if part.counts else continuous).append(value / scale)
        return join_action(
            np.concatenate(choices, -1).astype(np.int32) if choices else None,
            np.concatenate(continuous, -1).astype(np.float32) if continuous else None,
        )

    def log_unit(self, action: Action, seen: Sequence[Any] = ()) -> float:
        """What the log-density of one action gains from the environment's units to the policy's."""
        batch = jax.tree.map(lambda x: x[None], action)
        pairs = zip(self._parts, self._columns(batch), strict=True)
        scales = (part.scale[np.abs(x[0]) != 1] for part, x in pairs if not part.counts)
        return sum(float(np.log(scale[scale > 0]).sum()) for scale in scales)

    def checked_action(self, action: Any) -> Action:
        """As `from_env`, for one that the user gives."""
        spec, found = self.spec.action, None
        with suppress(KeyError, IndexError, TypeError, ValueError):
            plain = keys.to_plain(action) if self.has_labels else action
            if not any(np.any(np.mod(masks.at(plain, route), 1)) for route in self._choice_routes):
                found = self.from_env(plain)
        shapes = jax.tree.map(np.shape, spec.zeros())
        if found is not None and jax.tree.map(np.shape, found) == shapes:
            choices, continuous = split_action(spec, found)
            most = 1 + 1e-6 if spec.continuous and spec.continuous.bounded else np.inf
            fits = not spec.choices or ((choices >= 0) & (choices < spec.choices.counts)).all()
            if fits and (continuous is None or (np.abs(continuous) < most).all()):
                return found
        raise UsageError(f"The action {checks.shown(action)} is not in {self.action}.")

    def where_present(self, action: Action, seen: Sequence[Any]) -> Action:
        """The user's action, with 0 for each entity that is absent from that observation."""
        return action

    def assembled(self, arrays: Sequence[Any]) -> Any:
        """The inverse of `split`."""
        return assemble(self.observation, iter(arrays))

    def assembled_action(self, arrays: Sequence[Any]) -> Any:
        return assemble(self.action, iter(arrays))

    def by_choice(self, probabilities: np.ndarray) -> Any:
        """From [C, max(counts)]: an array for a lone choice, or else a list with one for each."""
        assert self.spec.action.choices is not None
        counts = self.spec.action.choices.counts
        rows = [np.array(row[:count]) for row, count in zip(probabilities, counts, strict=True)]
        return rows[0] if len(rows) == 1 else rows

    def for_user(self, answer: Any, observation: Any) -> Any:
        """What a policy gives, under the keys that its user knows."""
        return keys.answering(answer) if self.has_labels else answer

    def agent_spaces(self) -> list[tuple[list[Any], "Spaces"]]:
        """Each group of homogeneous agents, and the spaces of one of them."""
        return [([], self)]

    def mismatch(self, other: "Spaces") -> str | None:
        """Why a policy made for these spaces cannot act in the other ones, if it cannot."""
        if other.spec.agents:
            return "it has one agent, not several"
        if other.spec.entities:
            return "it was made without entities"
        if self.action != other.action or self.spec.action != other.spec.action:
            return f"its actions are {self.action}, not {other.action}"
        if self._layout(self._unread) != other._layout(self._unread):
            return f"its observations are {self.observation}, not {other.observation}"
        return None

    def _network(self, name: str | None, sets: Mapping[Route, int] = {}) -> Network | None:
        """It gets each input, and then each of some sets of entities, where the space has it."""
        places = {route: number for number, route in enumerate(self._inputs)}
        places |= {route: len(self._inputs) + number for route, number in sets.items()}

        def nested(space: Space, route: Route) -> Any:
            if isinstance(space, Dict):
                return {key: nested(child, (*route, key)) for key, child in space.items()}
            if isinstance(space, Tuple):
                return tuple(nested(child, (*route, key)) for key, child in enumerate(space))
            return places.get(route)

        nesting = nested(self.observation, ())
        is_partial = self._left_out or len(self._inputs) < len(self.routes)
        return Network(name, _pruned(nesting) if is_partial else nesting) if name else None

    def _layout(self, but: Sequence[Route]) -> list[tuple[Any, ...]]:
        fields = zip(self.routes, self.spec.observation, strict=False)  # without an added mask
        return [(route, f.shape, f.choices, f.starts) for route, f in fields if route not in but]

    def _columns(self, actions: Action) -> Iterator[Any]:
        """Each part's numbers, [B, size]."""
        arrays, starts = split_action(self.spec.action, actions), [0, 0]
        for part in self._parts:
            kind = int(isinstance(part.space, Box))
            yield arrays[kind][:, starts[kind] : starts[kind] + part.size]
            starts[kind] += part.size

    @functools.cached_property
    def _choice_routes(self) -> list[Route]:
        pairs = zip(self.action_routes, self._parts, strict=True)
        return [route for route, part in pairs if part.counts]

    def _refuse_unordered(self, has_keys: bool, name: str) -> None:
        if not has_keys and self._sorted_keys:
            raise MisfitError(
                f"The action mask, {name}, does not say which flags belong to which of"
                f" {self._sorted_keys}. A Dict space sorts its keys, so they need not be in the"
                " order in which you wrote them. Give the mask as a dict with those keys."
            )

    @functools.cached_property
    def _sorted_keys(self) -> list[Any]:
        return masks.sorted_keys(self.action, self._choice_routes) if self._format >= 3 else []

    def _masked(self, spec: Spec, wish: Source) -> tuple[Spec, Source]:
        if wish == "none" or spec.action.choices is None:
            return spec, "none"
        counts, fields = spec.action.choices.counts, spec.observation
        if wish in masks.PASSED_IN:
            fields += (Field((sum(counts),), "bool", name="mask", role="mask"),)
            places = [len(fields) - 1]
        else:
            places, has_keys = masks.places_in(self.routes, self._choice_routes)
            wish = "observation" if places else "none"
            self._refuse_unordered(has_keys or not places, masks.PLACES["observation"])
        mask = MaskSpec(tuple(places), tuple(fields[i].shape for i in places), counts)
        return replace(spec, observation=fields, mask=mask if places else None), wish


class _Unread:
    """Takes the place of a field's check."""

    shape = None

    def __init__(self, field: Field) -> None:
        self._zeros = np.zeros(field.shape, field.dtype)

    def __call__(self, observation: Any, terminal: bool) -> np.ndarray:
        return self._zeros


def _pruned(tree: Any) -> Any:
    """Without the keys that hold nothing but None."""
    if not isinstance(tree, dict):
        return tree
    return {key: _pruned(part) for key, part in tree.items() if jax.tree.leaves(part)}

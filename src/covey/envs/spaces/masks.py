"""Action masks: where an environment offers one, its checks, and actions that obey it.

A mask has a flag for each option of each choice, laid end to end.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Dict, Space

from covey.envs.spaces import checks
from covey.envs.spaces.checks import MisfitError
from covey.envs.spaces.leaves import Route
from covey.errors import UsageError
from covey.experience import Action, join_action, split_action
from covey.spec import ActionSpec, JointAction

Source = Literal["auto", "observation", "info", "method", "none"]

KEY = "action_mask"
PLACES = {
    "observation": "observation['action_mask']",
    "info": "info['action_mask']",
    "method": "action_masks()",
}
PASSED_IN: tuple[Source, ...] = ("info", "method")  # a policy cannot find these in the observation


def checked(value: Any, counts: Sequence[int], routes: Sequence[Route], name: str) -> np.ndarray:
    """As one flat array. `routes` lead to the discrete parts of the action, which order a dict."""
    if holds_dict(value):
        try:
            value = [at(value, route) for route in routes]
        except (KeyError, IndexError, TypeError):
            raise MisfitError(
                f"The action mask, {name}, is {checks.shown(value)}. It needs a part for each"
                f" of {[list(route) for route in routes]}."
            ) from None
    mask = flattened(value, counts, name)
    refuse_empty(mask, counts, name)
    return mask


def flattened(value: Any, counts: Sequence[int], name: str) -> np.ndarray:
    parts = list(_arrays(value))
    if not parts or any(part is None for part in parts):
        raise MisfitError(
            f"The action mask, {name}, is {checks.shown(value)}. While the episode goes on, it"
            f" should be {sum(counts)} flags: 1 for each legal action, and 0 for the others."
            " To ignore it, use --action-mask none."
        )
    flags = parts[0].ravel() if len(parts) == 1 else np.concatenate(parts, axis=None)
    if len(flags) != sum(counts):
        sizes = f" ({' + '.join(map(str, counts))}, one choice after another)" * (len(counts) > 1)
        raise MisfitError(
            f"The action mask, {name}, has {len(flags)} flags, and the action has {sum(counts)}"
            f" options{sizes}. Give a flag for each, or ignore it with --action-mask none."
        )
    if len(counts) > 1 and (len(parts) > 1 or parts[0].ndim > 1):
        _refuse_other_parts(
            [row.size for part in parts for row in np.atleast_2d(part)], counts, name
        )
    mask = flags.astype(bool)
    if flags.dtype != bool and (odd := flags != mask).any():
        raise MisfitError(
            f"The action mask, {name}, holds {flags[odd][0]!s}. Use 1 or True for a legal action,"
            " and 0 or False for the others."
        )
    return mask


def places_in(routes: Sequence[Route], choices: Sequence[Route]) -> tuple[list[int], bool]:
    """Which of an observation's leaves hold its mask, and whether those have keys.

    A mask with the action's structure is read in the order of the `choices`, whatever its own.
    """
    found = {route[1:]: place for place, route in enumerate(routes) if route[:1] == (KEY,)}
    places = [i for part in choices for route, i in found.items() if route[: len(part)] == part]
    has_keys = any(isinstance(key, str) for route in found for key in route)
    if len(places) < len(found) and has_keys and len(choices) > 1:
        raise UsageError(
            "The parts of observation['action_mask'] are not those of the action. Give it"
            " the action's structure, or use --action-mask none."
        )
    return places if len(places) == len(found) else list(found.values()), has_keys


def sorted_keys(action: Space, choices: Sequence[Route]) -> list[Any]:
    """Those of the action's choices, if a Dict may have put them in another order."""
    for one, other in itertools.pairwise(choices):
        depth = next(i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
        if isinstance(parent := at(action, one[:depth]), Dict):
            with suppress(TypeError):  # keys that cannot be compared stay as they were written
                if list(parent) == sorted(parent):
                    keys = (route[depth] for route in choices if route[:depth] == one[:depth])
                    return list(dict.fromkeys(keys))
    return []


def size_of(value: Any) -> int:
    return sum(part.size for part in _arrays(value) if part is not None)


def refuse_empty(mask: np.ndarray, counts: Sequence[int], name: str) -> None:
    for number, options in enumerate(by_choice(mask, counts)):
        if not np.count_nonzero(options):
            which = f" for choice {number}" * (len(counts) > 1)
            raise MisfitError(
                f"The action mask, {name}, leaves no legal action{which}, and the episode has not"
                " ended. End it there, or keep an action such as doing nothing legal."
            )


def by_choice(mask: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
    ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [mask[..., start:end] for start, end in ends]


def random_action(spec: ActionSpec, mask: Any, rng: np.random.Generator, *rows: int) -> Action:
    """Uniform over the legal ones. The mask is [*rows, options] or None, or a tuple by group."""
    if isinstance(spec, JointAction):
        pairs = zip(spec.groups, mask or [None] * len(spec.groups), strict=True)
        return tuple(random_action(g.spec.action, m, rng, *rows, len(g.names)) for g, m in pairs)
    choices = continuous = None
    if spec.choices and mask is None:
        choices = rng.integers(spec.choices.counts, size=(*rows, spec.choices.size))
    elif spec.choices:
        lots = by_choice(np.where(mask, rng.random(mask.shape), -1), spec.choices.counts)
        choices = np.stack([each.argmax(-1) for each in lots], axis=-1)
    if kind := spec.continuous:
        shape = (*rows, kind.size)
        continuous = rng.uniform(-1, 1, shape) if kind.bounded else rng.normal(size=shape)
    return join_action(
        None if choices is None else choices.astype(np.int32),
        None if continuous is None else continuous.astype(np.float32),
    )


def made_legal(spec: ActionSpec, mask: Any, wanted: Action, other: Action) -> Action:
    """With the other action's choices in place of those that the mask forbids."""
    if mask is None:
        return wanted
    if isinstance(spec, JointAction):
        return tuple(
            map(made_legal, (group.spec.action for group in spec.groups), mask, wanted, other)
        )
    (choices, continuous), (others, _) = split_action(spec, wanted), split_action(spec, other)
    return join_action(np.where(_allows(spec, mask, choices), choices, others), continuous)


def is_legal(spec: ActionSpec, mask: Any, action: Action) -> bool:
    if mask is None:
        return True
    if isinstance(spec, JointAction):
        return all(map(is_legal, (group.spec.action for group in spec.groups), mask, action))
    return bool(_allows(spec, mask, split_action(spec, action)[0]).all())


def _allows(spec: ActionSpec, mask: np.ndarray, choices: np.ndarray) -> np.ndarray:
    assert spec.choices is not None
    return np.take_along_axis(mask, choices + np.cumsum([0, *spec.choices.counts[:-1]]), -1)


def _refuse_other_parts(sizes: list[int], counts: Sequence[int], name: str) -> None:
    if max(sizes) > 1 and not {*itertools.accumulate(sizes)} <= {*itertools.accumulate(counts)}:
        raise MisfitError(
            f"The action mask, {name}, has parts of {sizes} flags, and the action's choices have"
            f" {list(counts)} options. Give them in that order."
        )


def holds_dict(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_dict, value))
    return isinstance(value, Mapping)


def at(value: Any, route: Route) -> Any:
    return functools.reduce(operator.getitem, route, value)


def _arrays(value: Any) -> Iterator[Any]:
    """None for a part that is no numbers. The None that Gymnasium has for a Box is left out."""
    if (array := checks.as_numbers(value)) is not None:
        yield array
    elif isinstance(value, list | tuple):
        yield from (array for part in value if part is not None for array in _arrays(part))
    else:
        yield None

"""A dataset's episodes as rollouts, checked against the spaces that they are read for."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from covey.envs.sources.datasets import COLUMNS, key_for, opened, plain
from covey.envs.spaces import checks, masks
from covey.envs.spaces.checks import MisfitError, hidden_by_constant
from covey.envs.spaces.leaves import label
from covey.envs.spaces.masks import at
from covey.envs.spaces.translation import Spaces
from covey.errors import UsageError
from covey.experience import Observation, Rollout, join_action, split_action

_EPISODES_OF_REWARDS = 20  # that show whether a constant hides their differences
_ACCEPTED = "accept_jpeg"  # in a dataset's metadata


def episodes(name: str, spaces: Spaces, is_own: bool = False) -> Iterator[Rollout]:
    """Each as a checked rollout of single frames, [T, 1], whose final row is `last`.

    The spaces are an environment's, unless they are the dataset's own.
    """
    if spaces.spec.agents:
        raise UsageError(f"A Minari dataset such as {name} holds one agent, and here are several.")
    with opened(name) as (dataset, metadata):
        columns = None if is_own or spaces.spec.entities else metadata.get(COLUMNS)
        if difference := None if columns else _mismatch(dataset, spaces):
            raise UsageError(f"The dataset {name} does not fit this environment: {difference}.")
        is_checked = spaces.view.format >= 3  # an earlier run goes on as it was
        if is_checked and metadata.get("jpeg_encoding", True) and not metadata.get(_ACCEPTED):
            _refuse_jpeg(name, dataset.storage.data_path, spaces)
        some = itertools.islice(dataset.iterate_episodes(), _EPISODES_OF_REWARDS)
        if is_checked and (cause := hidden_by_constant(np.hstack([x.rewards for x in some]))):
            raise UsageError(f"In the dataset {name}, {cause}")
        for episode in filter(len, dataset.iterate_episodes()):
            try:
                episode = _laid_out(episode, columns, spaces) if columns else episode
                rollout = _rollout(episode, spaces)
                if is_checked:
                    declared = None if columns else dataset.observation_space
                    _refuse_other_units(episode, rollout, declared, spaces)
            except MisfitError as misfit:
                raise UsageError(
                    f"In episode {episode.id} of the dataset {name}: {misfit}"
                ) from None
            column = jax.tree.map(lambda x: x[:, None], _clipped(rollout, spaces))
            yield column._replace(env=np.zeros(1, np.int32))


def _laid_out(episode: Any, columns: Sequence[dict[str, Any]], spaces: Spaces) -> Any:
    """Columns fill an array in their order. Each part of a Dict takes those that its key begins."""

    def simple(name: Any) -> str:
        return re.sub(r"\W", "", plain(name))

    def filled(role: str, given: Any, space: Space, routes: Sequence[Any]) -> list[np.ndarray]:
        own, found = [x for x in columns if x["role"] == role], []
        if unknown := [x["name"] for x in own if x.get("is_listed") is False]:
            raise MisfitError(
                f"nothing says which of the environment's numbers each text of {unknown[0]} is."
                f" Import it with --category {unknown[0]}=A,B,C, in the environment's order."
            )
        is_dict = isinstance(given, dict)
        parts = [given[key_for(x["name"])] for x in own] if is_dict else [given]
        table, names = np.column_stack(parts), [simple(x["name"]) for x in own]
        for route in routes:
            leaf, key = at(space, route), simple(route[-1]) if len(routes) > 1 else ""
            places = [i for i, name in enumerate(names) if name == key]
            places = places or [i for i, name in enumerate(names) if name.startswith(key)]
            if len(places) != math.prod(leaf.shape):
                where = label(route, role)
                raise MisfitError(
                    f"the environment's {where} has {math.prod(leaf.shape)} numbers, and"
                    f" {len(places)} columns fit it, among {', '.join(x['name'] for x in own)}."
                )
            if not isinstance(leaf, Box) and (table[:, places] % 1).any():
                raise MisfitError(f"its {role}s have fractions, and the environment's are {leaf}.")
            found.append(table[:, places].reshape(-1, *leaf.shape))
        return found

    seen = filled("observation", episode.observations, spaces.observation, spaces.routes)
    taken = filled("action", episode.actions, spaces.action, spaces.action_routes)
    return replace(
        episode, observations=spaces.assembled(seen), actions=spaces.assembled_action(taken)
    )


def _mismatch(dataset: Any, spaces: Spaces) -> str | None:
    """A dataset may hold more of an observation than the environment gives."""
    if spaces.spec.entities:
        return "a dataset cannot be read as entities"
    for role, ours, theirs, routes in [
        ("observation", spaces.observation, dataset.observation_space, spaces.routes),
        ("action", spaces.action, dataset.action_space, spaces.action_routes),
    ]:
        for route in routes:
            wanted, name = at(ours, route), label(route, role)
            try:
                found = at(theirs, route)
            except (KeyError, IndexError, TypeError):
                return f"it has no {name}, as its {role}s are {theirs}"
            if not _alike(found, wanted, bounds=role == "action"):
                return f"its {name} is {found}, and the environment's is {wanted}"
    return None


def _alike(one: Space, other: Space, bounds: bool) -> bool:
    if isinstance(one, Box) and isinstance(other, Box) and one.shape == other.shape:
        if (one.dtype == np.uint8) != (other.dtype == np.uint8):
            return False  # as pictures from 0 to 1 and to 255
        bounds |= np.dtype(one.dtype).kind != np.dtype(other.dtype).kind or len(one.shape) > 1
        return not bounds or np.allclose([one.low, one.high], [other.low, other.high])
    if isinstance(one, Discrete) and isinstance(other, Discrete):
        return (one.n, one.start) == (other.n, other.start)
    if isinstance(one, MultiDiscrete) and isinstance(other, MultiDiscrete):
        return np.array_equal([one.nvec, one.start], [other.nvec, other.start])
    return one == other


def _rollout(episode: Any, spaces: Spaces) -> Rollout:
    length, spec = len(episode), spaces.spec
    if np.any(episode.terminations[:-1]):
        raise MisfitError("it goes on after a termination.")
    given = [np.asarray(at(episode.observations, route)) for route in spaces.routes]
    rows = np.arange(length + 1)
    terminal = (rows == length) & bool(episode.terminations[-1])
    if spaces.view.action_mask in masks.PASSED_IN:
        given.append(_masks(episode, spaces))
    leaves = []
    for array, field in zip(given, spec.observation, strict=True):
        array = array.reshape(length + 1, field.size)
        if not np.isfinite(array[~terminal]).all():
            raise MisfitError(f"its {field.name} holds NaN or infinite values.")
        if field.choices and not _within(array[~terminal] - field.starts, field.choices):
            raise MisfitError(f"its {field.name} lies outside the observation space.")
        leaves.append(
            np.nan_to_num(array, posinf=0, neginf=0).astype(field.dtype).reshape(-1, *field.shape)
        )
    reward = np.asarray(episode.rewards, np.float32).reshape(length)
    if not all(np.isfinite(x).all() for x in (reward, *jax.tree.leaves(episode.actions))):
        raise MisfitError("its actions or rewards hold NaN or infinite values.")
    action = spaces.from_env(episode.actions, length)
    kind = spec.action.choices
    if kind and not _within(split_action(spec.action, action)[0], kind.counts):
        raise MisfitError("an action lies outside the action space.")
    if not masks.is_legal(spec.action, spaces.masks([leaf[:-1] for leaf in leaves]), action):
        raise MisfitError("an action is one that its mask forbids.")
    seen, signals = Observation(spec.names, leaves), {k: _signal(episode, k) for k in spec.signals}
    return Rollout(seen, action, reward, rows == 0, rows == length, terminal, {}, signals=signals)


def _signal(episode: Any, key: str) -> np.ndarray:
    """Minari keeps the reset's info too, if that had the key."""
    given = checks.as_numbers((episode.infos or {}).get(key))
    if given is None or given.size - len(episode) not in (0, 1) or not np.isfinite(given).all():
        raise MisfitError(f"it has no infos[{key!r}] with a number for each step, to learn from.")
    return given.ravel()[-len(episode) :].astype(np.float32)


def _masks(episode: Any, spaces: Spaces) -> np.ndarray:
    given = (episode.infos or {}).get(masks.KEY)
    if not isinstance(given, np.ndarray) or len(given) != len(episode) + 1:
        raise MisfitError(
            f"it has no infos[{masks.KEY!r}], with an array for each observation, which"
            f" --action-mask {spaces.view.action_mask} needs. Record those, or use --action-mask"
            " none."
        )
    return given != 0


def _within(choices: np.ndarray, counts: Sequence[int]) -> bool:
    return bool(((choices >= 0) & (choices < counts)).all())


def _refuse_jpeg(name: str, folder: Path, spaces: Spaces) -> None:
    from minari.dataset.minari_storage import is_image_space

    if any(map(is_image_space, spaces.leaves)):
        raise UsageError(
            f"The dataset {name} holds its pictures as JPEG, so they are not what the environment"
            " showed. Record it with jpeg_encoding=False, or with `covey record`. If they are"
            f' photographs and that loss is harmless, add "{_ACCEPTED}": true to'
            f" {folder / 'metadata.json'}."
        )


def _refuse_other_units(
    episode: Any, rollout: Rollout, declared: Space | None, spaces: Spaces
) -> None:
    spec = spaces.spec.action
    continuous = split_action(spec, rollout.action)[1]
    if spec.continuous and spec.continuous.bounded and np.abs(continuous).max() > 1 + 1e-3:
        raise MisfitError(
            "an action lies outside the action space. If the environment clipped it, clip it in the"
            " dataset too."
        )
    for index, (route, ours) in enumerate(zip(spaces.routes, spaces.leaves, strict=True)):
        if not isinstance(ours, Box) or (declared is not None and at(declared, route) == ours):
            continue
        seen = np.reshape(at(episode.observations, route), (-1, *ours.shape))[:-1]
        if ((seen < ours.low[None]) | (seen > ours.high[None])).all(0).any():
            raise MisfitError(
                f"its {spaces.field_name(index)} stays outside the environment's {ours}."
                " Record it in the environment's units."
            )


def _clipped(rollout: Rollout, spaces: Spaces) -> Rollout:
    spec = spaces.spec.action
    choices, continuous = split_action(spec, rollout.action)
    if not (spec.continuous and spec.continuous.bounded):
        return rollout
    return rollout._replace(action=join_action(choices, continuous.clip(-1, 1)))

"""Minari datasets, read as rollouts and written from episodes. Nothing is ever downloaded."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from covey.envs.spaces import checks, masks
from covey.envs.spaces.checks import MisfitError, hidden_by_constant
from covey.envs.spaces.masks import at
from covey.envs.spaces.translation import Spaces
from covey.errors import NotFoundError, UsageError
from covey.experience import Observation, Rollout, join_action, split_action
from covey.system.imports import require

_VERSIONED = re.compile(r"[\w./-]*\w-v\d+")  # as Minari's ids are
_EPISODES_OF_REWARDS = 20  # that show whether a constant hides their differences
_ACCEPTED = "accept_jpeg"  # in a dataset's metadata
_COLUMNS = "columns"  # likewise, if it was imported


def is_dataset(name: str) -> bool:
    """Whether it is a dataset's folder, or else looks like a dataset's id."""
    path = Path(name).expanduser()
    return _data_folder(path) is not None if path.exists() else bool(_VERSIONED.fullmatch(name))


def located(name: str) -> str:
    """By a name that holds in any working directory."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


@contextmanager
def opened(name: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Minari's dataset, and its metadata."""
    if not is_dataset(name):
        lack = "has no data/metadata.json" if Path(name).expanduser().exists() else "does not exist"
        raise UsageError(
            f"{name} {lack}. Name a Minari dataset by its folder or its local id. `covey import`"
            " makes one of logs."
        )
    require("A Minari dataset", "minari", "minari", "h5py", "PIL")
    import minari

    with _reading(name):
        folder = _data_folder(Path(name).expanduser()) or _local(name)
        # Minari would otherwise build the environment that the file names, to get its spaces.
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        if not all(key in metadata for key in ("observation_space", "action_space")):
            raise UsageError(f"The dataset {name} does not record its spaces.")
        dataset = minari.MinariDataset(folder)
        if not dataset.total_steps:
            raise UsageError(f"The dataset {name} has no steps.")
        yield dataset, metadata


def columns_of(name: str) -> str:
    """For `View.columns`. Only a dataset that was imported has any."""
    with opened(name) as (_, metadata):
        found = dict[str, Any]()
        for each in metadata.get(_COLUMNS, ()):
            found.setdefault(each["role"], {})[each["name"]] = each.get("categories")
    return json.dumps(found) if found else ""


def episodes(name: str, spaces: Spaces, is_own: bool = False) -> Iterator[Rollout]:
    """Each as a checked rollout of single frames, [T, 1], whose final row is `last`.

    The spaces are an environment's, unless they are the dataset's own.
    """
    if spaces.spec.agents:
        raise UsageError(f"A Minari dataset such as {name} holds one agent, and here are several.")
    with opened(name) as (dataset, metadata):
        columns = None if is_own or spaces.spec.entities else metadata.get(_COLUMNS)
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
            yield jax.tree.map(lambda x: x[:, None], _clipped(rollout, spaces))._replace(
                env=np.zeros(1, np.int32)
            )


class Writer:
    """Appends episodes to a new dataset. Images are stored as they are, and not as JPEG."""

    def __init__(self, folder: Path, name: str, spaces: Spaces, spec: EnvSpec | None) -> None:
        for role, space in {"observation": spaces.observation, "action": spaces.action}.items():
            if odd := [key for key in _keys(space) if not isinstance(key, str) or "/" in key]:
                raise UsageError(
                    f"Minari cannot store the {role}'s key {odd[0]!r}, as it needs text without a"
                    " slash. Rename it in a --wrapper."
                )
        self._storage = _new(folder, name, spaces.observation, spaces.action, spec)

    def append(self, seed: int | None, steps: dict[str, Any]) -> None:
        """`steps` has the fields of Minari's episodes, each with a first axis of time."""
        from minari.data_collector import EpisodeBuffer

        self._storage.update_episodes([EpisodeBuffer(seed=seed, **steps)])


def write(
    folder: Path,
    name: str,
    observation: Space,
    action: Space,
    columns: list[dict[str, Any]],
    each: Iterable[dict[str, Any]],
) -> None:
    """Episodes of logs. Minari's own writer is far slower: it counts them all for each one."""
    import h5py

    storage, steps = _new(folder, name, observation, action, None), 0
    with h5py.File(folder / "data/main_data.hdf5", "w") as file:
        for number, episode in enumerate(each):
            group, steps = file.create_group(f"episode_{number}"), steps + len(episode["rewards"])
            group.attrs.update(id=number, total_steps=len(episode["rewards"]))
            for route, array in jax.tree.leaves_with_path(episode):
                group[jax.tree_util.keystr(route, simple=True, separator="/")] = array
    totals = {"total_episodes": number + 1, "total_steps": steps, _COLUMNS: columns}
    path = folder / "data/metadata.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | totals | {"dataset_size": storage.get_size()})
    )


def key_for(column: str) -> str:
    """In a Dict. HDF5 takes a slash for a folder."""
    return column.replace("/", "_")


def _new(folder: Path, name: str, observation: Space, action: Space, spec: EnvSpec | None) -> Any:
    import minari

    storage = minari.dataset.minari_storage.MinariStorage.new(
        folder / "data", observation, action, spec, jpeg_encoding=False
    )
    name = name if _VERSIONED.fullmatch(name) else re.sub(r"[^\w-]", "_", name) + "-v0"
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
    return storage


def _laid_out(episode: Any, columns: Sequence[dict[str, Any]], spaces: Spaces) -> Any:
    """Columns fill an array in their order. Each part of a Dict takes those that its key begins."""

    def simple(name: Any) -> str:
        return re.sub(r"[\W_]", "", str(name)).casefold()

    def filled(role: str, given: Any, space: Space, routes: Sequence[Any]) -> list[np.ndarray]:
        own, found = [x for x in columns if x["role"] == role], []
        if unknown := [x["name"] for x in own if x.get("is_listed") is False]:
            raise MisfitError(
                f"nothing says which of the environment's numbers each text of {unknown[0]} is."
                f" Import it with --category {unknown[0]}=A,B,C, in the environment's order."
            )
        is_dict = isinstance(given, dict)
        parts = [given[key_for(x["name"])] for x in own] if is_dict else [given]
        table = np.column_stack(parts)
        for route in routes:
            leaf, key = at(space, route), simple(route[-1]) if len(routes) > 1 else ""
            names = [simple(x["name"]) for x in own]
            places = [
                i
                for i, x in enumerate(names)
                if x == key or (key not in names and x.startswith(key))
            ]
            if len(places) != math.prod(leaf.shape):
                where = role + "".join(f"[{each!r}]" for each in route)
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


def _keys(space: Space) -> Iterator[Any]:
    if isinstance(space, Dict):
        yield from space.keys()
    if isinstance(space, Dict | Tuple):
        for part in space.values() if isinstance(space, Dict) else space:
            yield from _keys(part)


def _data_folder(path: Path) -> Path | None:
    return next(
        (each for each in (path / "data", path) if (each / "metadata.json").is_file()), None
    )


def _local(name: str) -> Path:
    from minari.storage import get_dataset_path

    if (folder := _data_folder(path := get_dataset_path(name))) is None:
        raise NotFoundError(
            f"There is no folder {name}, and no such Minari dataset at {path}. Covey downloads"
            f" nothing. For a public dataset, run: minari download {name}"
        )
    return folder


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        IndexError,
        TypeError,
        AssertionError,
        ImportError,
    ) as error:
        raise UsageError(f"Minari cannot read the dataset {name}: {error!r}") from None


def _mismatch(dataset: Any, spaces: Spaces) -> str | None:
    """A dataset may hold more of an observation than the environment gives."""
    if spaces.spec.entities:
        return "a dataset cannot be read as entities"
    for role, ours, theirs, routes in [
        ("observation", spaces.observation, dataset.observation_space, spaces.routes),
        ("action", spaces.action, dataset.action_space, spaces.action_routes),
    ]:
        for route in routes:
            wanted, name = at(ours, route), role + "".join(f"[{key!r}]" for key in route)
            try:
                found = at(theirs, route)
            except (KeyError, IndexError, TypeError):
                return f"it has no {name}, as its {role}s are {theirs}"
            if not _alike(found, wanted, bounds=role == "action"):
                return f"its {name} is {found}, and the environment's is {wanted}"
    return None


def _alike(one: Space, other: Space, bounds: bool) -> bool:
    if isinstance(one, Box) and isinstance(other, Box) and one.shape == other.shape:
        if (one.dtype == np.uint8) != (
            other.dtype == np.uint8
        ):  # as pictures from 0 to 1 and to 255
            return False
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
    if spec.action.choices and not _within(
        split_action(spec.action, action)[0], spec.action.choices.counts
    ):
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

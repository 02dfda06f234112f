"""Minari datasets, found, opened and written. Nothing is ever downloaded."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Tuple

from covey.envs.spaces.translation import Spaces
from covey.errors import NotFoundError, UsageError
from covey.system.imports import require

_VERSIONED = re.compile(r"[\w./-]*\w-v\d+")  # as Minari's ids are
COLUMNS = "columns"  # in the metadata of one that was imported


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
        for each in metadata.get(COLUMNS, ()):
            found.setdefault(each["role"], {})[each["name"]] = each.get("categories")
    return json.dumps(found) if found else ""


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
    totals = {"total_episodes": number + 1, "total_steps": steps, COLUMNS: columns}
    path = folder / "data/metadata.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | totals | {"dataset_size": storage.get_size()})
    )


def key_for(column: str) -> str:
    """In a Dict. HDF5 takes a slash for a folder."""
    return column.replace("/", "_")


def plain(name: Any) -> str:
    """Without the accents, case and spacing in which two spellings of a column may differ."""
    letters = unicodedata.normalize("NFKD", str(name)).casefold()
    return re.sub(r"[\s_\ufeff]+|[\u0300-\u036f]", "", letters)


def _new(folder: Path, name: str, observation: Space, action: Space, spec: EnvSpec | None) -> Any:
    import minari

    storage = minari.dataset.minari_storage.MinariStorage.new(
        folder / "data", observation, action, spec, jpeg_encoding=False
    )
    name = name if _VERSIONED.fullmatch(name) else re.sub(r"[^\w-]", "_", name) + "-v0"
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
    return storage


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

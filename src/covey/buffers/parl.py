"""Reads the `.npz` replay files of the PARL library, without unpickling."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from covey.buffers.ring import Columns
from covey.errors import UsageError
from covey.spec import Choices, Spec

_NAMES = ("obs", "next_obs", "action", "reward", "terminal", "other")
_CHUNK = 1024  # transitions converted at a time


def read(path: Path, spec: Spec, capacity: int) -> Iterator[Columns]:
    """The file's newest transitions as replay rows, oldest first, in pieces that fit the ring."""
    if spec.agents:
        raise UsageError(f"{path} is no run folder, and a PARL file holds only one agent.")
    if spec.action.choices and spec.action.continuous:
        raise UsageError(f"{path} is no run folder, and a PARL file holds no mixed actions.")
    if spec.places("mask"):
        raise UsageError(f"{path} is no run folder, and a PARL file holds no action masks.")
    if spec.signals:
        raise UsageError(f"{path} is no run folder, and a PARL file holds no {spec.signals[0]}.")
    arrays = _load(path)
    order = _check(path, arrays, spec)[-capacity:]
    previous: np.ndarray | None = None
    chunk = min(_CHUNK, capacity // 2)
    for start in range(0, len(order), chunk):
        part = {name: arrays[name][order[start : start + chunk]] for name in _NAMES[:-1]}
        _check_values(path, part, spec)
        yield _rows(part, previous, spec)
        previous = None if part["terminal"][-1] else part["next_obs"][-1]


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            if missing := [name for name in _NAMES if name not in file]:
                raise UsageError(
                    f"{path} is not a PARL replay file: it has no {', '.join(missing)}."
                )
            return {name: np.asarray(file[name]) for name in _NAMES}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} is damaged, or is not a PARL replay file: {error}.") from None


def _check(path: Path, arrays: dict[str, np.ndarray], spec: Spec) -> np.ndarray:
    """Refuse other shapes, and give the filled rows' indices from oldest to newest."""
    rows, size = arrays["reward"].size, sum(field.size for field in spec.observation)
    single_choice = isinstance(spec.action, Choices) and arrays["action"].ndim == 1
    action = (rows,) if single_choice else (rows, spec.action.size)
    shapes = [(rows, size), (rows, size), action, (rows,), (rows,), (2,)]
    for name, shape in zip(_NAMES, shapes, strict=True):
        found = arrays[name]
        if found.shape != shape or found.dtype.kind not in "biuf":
            raise UsageError(
                f"In {path}, {name} is {found.dtype} of shape {found.shape},"
                f" but this environment needs numbers of shape {shape}."
            )
    filled, position = arrays["other"].tolist()
    if not (0 < filled <= rows and 0 <= position <= rows):
        raise UsageError(
            f"{path} says that {filled} of its {rows} rows are filled, up to {position}."
        )
    return np.roll(np.arange(int(filled)), -int(position) if filled == rows else 0)


def _check_values(path: Path, part: dict[str, np.ndarray], spec: Spec) -> None:
    for name, values in part.items():
        if not np.isfinite(values).all():
            raise UsageError(f"In {path}, {name} holds NaN or infinite values.")
    action = part["action"]
    if isinstance(spec.action, Choices):
        last = np.array(spec.action.counts) - 1
        fits = ((action >= 0) & (action <= last) & (action % 1 == 0)).all()
        wanted = f"counted from 0 to {', '.join(map(str, last))}"
    else:
        fits, wanted = np.abs(action).max() <= 1 + 1e-6, "scaled to [-1, 1]"
    if not fits:
        raise UsageError(
            f"In {path}, action runs from {action.min():g} to {action.max():g},"
            f" but it should be {wanted}."
        )


def _rows(part: dict[str, np.ndarray], previous: np.ndarray | None, spec: Spec) -> Columns:
    """A transition takes a row for its result, and one for its start unless that was just stored.

    The file has no episode marks, so every result is `cut`: its transitions stay one step long.
    """
    obs, result, terminal = part["obs"], part["next_obs"], part["terminal"].astype(bool)
    follows = np.append(
        previous is not None and np.array_equal(obs[0], previous),
        (obs[1:] == result[:-1]).all(axis=1) & ~terminal[:-1],
    )
    at = np.cumsum(2 - follows) - 1  # the results' rows

    def spread(values: np.ndarray) -> np.ndarray:
        column = np.zeros((at[-1] + 1, *values.shape[1:]), values.dtype)
        column[at] = values
        return column

    flat = spread(result)
    flat[at[~follows] - 1] = obs[~follows]
    pieces = np.split(flat, np.cumsum([field.size for field in spec.observation])[:-1], axis=1)
    rows = {
        f"observation/{i}": piece.reshape(-1, *field.shape)
        for i, (piece, field) in enumerate(zip(pieces, spec.observation, strict=True))
    }
    return rows | {
        "action": spread(part["action"].reshape(len(at), -1)),
        "reward": spread(part["reward"]),
        "terminal": spread(terminal),
        "cut": spread(np.ones(len(at), bool)),
        "behind": spread(np.ones(len(at), np.int32)),
    }

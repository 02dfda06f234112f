"""The replay buffer on disk: files of consecutive rows, each written once and never changed."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from covey.buffers.protocol import Upgrade
from covey.buffers.ring import Columns, Ring
from covey.system import storage

Segment = Sequence[int]  # the id of its first row, and the id after its last

MAX_BYTES = 32_000_000  # saving and loading each hold a copy or two of one segment
_PATTERN = "rows-*.safetensors*"


def write_new(directory: Path, ring: Ring, saved: list[Segment], row_bytes: int) -> list[Segment]:
    """Write the rows that are not yet saved, and give the segments that hold all live rows."""
    live = [segment for segment in saved if segment[1] > ring.oldest]
    rows = max(MAX_BYTES // row_bytes, 1)
    for start in range(live[-1][1] if live else ring.oldest, ring.end, rows):
        segment = (start, min(start + rows, ring.end))
        storage.write(_path(directory, segment), ring.rows(*segment), {"rows": segment})
        live.append(segment)
    return live


def read(
    directory: Path, segments: Iterable[Segment], oldest: int, upgrade: Upgrade
) -> Iterator[Columns]:
    """Their rows from the id `oldest` on."""
    for segment in segments:
        if segment[1] > oldest:
            rows = upgrade(storage.read(_path(directory, segment)))
            yield {name: column[max(oldest - segment[0], 0) :] for name, column in rows.items()}


def others(directory: Path, needed: Iterable[Segment]) -> list[Path]:
    kept = {_path(directory, segment) for segment in needed}
    return [path for path in storage.listed(directory, _PATTERN) if path not in kept]


def after(directory: Path, row: int) -> list[Path]:
    """The files that begin at that id or later."""
    first = _path(directory, (row, 0))
    return [path for path in storage.listed(directory, _PATTERN) if path >= first]


def _path(directory: Path, segment: Segment) -> Path:
    return directory / f"rows-{segment[0]:012d}-{segment[1]:012d}.safetensors"

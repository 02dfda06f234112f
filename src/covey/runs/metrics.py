"""`metrics.jsonl`, and the TensorBoard events that mirror it."""

import codecs
import json
import logging
import math
import os
import time
from collections.abc import Container
from contextlib import closing, suppress
from typing import Any

from pydantic_core import from_json
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from covey.runs.folder import EVENTS, RunFolder
from covey.system import storage

Record = dict[str, Any]

_TAIL_BYTES = 1 << 16
_FLUSH_SECONDS = 2  # tensorboardX waits for the disk at each flush
LEARNED = "eval/learned_return"  # by the reward function, if there is one

log = logging.getLogger("covey")


class MetricsLog:
    def __init__(self, folder: RunFolder, until_step: int) -> None:
        """Open for appending, and set aside the lines after that step's. It reads only those."""
        self._path, earlier = folder.metrics, storage.listed(folder.root, EVENTS)
        self._flush_due = 0.0
        with storage.writing(folder.path):
            self._file = self._path.open("a+b")
            try:
                self._began = time.time() - self._cut_after(until_step, folder)
                # An open TensorBoard never leaves a file that is deleted, so a new one follows.
                self._events = EventsWriter(
                    str(folder.root / "events"), f".{len(earlier):04d}.covey"
                )
            except BaseException:
                self._file.close()
                raise
            # It drops what it has from a step on when told of a restart, but for the first.
            restart = Event(step=until_step + 1, wall_time=time.time())
            restart.session_log.status = SessionLog.START
            for _ in range(2):
                self._events.write_event(restart)
            for record in read(folder) if not earlier else ():
                self._write_event(record)

    def append(self, record: Record) -> None:
        with storage.writing(self._path):
            self._file.write(json.dumps(record, allow_nan=False).encode() + b"\n")
            self._file.flush()
            self._write_event(record)
            if time.monotonic() >= self._flush_due:
                self._events.flush()
                self._flush_due = time.monotonic() + _FLUSH_SECONDS

    def sync(self) -> None:
        """Reach the disk, so that no checkpoint is ever ahead of its metrics."""
        with storage.writing(self._path):
            os.fsync(self._file.fileno())
            self._events.flush()

    def close(self) -> None:
        with storage.writing(self._path), closing(self._events):
            self._file.close()

    def _cut_after(self, step: int, folder: RunFolder) -> float:
        """Gives the time of the last record that stays."""
        file, reach = self._file, _TAIL_BYTES
        size, start, lines, last = file.seek(0, os.SEEK_END), 1, list[bytes](), None
        while start and last is None:
            start, reach = file.seek(max(size - reach, 0)), 8 * reach
            lines = file.read().splitlines(keepends=True)[bool(start) :]
            records = enumerate(_record(line.removeprefix(codecs.BOM_UTF8)) for line in lines)
            last = max(
                ((i, x["time"]) for i, x in records if x and x["step"] <= step), default=None
            )
        index, seconds = last or (-1, 0.0)
        dropped = b"".join(lines[index + 1 :])
        if dropped.strip():
            storage.write_atomically(folder.place_aside(self._path), dropped)
        file.truncate(size - len(dropped))
        if last and not lines[index].endswith(b"\n"):
            file.write(b"\n")
        return seconds

    def _write_event(self, record: Record) -> None:
        event = Event(step=record["step"], wall_time=self._began + record["time"])
        for name, value in record.items():
            if name not in ("step", "time"):
                event.summary.value.add(tag=name, simple_value=value)
        self._events.write_event(event)


def score_key(keys: Container[str]) -> str:
    """What a run is scored by. With one agent there is only the return."""
    return "eval/score" if "eval/score" in keys else "eval/return"


def read(folder: RunFolder) -> list[Record]:
    """Every whole record. A damaged line is left out, with a warning."""
    records = list(map(_record, _lines(folder)))
    if damaged := records.count(None):
        log.warning("%s has damaged lines, %d in all, which are left out.", folder.metrics, damaged)
    return [record for record in records if record is not None]


def _lines(folder: RunFolder) -> list[bytes]:
    """A run that is in progress, or was killed, may end in part of a line."""
    with storage.reading(folder.metrics), suppress(FileNotFoundError):
        *lines, rest = folder.metrics.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
        return [line for line in [*lines, rest if _record(rest) else b""] if line.strip()]
    return []


def _record(line: bytes) -> Record | None:
    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        record = from_json(line)  # thrice json's speed
        if (
            type(record.get("step")) is int
            and "time" in record
            and math.isfinite(sum(record.values()))
        ):
            return record
    return None

"""`metrics.jsonl`, and the TensorBoard events that mirror it."""

import codecs
import json
import logging
import math
import os
import time
from collections.abc import Container, Mapping
from contextlib import closing, suppress
from typing import Any

from pydantic_core import from_json
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from covey.runs.folder import EVENTS, RunFolder
from covey.system import storage

Record = dict[str, Any]

log = logging.getLogger("covey")


class MetricsLog:
    def __init__(self, folder: RunFolder, until_step: int) -> None:
        """Open for appending, and set aside damaged lines and those after that step."""
        self._path = folder.metrics
        lines = _lines(folder)
        records = _records(lines, folder)
        keeps = [record is not None and record["step"] <= until_step for record in records]
        kept = [record for record, keep in zip(records, keeps, strict=True) if record and keep]
        with storage.writing(folder.path):
            if dropped := [line for line, keep in zip(lines, keeps, strict=True) if not keep]:
                storage.write_atomically(
                    folder.place_aside(self._path), b"\n".join([*dropped, b""])
                )
            storage.write_atomically(self._path, b"".join(map(_line, kept)))
            # Events are made anew from the records, so that the two cannot disagree after a kill.
            for old in storage.listed(folder.root, EVENTS):
                with suppress(PermissionError):  # on Windows, TensorBoard may have it open
                    old.unlink()
            self._events = EventsWriter(str(folder.root / "events"), ".covey")
            self._file = self._path.open("ab")
            self._began = time.time() - (kept[-1]["time"] if kept else 0)
            for record in kept:
                self._write_event(record)

    def append(self, record: Record) -> None:
        with storage.writing(self._path):
            self._file.write(_line(record))
            self._file.flush()
            self._write_event(record)
            self._events.flush()

    def sync(self) -> None:
        """Reach the disk, so that no checkpoint is ever ahead of its metrics."""
        with storage.writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with storage.writing(self._path), closing(self._events):
            self._file.close()

    def _write_event(self, record: Record) -> None:
        event = Event(step=record["step"], wall_time=self._began + record["time"])
        for name, value in record.items():
            if name not in ("step", "time"):
                event.summary.value.add(tag=name, simple_value=value)
        self._events.write_event(event)


def score_key(keys: Container[str]) -> str:
    """What policies are ranked by. With one agent there is only the return."""
    return "eval/score" if "eval/score" in keys else "eval/return"


def read(folder: RunFolder) -> list[Record]:
    """Every whole record. A damaged line is left out, with a warning."""
    return [record for record in _records(_lines(folder), folder) if record is not None]


def _lines(folder: RunFolder) -> list[bytes]:
    """A run that is in progress, or was killed, may end in part of a line."""
    with storage.reading(folder.metrics), suppress(FileNotFoundError):
        *lines, rest = folder.metrics.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
        return [line for line in [*lines, rest if _record(rest) else b""] if line.strip()]
    return []


def _records(lines: list[bytes], folder: RunFolder) -> list[Record | None]:
    records = list(map(_record, lines))
    if damaged := records.count(None):
        log.warning("%s has damaged lines, %d in all, which are left out.", folder.metrics, damaged)
    return records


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


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"

"""`metrics.jsonl`, and the TensorBoard events that mirror it."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from pydantic_core import from_json
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from covey import storage
from covey.runs.folder import RunFolder

Record = dict[str, Any]


class MetricsLog:
    def __init__(self, folder: RunFolder, until_step: int) -> None:
        """Open for appending, and forget whatever was written after that step."""
        self._path = folder.metrics
        kept = [record for record in read(folder) if record["step"] <= until_step]
        storage.write_atomically(self._path, b"".join(map(_line, kept)))
        # Events are made anew from the records, so that the two cannot disagree after a kill.
        with storage.writing(folder.path):
            for old in folder.root.glob("events.out.tfevents.*.covey"):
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


def read(folder: RunFolder) -> list[Record]:
    """Every whole record. A run that is in progress, or was killed, may end in part of one."""
    if not folder.metrics.exists():
        return []
    lines = [line for line in folder.metrics.read_bytes().split(b"\n")[:-1] if line.strip()]
    try:
        records = from_json(b"[%b]" % b",".join(lines))  # thrice json's speed
        if not all(isinstance(each, dict) and {"step", "time"} <= each.keys() for each in records):
            raise ValueError("it has no step or no time")
        return records
    except ValueError as error:
        raise storage.DamagedError(f"{folder.metrics} has a damaged line: {error}.") from None


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"

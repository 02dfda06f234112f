"""Refusing what would not fit, before the system ends the process for it."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from covey.errors import UsageError

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_FILES = {  # for each version: its folder, and the limit, the use and the cache that can be freed
    "": ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def free_bytes() -> int:
    """What the machine has available, within the limits of a container, a job or `ulimit -v`."""
    free = [psutil.virtual_memory().available, *_free_in_cgroups()]
    if sys.platform == "linux":
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
            free.append(limit - process.memory_info().vms)
    return max(min(free), 0)


def refuse_beyond_memory(what: str, needed: int, cure: str) -> None:
    if needed > (free := free_bytes()):
        raise UsageError(
            f"{what} needs {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free."
            f" {cure}"
        )


def _free_in_cgroups() -> Iterator[int]:
    """psutil sees only the host. Slurm puts its limit on a group above the process's own."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _FILES:
            continue
        top, limit, used, caches = _FILES[controller]
        for folder in (_CGROUPS / top / p.relative_to("/") for p in Path(group, "x").parents):
            with suppress(OSError, ValueError):  # it is not mounted here, or its limit is "max"
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + sum(int(stat.get(name, 0)) for name in caches)

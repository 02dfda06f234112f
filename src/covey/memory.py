"""Refusing what would not fit, before the system ends the process for it."""

import resource

import psutil

from covey.errors import UsageError


def free_bytes() -> int:
    """What the machine has available, within any limit on this process's address space."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    free = psutil.virtual_memory().available
    return free if limit < 0 else min(free, limit - psutil.Process().memory_info().vms)


def refuse_beyond_memory(what: str, needed: int, cure: str) -> None:
    if needed > (free := free_bytes()):
        raise UsageError(
            f"{what} needs {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free."
            f" {cure}"
        )

"""The processors that a run may use."""

import logging
import os
from typing import NamedTuple

import jax
from jax._src.xla_bridge import backends_are_initialized

from covey import compilation
from covey.errors import UsageError, missing_extra
from covey.hosting.starting import cpus

log = logging.getLogger("covey")

_started_with: int | None = None


class Processor(NamedTuple):
    """Where the learner runs."""

    device: jax.Device
    cpu_threads: int  # 0 on a GPU


def start_jax(threads: int | None) -> int:
    """Give JAX this many threads if it has not started yet, and say how many it has."""
    global _started_with
    preset = os.environ.get("PJRT_NPROC")
    usual = int(preset or cpus())
    if not backends_are_initialized():
        _started_with = threads or usual
        os.environ["PJRT_NPROC"] = str(_started_with)  # read once, as the backend starts
        compilation.work_in_calling_thread()
        compilation.cpu_device()
        if preset is None:
            del os.environ["PJRT_NPROC"]
        else:
            os.environ["PJRT_NPROC"] = preset
    actual = _started_with or usual
    compilation.keep_compiled(actual)
    if threads not in (None, actual):
        log.warning(
            "JAX has already started in this process with %d threads, so learner_threads=%d cannot"
            " apply, and rounding may differ. Use a new process for the exact result.",
            *(actual, threads),
        )
    return actual


def processor(choice: str, threads: int) -> Processor:
    compilation.cpu_device()
    if (failure := compilation.gpu_failure) and choice == "gpu":
        raise UsageError(f"--device gpu was given, but JAX could not start it: {failure}")
    if failure and choice == "auto":
        log.warning("The learner uses the CPU, as JAX could not start the GPU: %s", failure)
    try:
        device = jax.devices(None if choice == "auto" else choice)[0]
    except RuntimeError:
        cure = missing_extra("An NVIDIA GPU", "cuda")
        raise UsageError(f"--device {choice} was given, but JAX finds none. {cure}") from None
    return Processor(device, threads if device.platform == "cpu" else 0)

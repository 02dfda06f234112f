"""The processors that a run uses: the learner's device and threads, its actors and its workers."""

import importlib.metadata
import logging
import os
import sys
from typing import NamedTuple

import jax
from jax._src.xla_bridge import backends_are_initialized

from covey.algorithms.protocol import AnAlgorithm
from covey.cluster.pool import Cluster
from covey.errors import UsageError, missing_extra
from covey.processes.starting import ONE_CPU_THREAD, SHARING_A_GPU, cpus
from covey.runs.settings import Config
from covey.system import compilation

log = logging.getLogger("covey")

_started_with: int | None = None


class Processor(NamedTuple):
    """Where the learner runs."""

    devices: tuple[jax.Device, ...]  # which share each minibatch
    cpu_threads: int  # 0 on a GPU
    mapped_runs: int = 1  # that share each compiled call

    @property
    def description(self) -> str:
        kind, count = self.devices[0].device_kind, len(self.devices)
        return kind if count == 1 else f"{kind} × {count}"

    def room_for(self, size: int) -> jax.Device | None:
        """The GPU, if there is one alone and it can spare each of its runs so many bytes."""
        if self.cpu_threads or len(self.devices) > 1:
            return None
        runs = self.mapped_runs * (cpus() if compilation.is_in_sweep else 1)
        limit = (self.devices[0].memory_stats() or {}).get("bytes_limit", 0)
        return self.devices[0] if 2 * runs * size <= limit else None

    @property
    def for_each_run(self) -> list[dict[str, str]]:
        """The variables that give a process of a sweep one of the devices."""
        if self.cpu_threads:
            return [ONE_CPU_THREAD]
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = listed.split(",") if listed else list(map(str, range(len(self.devices))))
        return [SHARING_A_GPU | {"CUDA_VISIBLE_DEVICES": x} for x in names[: len(self.devices)]]


def start_jax(threads: int | None) -> int:
    """Give JAX this many threads if it has not started yet, and say how many it has."""
    global _started_with
    usual = int(os.environ.get("PJRT_NPROC") or cpus())
    if not backends_are_initialized():
        _started_with = threads or usual
        compilation.work_in_calling_thread()
        with compilation.starting_with(_started_with):
            compilation.cpu_device()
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
        devices = jax.local_devices(backend=None if choice == "auto" else choice)
    except RuntimeError:
        cure = str(missing_extra("An NVIDIA GPU", "cuda"))
        if sys.platform != "linux":
            cure = "It supports NVIDIA's only on Linux, and so on Windows under WSL."
        elif importlib.metadata.entry_points(group="jax_plugins"):
            cure = "Its plugin is installed, so check the driver, CUDA and what JAX has logged."
        raise UsageError(f"--device {choice} was given, but JAX finds none. {cure}") from None
    return Processor(tuple(devices), threads if devices[0].platform == "cpu" else 0)


def actors(asked: int | None, algorithm: AnAlgorithm, available: int) -> int:
    envs = algorithm.envs
    # In arrival order any actor's rollout can stand in for another's, so all must be alike.
    alike = algorithm.data().arrival_order
    if asked is None:
        return max(n for n in range(1, min(available, envs) + 1) if not (alike and envs % n))
    if asked > envs:
        raise UsageError(f"--actors {asked} needs an environment each. Raise --envs to {asked}.")
    if alike and envs % asked:
        raise UsageError(
            f"--arrival-order needs as many environments in each of the {asked} actors."
            f" Raise --envs to {envs + -envs % asked}."
        )
    return asked


def workers(asked: int | None, actors: int, config: Config, cluster: Cluster | None) -> int:
    if cluster and asked == 0:
        raise UsageError("--workers 0 acts in this process, and --cluster elsewhere. Drop one.")
    if cluster and asked is None:
        return actors
    if asked is None:
        return local_workers(min(actors, cpus()), config)
    if asked > actors:
        envs = config.algorithm.envs
        raise UsageError(
            f"--workers {asked} needs an actor each, and there are {actors}. Raise --actors"
            f"{' and --envs' if asked > envs else ''} to {asked}; both are fixed when a run starts."
        )
    return asked


def local_workers(cores: int, config: Config) -> int:
    """On one core it acts inline, unless a hang must be ended: that takes a process of its own."""
    return cores if cores > 1 else int(config.env_timeout is not None)

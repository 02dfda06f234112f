"""How JAX is set up in a process that trains or acts."""

import functools
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import compilation_cache
from jax._src.xla_bridge import backends_are_initialized, make_cpu_client

gpu_failure: str | None = None  # why JAX was started without its GPU, if it was
# A sweep's runs share what has been traced. In a user's own process, anything may have changed.
is_in_sweep = False

# The second pass would split each sum into three kernels, each of which takes time to compile.
_IN_A_ROW = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
}
_FEWER_COPIES = {"xla_cpu_copy_insertion_use_region_analysis": True}  # of the weights, each step
_REPEATABLE = {"xla_gpu_exclude_nondeterministic_ops": True}


def options(on_gpu: bool, small: bool) -> dict[str, Any]:
    """XLA's, for a scan. It loses time by sharing `small` operations among a CPU's threads."""
    return _REPEATABLE if on_gpu else _IN_A_ROW if small else _FEWER_COPIES


def work_in_calling_thread() -> None:
    """Every result is needed at once, and handing a small call to another thread doubles its cost.

    It applies only to devices that have yet to start.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def keep_off_gpu() -> None:
    """For the rest of this process, if JAX has yet to start and the user has not chosen for it."""
    if not backends_are_initialized() and "JAX_PLATFORMS" not in os.environ:
        jax.config.update("jax_platforms", "cpu")


def cpu_device() -> jax.Device:
    """Start JAX if need be. It starts all its backends at once, and a busy GPU fails them all."""
    global gpu_failure
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    if platforms and "cpu" not in platforms.split(",") and not backends_are_initialized():
        jax.config.update("jax_platforms", f"{platforms},cpu")  # policies always act there
    if not backends_are_initialized():  # or a mere `load` would take three quarters of its memory
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        return jax.devices("cpu")[0]
    except RuntimeError as error:
        gpu_failure = str(error).splitlines()[0]
        jax.config.update("jax_platforms", "cpu")
        return jax.devices("cpu")[0]


@functools.cache
def device_with_one_thread(number: int) -> jax.Device:
    """One more on the CPU. XLA's quickest products, however small, use all threads of a device."""
    work_in_calling_thread()
    with starting_with(threads=1):
        return make_cpu_client().local_devices()[0]


@contextmanager
def starting_with(threads: int) -> Iterator[None]:
    """Around the start of a CPU device."""
    preset = os.environ.get("PJRT_NPROC")
    os.environ["PJRT_NPROC"] = str(threads)
    try:
        yield
    finally:
        if preset is None:
            del os.environ["PJRT_NPROC"]
        else:
            os.environ["PJRT_NPROC"] = preset


def keep_compiled(threads: int) -> None:
    """For later runs, unless the user has chosen a cache for JAX or there is nowhere to write."""
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    # JAX's keys leave out two things that shape the code: the threads, and the processor's
    # instructions, in which machines that share a home directory may differ.
    processor = zlib.crc32(str(np.show_config("dicts")["SIMD Extensions"]).encode())
    with suppress(OSError, RuntimeError):  # the second is for a user with no home
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        directory = (root / "covey" / f"{processor:08x}-{threads}").absolute()
        directory.mkdir(parents=True, exist_ok=True)
        usual: Any = compilation_cache.get_file_cache
        compilation_cache.get_file_cache = lambda path: (
            (_Cache(directory), path) if path == str(directory) else usual(path)
        )
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class _Cache(compilation_cache.CacheInterface):
    """JAX's own writes in place and never replaces an entry, so one cut short would stay so."""

    def __init__(self, path: Path) -> None:
        self._path: Any = path

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            content = (self._path / key).read_bytes()
            if len(content) > 4 and content[:4] == zlib.crc32(content[4:]).to_bytes(4):
                return content[4:]
        return None

    def put(self, key: str, value: bytes) -> None:
        with suppress(OSError):
            (self._path / key).write_bytes(zlib.crc32(value).to_bytes(4) + value)

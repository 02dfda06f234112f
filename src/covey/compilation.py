"""How JAX is set up in a process that trains or acts."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np


def work_in_calling_thread() -> None:
    """Every result is needed at once, and handing a small call to another thread doubles its cost.

    It applies only if JAX's backend has not started.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def keep_compiled() -> None:
    """For later runs, unless the user has chosen a cache for JAX or there is nowhere to write."""
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    # Machines that share a home directory may differ in the instructions that they have.
    processor = zlib.crc32(str(np.show_config("dicts")["SIMD Extensions"]).encode())
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with suppress(OSError):
        (directory := root / "covey" / f"{processor:08x}").mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

"""Starting a worker's interpreter, and as early as may be."""

import gc
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

ONE_THREAD = {
    "PJRT_NPROC": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
ONE_CPU_THREAD = ONE_THREAD | {"JAX_PLATFORMS": "cpu"}

_MAIN = "import sys; sys.path.append(sys.argv[1]); import covey.hosting.worker_main as w; w.main()"

_ahead: dict[str, subprocess.Popen[bytes]] = {}  # by program
_origins: dict[str, tuple[dict[str, str], Path]] = {}  # the variables and directory that it had


def cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def interpreter(program: str, environ: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """One that imports the program, and then waits to be written to."""
    if program in _ahead and environ == ONE_CPU_THREAD:
        return _ahead.pop(program)
    variables, directory = _origins.get(program, (os.environ, None))
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _MAIN, str(Path(__file__).parents[2]), program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**variables, **environ},
        cwd=directory,
        process_group=0,  # Ctrl-C is the learner's to handle
    )


@contextmanager
def head_start(program: str) -> Iterator[None]:
    """Let the first worker do its imports on another core, while this process does its own.

    Later ones start as it did, whatever the user's files have changed since.
    """
    _origins[program] = dict(os.environ), Path.cwd()
    if cpus() > 1:
        _ahead[program] = interpreter(program, ONE_CPU_THREAD)
    try:
        yield
    finally:
        del _origins[program]
        end_head_start()


def end_head_start() -> None:
    """End that worker, unless it has been taken."""
    while _ahead:
        with _ahead.popitem()[1] as process:
            process.kill()


@contextmanager
def importing_much() -> Iterator[None]:
    """Modules make many objects and little garbage, so the collector is kept off them for good."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

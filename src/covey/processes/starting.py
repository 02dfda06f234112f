"""Starting a worker's interpreter, and as early as may be."""

import functools
import gc
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

ONE_BLAS_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
ONE_THREAD = ONE_BLAS_THREAD | {"PJRT_NPROC": "1"}
ONE_CPU_THREAD = ONE_THREAD | {"JAX_PLATFORMS": "cpu"}
SHARING_A_GPU = ONE_THREAD | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

MARKS = "COVEY_STARTED_BY"  # the variable by which `children` knows a process's descendants

_OWN_GROUP: dict[str, Any]  # Ctrl-C is the learner's to handle
if sys.platform == "win32":
    _OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    _OWN_GROUP = {"process_group": 0}


class Interpreter(NamedTuple):
    process: subprocess.Popen[bytes]
    mark: str


_ahead: dict[str, Interpreter] = {}  # by program
_origins: dict[str, tuple[dict[str, str], Path]] = {}  # the variables and directory that it had


def cpus() -> int:
    """Those that this process may use, within any quota of its container."""
    import joblib  # not at the top: the first worker should start before any long import

    return joblib.cpu_count()


def own_mark() -> str:
    return _mark_of(os.getpid())


def marks_with(*more: str) -> str:
    """For a child of this process."""
    marks = [*os.environ.get(MARKS, "").split(), own_mark(), *more]
    return " ".join(dict.fromkeys(marks))


def command(code: str) -> list[str]:
    """A new interpreter that runs this code with this very Covey."""
    first = "import sys; sys.path.append(sys.argv[1])"
    return [sys.executable, "-P", "-c", f"{first}; {code}", str(Path(__file__).parents[2])]


def interpreter(program: str, environ: Mapping[str, str]) -> Interpreter:
    """One that imports the program, and then waits to be written to."""
    if program in _ahead and environ == ONE_CPU_THREAD:
        return _ahead.pop(program)
    variables, directory = _origins.get(program, (os.environ, None))
    mark = os.urandom(8).hex()
    process = subprocess.Popen(
        [*command("import covey.processes.channel as w; w.main()"), program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**variables, **environ, MARKS: marks_with(mark)},
        cwd=directory,
        **_OWN_GROUP,
    )
    return Interpreter(process, mark)


def note_origin(program: str) -> None:
    """Its interpreters will start with these variables and this directory."""
    _origins[program] = dict(os.environ), Path.cwd()


@contextmanager
def head_start(program: str) -> Iterator[None]:
    """Let the first worker do its imports on another core, while this process does its own.

    Later ones start as it did, whatever the user's files have changed since.
    """
    note_origin(program)
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) > 1:
        _ahead[program] = interpreter(program, ONE_CPU_THREAD)
    try:
        yield
    finally:
        del _origins[program]
        end_head_start()


def end_head_start() -> None:
    """End that worker, unless it has been taken."""
    while _ahead:
        with _ahead.popitem()[1].process as process:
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


@functools.cache
def _mark_of(pid: int) -> str:
    """A fork has one of its own."""
    return os.urandom(8).hex()

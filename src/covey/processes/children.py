"""No process that a worker or an environment starts may outlive the run.

Each carries a mark in an environment variable, which finds it even when its parent has gone. A
guardian process ends the marked ones if this process dies without doing so.
"""

import atexit
import multiprocessing.util  # its exit handler, which waits for children, must run after ours
import os
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil
import threadpoolctl

from covey.processes.starting import MARKS, ONE_BLAS_THREAD, command, marks_with, own_mark

_SECONDS_FOR_WORKERS = 10  # to close their environments, once their learner has died
_SECONDS_TO_END = 1  # between SIGTERM and SIGKILL

_lock = threading.RLock()
_limits = ExitStack()  # on BLAS threads, until the last thread leaves `in_process`
_guardian: subprocess.Popen[bytes] | None = None
_known: set[psutil.Process] = set()  # children of environments here, which may lack the mark
_depth, _outside = 0, dict[str, str | None]()  # of `in_process`, and the variables before it
_libraries: threadpoolctl.ThreadpoolController | None = None


def end(mark: str, groups: Collection[int] = (), known: Iterable[psutil.Process] = ()) -> None:
    """End the processes that have the mark or are in these process groups, and their children."""
    for _ in range(3):  # one may start another as it ends
        found = {each for each in [*known, *_marked(mark, groups)] if _is_alive(each)}
        for process in list(found):
            with suppress(psutil.Error):
                found.update(process.children(recursive=True))
        if not (found := set(filter(_is_ours_to_end, found))):
            return
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            for process in found:
                with suppress(psutil.Error):
                    stop(process)
            _wait(found, _SECONDS_TO_END)


def end_own() -> None:
    """What the guardian would do a moment after this process ends."""
    if _guardian is not None:
        end(own_mark(), known=_known)


def tell_guardian(news: str, pid: int) -> None:
    """Of a "worker" that has started, one that is "gone", or an environment's "child"."""
    with _lock, suppress(OSError):
        _started_guardian().stdin.write(f"{news} {pid}\n".encode())  # type: ignore[union-attr]


@contextmanager
def in_process(building: bool = False) -> Iterator[None]:
    """Run environments here as a worker would: on one BLAS thread, with their children marked.

    `building` takes a few milliseconds to look for new libraries, and for children that were
    started with variables of their own.
    """
    global _depth, _libraries, _outside
    variables = ONE_BLAS_THREAD | {MARKS: marks_with()}
    with _lock:
        _started_guardian()
        if building or _libraries is None:
            _libraries = threadpoolctl.ThreadpoolController()
        if not _depth:  # other threads may be here too
            _outside = {name: os.environ.get(name) for name in variables}
            os.environ.update(variables)
        if building or not _depth:
            _limits.enter_context(_libraries.limit(limits=1))
        _depth += 1
    before = set(psutil.Process().children()) if building else set()
    try:
        yield
    finally:
        for child in set(psutil.Process().children()) - before if building else ():
            _known.add(child)
            tell_guardian("child", child.pid)
        with _lock:
            _depth -= 1
            if not _depth:
                _limits.close()
            for name, value in () if _depth else _outside.items():
                os.environ.pop(name, None)
                os.environ.update({} if value is None else {name: value})


def guard(mark: str) -> None:
    """The guardian's program. Its input ends when the process that it guards does."""
    workers, known = dict[int, psutil.Process](), set[psutil.Process]()
    for news, pid in map(str.split, sys.stdin):
        with suppress(psutil.Error):
            if news == "gone":
                workers.pop(int(pid), None)
            elif news == "worker":
                workers[int(pid)] = psutil.Process(int(pid))
            else:
                known = {*filter(_is_alive, known), psutil.Process(int(pid))}
    _wait(workers.values(), _SECONDS_FOR_WORKERS)
    end(mark, workers.keys(), known)


def _started_guardian() -> subprocess.Popen[bytes]:
    global _guardian
    if _guardian is None:
        # It leaves by a fork, so that nothing which ends this process's children ends it too.
        detach = "import os; os.fork() and os._exit(0); " * (sys.platform != "win32")
        _guardian = subprocess.Popen(
            [*command(f"{detach}import {__name__} as c; c.guard(sys.argv[2])"), own_mark()],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=sys.prefix,
            start_new_session=True,
            creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
        )
        if detach:
            _guardian.wait()
    return _guardian


def _marked(mark: str, groups: Collection[int]) -> Iterator[psutil.Process]:
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            grouped = sys.platform != "win32" and os.getpgid(pid) in groups
            if grouped or mark in process.environ().get(MARKS, ""):
                yield process


def _is_ours_to_end(process: psutil.Process) -> bool:
    """Python's resource tracker ends by itself, and must first free the others' semaphores."""
    with suppress(psutil.Error):
        return "multiprocessing.resource_tracker" not in " ".join(process.cmdline())
    return True


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _wait(processes: Collection[psutil.Process], seconds: float) -> None:
    """Unlike psutil's own, it neither reaps a child nor waits for a zombie."""
    deadline = time.monotonic() + seconds
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _after_fork() -> None:
    """A forked child shows its parent's first variables, without the mark, so it reports itself."""
    global _guardian, _lock
    _lock = threading.RLock()
    if _guardian is not None and _guardian.stdin is not None:
        if _depth:
            tell_guardian("child", os.getpid())
        _guardian.stdin.close()
    _guardian = None
    _known.clear()


@atexit.register
def end_multiprocessing_children() -> None:
    """Python would wait for ever for one that an environment has left running."""
    for child in multiprocessing.active_children():
        if child.pid in {each.pid for each in _known}:
            child.kill()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)

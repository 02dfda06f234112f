"""Fail each operation on a run folder in turn, once, during a resume and its checkpoints."""

import builtins
import errno
import io
import itertools
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.numpy

import covey

import measuring

OPERATIONS = ("open", "read", "write", "sync", "rename", "unlink", "list")

_CALL: dict[str, Any] = {"workers": 0, "quiet": True}
_ALL = {"envs": 4, "actors": 2, "hidden": [8], "decay_steps": 400, "eval_episodes": 1}
_ALL |= {"checkpoint_every": 128, "log_every": 64, "eval_every": 128, "keep_every": 128}
RUNS: dict[str, dict[str, Any]] = {
    "ppo": {"rollout_length": 16, "batch_size": 32, "epochs": 2},
    "dqn": {"rollout_length": 8, "batch_size": 8, "warmup_steps": 64, "replay_capacity": 200},
}


@contextmanager
def failing(folder: Path, number: int) -> Iterator[list[str]]:
    """The operation with that number, of those within the folder, fails. Gives its kind."""
    root, counter, failed = str(folder.absolute()), itertools.count(), list[str]()

    def attempt(kind: str, target: Any) -> bool:
        path = Path(f"/proc/self/fd/{target}").readlink() if isinstance(target, int) else target
        inside = str(Path(os.fsdecode(path)).absolute()).startswith(root)
        if inside and next(counter) == number:
            failed.append(kind)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return inside

    def guarded(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(target: Any = ".", *arguments: Any, **options: Any) -> Any:
            inside = attempt(kind, target)
            result = function(target, *arguments, **options)
            return _File(result, attempt) if inside and isinstance(result, io.IOBase) else result

        return call

    kinds = {"open": "open", "mkdir": "open", "fsync": "sync", "listdir": "list"}
    kinds |= {"replace": "rename", "rename": "rename", "unlink": "unlink"}
    targets = [(os, *each) for each in kinds.items()] + [
        (m, "open", "open") for m in (io, builtins)
    ]
    with ExitStack() as stack:
        for module, name, kind in targets:
            stack.enter_context(
                mock.patch.object(module, name, guarded(kind, getattr(module, name)))
            )
        yield failed


class _File:
    def __init__(self, file: Any, attempt: Callable[[str, Any], bool]) -> None:
        self._file, self._attempt = file, attempt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, *size: int) -> Any:
        self._attempt("read", self._file.fileno())
        return self._file.read(*size)

    def write(self, content: bytes) -> int:
        """One that fails has written a part, as on a disk that fills."""
        half = self._file.write(content[: len(content) // 2])
        self._attempt("write", self._file.fileno())
        return half + self._file.write(content[half:])


def contents(run: Path) -> dict[str, bytes]:
    files = (path for path in run.rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(run)): path.read_bytes() for path in files}


def campaign(algorithm: str, directory: Path, stride: int = 1) -> Counter[str]:
    """Raises if a run is lost or differs from its twin. Gives the faults by their kind.

    With a `stride`, only one operation in so many fails.
    """
    options, done = _ALL | RUNS[algorithm] | _CALL, Counter[str]()
    start, twin, run = (directory / name for name in ("start", "twin", "run"))
    covey.train(algorithm, "CartPole-v1", out=twin, steps=420, **options)
    covey.train(algorithm, "CartPole-v1", out=start, steps=280, **options)
    max(start.glob("checkpoints/*")).unlink()  # as if it was killed just before that
    for number in itertools.count(0, stride):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(start, run)
        with failing(run, number) as failed:
            try:
                covey.resume(run, steps=420, **_CALL)
                is_mistake = False
            except covey.CoveyError as error:
                is_mistake = not isinstance(error, covey.RunError)
        if not failed:
            return done
        assert not is_mistake or contents(run) == contents(start), (number, failed)
        covey.resume(run, steps=420, **_CALL)
        assert _outcome(run) == _outcome(twin), (number, failed)
        done.update(failed)
    raise AssertionError


def _outcome(run: Path) -> tuple[Any, ...]:
    arrays = safetensors.numpy.load_file(max(run.glob("checkpoints/*.safetensors")))
    policies = {k: v for k, v in contents(run).items() if k.startswith(("best", "policies"))}
    steps = [(record["step"], record.get("eval/return")) for record in measuring.records(run)]
    return {name: array.tobytes() for name, array in arrays.items()}, policies, steps


def main() -> None:
    logging.getLogger("covey").setLevel(logging.ERROR)
    found = {}
    for algorithm in measuring.parser_for(__doc__, RUNS).parse_args().only:
        with measuring.scratch_run() as directory:
            found[algorithm] = campaign(algorithm, directory)
        print(f"{algorithm}: the same after {found[algorithm].total()}: {found[algorithm]}")
    measuring.store("disk_faults", found)


if __name__ == "__main__":
    main()

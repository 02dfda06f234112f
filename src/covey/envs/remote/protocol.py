"""The protocol: a JSON object on each line. Nothing that is received is evaluated or unpickled."""

import functools
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium.spaces as gym
import numpy as np

from covey.envs.remote import far_side
from covey.envs.spaces import checks
from covey.envs.spaces.checks import MisfitError
from covey.errors import RaisedError, UsageError

LONGEST_LINE = 16_000_000  # bytes
_LARGEST_SPACE, _DEEPEST_SPACE = 4_000_000, 20
_KEYS = {"covey", "observation", "reward", "terminated", "truncated", "state", "frame", "error"}
_SECONDS_TO_EXIT = 10


class Line:
    """One simulator's messages. Its other lines are its log, which goes to standard error."""

    is_strict = False  # it has no log
    _longest: float = LONGEST_LINE

    def __init__(
        self, name: str, source: Any, read: Callable[[int], bytes], write: Callable[[bytes], Any]
    ) -> None:
        self.name, self._source, self._read, self._write = name, source, read, write
        self._lines, self._rest, self._size = deque[bytes](), list[bytes](), 0
        self._log, self._parse = deque[str](maxlen=10), json.JSONDecoder().decode
        self.is_waiting = False  # for a reply
        self._seconds_to_listen = 0.05  # for what follows the greeting unasked

    def send(self, message: Mapping[str, Any]) -> None:
        """A simulator that has gone shows when its reply is missed."""
        self.is_waiting = True
        try:  # noqa: SIM105, as this is faster
            self._write(_text(message).encode() + b"\n")
        except (OSError, ValueError):
            pass

    def receive(self, seconds: float | None = None) -> dict[str, Any]:
        deadline = seconds and time.monotonic() + seconds
        while True:
            while not self._lines:
                self._fill(deadline, seconds)
            if (message := self._message(self._next())) is not None:
                self.is_waiting = False
                return message

    def refuse_unasked(self) -> None:
        """Such a message would make each later reply pass for the next one."""
        seconds, self._seconds_to_listen = self._seconds_to_listen, 0
        if self._can_wait and is_readable(self._source, seconds):
            self._fill(None, None)
        while self._lines:
            if self._message(line := self._next()) is not None:
                self._lines.appendleft(line.encode())  # for whoever tries again
                raise MisfitError(
                    "It sent a message that was not asked for. After the greeting, send exactly one"
                    f" reply to each of Covey's. {self._quoted(line)}"
                )

    def logged(self, line: str) -> None:
        if line:
            self._log.append(line[:500])
            with suppress(OSError, ValueError):
                print(line, file=sys.stderr)

    def close(self) -> None:
        raise NotImplementedError

    @functools.cached_property
    def _is_readable(self) -> Callable[[float], bool]:
        return _watcher(self._source)

    @functools.cached_property
    def _can_wait(self) -> bool:
        return isinstance(
            self._source, socket.socket if sys.platform == "win32" else int | socket.socket
        )

    def _next(self) -> str:
        return self._lines.popleft().decode("utf-8", "replace").lstrip("\ufeff").strip()

    def _message(self, line: str) -> dict[str, Any] | None:
        if line[:1] == "{":
            try:
                message = self._parse(line)
            except (ValueError, RecursionError) as error:
                is_special = "nan" in line or "inf" in line.replace("info", "")
                hint = " JSON has no nan or inf." * is_special
                raise MisfitError(
                    f"It sent a line that is not JSON ({error}).{hint} {self._quoted(line)}"
                ) from None
            if not _KEYS.isdisjoint(message):
                return dict(message)
        if self.is_strict and line:
            raise MisfitError(f"It sent a line that is no message. {self._quoted(line)}")
        self.logged(line)
        return None

    def _has_ended(self) -> bool:
        return False

    def _fill(self, deadline: float | None, seconds: float | None) -> None:
        while self._can_wait:
            left = deadline - time.monotonic() if deadline else 1
            if left > 0 and self._is_readable(min(left, 1)):
                break
            if self._has_ended() and not is_readable(self._source, 0):  # a child holds its output
                raise RaisedError(f"{self.name} {self._fate()}. {self._quoted()}")
            if left <= 0:
                raise RaisedError(
                    f"{self.name} sent no message for {seconds:.3g} s. It must end each with a"
                    " newline, and flush it. If it is just slow, raise --env-timeout."
                    f" {self._quoted()}"
                )
        try:
            *whole, rest = (chunk := self._read(1 << 16)).split(b"\n")
        except OSError:
            chunk = b""
        if not chunk:
            raise RaisedError(f"{self.name} {self._fate()}. {self._quoted()}")
        if whole:
            whole[0], self._rest, self._size = b"".join([*self._rest, whole[0]]), [], 0
            self._lines += whole
        if rest:
            self._rest.append(rest)
            self._size += len(rest)
        if self._size > self._longest:
            self._rest = [self._rest[0][:200]]
            raise MisfitError(f"It sent a line of over {LONGEST_LINE:,} bytes. {self._quoted()}")

    def _fate(self) -> str:
        return "closed its connection"

    def _quoted(self, line: str = "") -> str:
        last = line or b"".join(self._rest[:1]).decode("utf-8", "replace")
        lines = [*self._log.copy(), *[last[:500]] * bool(last)]
        return (
            "Its last output:\n  " + "\n  ".join(lines) if lines else "It has written nothing else."
        )


class Program(Line):
    """A child process, on its standard input and output."""

    crashes = 0  # that this process has met

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        variables: Mapping[str, str] = {},
        is_python: bool = False,
    ) -> None:
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        try:  # in a session of its own, so that Ctrl-C reaches only Covey
            self._process = process = subprocess.Popen(
                command, **pipes, env=os.environ | dict(variables), start_new_session=True
            )
        except OSError as error:
            raise UsageError(
                f"{name} cannot be started: {error.strerror}: {command[0]}. No shell is used, and a"
                " program in this folder is named as ./program."
            ) from None
        given, sent = (pipe.fileno() for pipe in (process.stdout, process.stdin) if pipe)

        def write(content: bytes) -> None:
            while content:
                content = content[os.write(sent, content) :]

        super().__init__(name, given, lambda size: os.read(given, size), write)
        if is_python:
            self._parse = json.JSONDecoder(object_hook=far_side.decoded).decode
            self._longest = np.inf
        self._errors = threading.Thread(target=self._drain, daemon=True)
        self._errors.start()

    def close(self) -> None:
        """One that owes a reply has hung, or has been interrupted, and gets little time."""
        process: Any = self._process
        if process.stdin.closed:
            return
        seconds = 0.5 if self.is_waiting else _SECONDS_TO_EXIT
        try:
            self.send({"close": True})
            process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
        finally:
            if sys.platform != "win32":  # with its children, which may hold a port or a licence
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
            process.stdout.close()

    def _has_ended(self) -> bool:
        return self._process.poll() is not None

    def _drain(self) -> None:
        errors: Any = self._process.stderr
        with errors:
            for line in iter(lambda: errors.readline(1 << 16), b""):
                self.logged(line.decode("utf-8", "replace").rstrip())

    def _fate(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(2)
            self._errors.join(1)
            Program.crashes += status < 0
            return (
                f"ended with status {status}" if status >= 0 else f"was ended by signal {-status}"
            )
        return "closed its standard output"


def space_from(data: Any, depth: int = 0) -> gym.Space:
    """Raises `UsageError` for whatever is none."""
    try:
        if depth > _DEEPEST_SPACE:
            raise ValueError("it is nested too deeply")
        return _space(data, depth + 1)
    except (
        ValueError,
        TypeError,
        KeyError,
        IndexError,
        AssertionError,
        OverflowError,
        AttributeError,
    ) as error:
        raise UsageError(
            f'{checks.shown(data)} is no space ({error}). Give one as {{"discrete": 3}} or {{"box":'
            ' {"low": [0, null], "high": [1, 50]}}.'
        ) from None


def reader(space: gym.Space) -> Callable[[Any], Any]:
    """From JSON's lists to arrays. What does not fit is passed on, for the checks to name."""
    if isinstance(space, gym.Dict):
        parts = {key: reader(each) for key, each in space.items()}
        return lambda x: (
            {k: parts[k](v) if k in parts else v for k, v in x.items()}
            if isinstance(x, dict)
            else x
        )
    if isinstance(space, gym.Tuple):
        each = list(map(reader, space))
        return lambda x: (
            tuple(f(v) for f, v in zip(each, x, strict=False)) if isinstance(x, list) else x
        )
    if isinstance(space, gym.Discrete | gym.Graph) or (
        isinstance(space, gym.Sequence) and not space.stack
    ):
        return lambda x: x
    dtype = space.dtype if space.dtype is not None and space.dtype.kind == "f" else None

    def read(value: Any) -> Any:
        if (array := checks.as_numbers(value)) is None:
            return value
        return array if dtype is None else array.astype(dtype)

    return read


def _space(data: Any, depth: int) -> gym.Space:
    match data:
        case {"box": dict(box)}:
            dtype = np.dtype(str(box.get("dtype", "float32")))
            low, high = _bound(box["low"], -np.inf), _bound(box["high"], np.inf)
            shape = _sized(box.get("shape") or np.broadcast_shapes(low.shape, high.shape))
            ends = (np.broadcast_to(x, shape) for x in (low, high))
            with np.errstate(over="ignore"):
                low, high = (x.astype(dtype) if dtype.kind == "f" else x for x in ends)
            return gym.Box(low, high, shape, dtype.type)
        case {"discrete": {"n": int(count), "start": int(start)}}:
            return gym.Discrete(_sized([count])[0], start=start)
        case {"discrete": int(count)}:
            return gym.Discrete(_sized([count])[0])
        case {"multi_discrete": given}:
            own = given if isinstance(given, dict) else {"n": given}
            _sized([int(np.sum(own["n"]))])
            return gym.MultiDiscrete(own["n"], start=own.get("start"))
        case {"multi_binary": count}:
            _sized(np.ravel(count).tolist())
            return gym.MultiBinary(count)
        case {"dict": dict(parts)}:
            return gym.Dict({key: space_from(each, depth) for key, each in parts.items()})
        case {"dict": list(pairs)}:
            return gym.Dict([(key, space_from(each, depth)) for key, each in pairs])
        case {"tuple": list(parts)}:
            return gym.Tuple([space_from(each, depth) for each in parts])
        case {"sequence": each}:
            inner = space_from(each, depth)
            return gym.Sequence(inner, stack=bool(data.get("stack", isinstance(inner, gym.Box))))
        case {"graph": {"nodes": nodes} as graph}:
            spaces: Any = [x and space_from(x, depth) for x in (nodes, graph.get("edges"))]
            return gym.Graph(*spaces)
    raise ValueError("its kind is unknown")


def _bound(given: Any, infinity: float) -> np.ndarray:
    if isinstance(given, np.ndarray):
        return given
    own = np.array(given, object)
    return np.where(np.equal(own, None), infinity, own).astype(np.float64)  # type: ignore[call-overload]


def _sized(shape: Sequence[Any]) -> tuple[int, ...]:
    if (
        not all(type(size) is int and size >= 0 for size in shape)
        or max([math.prod(shape), *shape]) > _LARGEST_SPACE
    ):
        raise ValueError(f"its sizes should be whole, and come to at most {_LARGEST_SPACE:,}")
    return tuple(shape)


def is_readable(source: Any, seconds: float) -> bool:
    return _watcher(source)(seconds)


def _watcher(source: Any) -> Callable[[float], bool]:
    """`select` takes no descriptor beyond 1023, and Windows has nothing else."""
    if sys.platform == "win32":
        return lambda seconds: bool(select.select([source], [], [], seconds)[0])
    watcher = select.poll()
    watcher.register(source, select.POLLIN)
    return lambda seconds: bool(watcher.poll(1000 * seconds))


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


_text = json.JSONEncoder(default=_plain).encode

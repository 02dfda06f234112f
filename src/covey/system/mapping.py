"""Several runs in one process, whose calls of a compiled function are made as one mapped call.

Each run has a thread and its ordinary loop. The threads take turns, and one gives way only where it
calls a `Mapped` function. Every call has the function's full width, with copies standing in for
runs that have ended or are elsewhere. So a run's rounding does not depend on its company.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.shutdown import Terminated


class Mapped:
    """Stands for `jax.jit(function, **options)`.

    Runs wait at a function that `begins_round` for those that still have other calls to make.
    """

    def __init__(
        self, function: Callable[..., Any], width: int, begins_round: bool, **options: Any
    ) -> None:
        self._whole = jax.jit(jax.vmap(function), **options)
        self.width, self.begins_round = width, begins_round

    def __call__(self, *arguments: Any) -> Any:
        group = _GROUP.get()
        return group.joined(self, arguments) if group else self.of_each([arguments])[0]

    def lower(self, *arguments: Any) -> Any:
        return self._whole.lower(*_stacked.eval_shape([arguments] * self.width))

    def of_each(self, arguments: list[Any]) -> list[Any]:
        results = self._whole(*_stacked(arguments + arguments[:1] * (self.width - len(arguments))))
        return [_row(results, np.int32(index)) for index in range(len(arguments))]


def jit(
    function: Callable[..., Any], width: int, begins_round: bool = False, **options: Any
) -> Any:
    if width == 1:
        return jax.jit(function, **options)
    return Mapped(function, width, begins_round, **options)


@contextmanager
def together(runs: Sequence[Callable[[], None]]) -> Iterator[list[Future[None]]]:
    """Start them. If the context is left early, each is terminated as its next round begins."""
    group = _Group(len(runs))
    with ThreadPoolExecutor(len(runs)) as threads:
        try:
            yield [threads.submit(group.train, run) for run in runs]
        finally:
            group.is_stopped = True


@dataclass(eq=False)
class _Call:
    function: Mapped
    shapes: Any
    arguments: Any
    result: Any = None


class _Group:
    def __init__(self, runs: int) -> None:
        self._runs, self._waiting, self.is_stopped = runs, list[_Call](), False
        self._turn = threading.Condition()  # a thread holds it unless it waits in `joined`

    def train(self, run: Callable[[], None]) -> None:
        _GROUP.set(self)
        with self._turn:
            try:
                run()
            finally:
                self._runs -= 1
                self._turn.notify_all()

    def joined(self, function: Mapped, arguments: Any) -> Any:
        if self.is_stopped and function.begins_round:
            raise Terminated
        leaves, structure = jax.tree.flatten(arguments)
        shapes = structure, [(np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]
        self._waiting.append(own := _Call(function, shapes, arguments))
        if self._due() not in (None, own):
            self._turn.notify_all()
        self._turn.wait_for(lambda: own not in self._waiting or self._due() is own)
        if own in self._waiting:
            self._waiting.remove(own)  # so if the call fails, the others try by themselves
            alike = [x for x in self._waiting if x.function is function and x.shapes == shapes]
            served = [own, *alike[: function.width - 1]]
            results = function.of_each([each.arguments for each in served])
            for each, result in zip(served, results, strict=True):
                each.result = result
            self._waiting = [each for each in self._waiting if each not in served]
            self._turn.notify_all()
        return own.result

    def _due(self) -> _Call | None:
        """The call to make next, once every run is waiting."""
        if len(self._waiting) < self._runs:
            return None
        return min(self._waiting, key=lambda call: call.function.begins_round)


_GROUP: ContextVar[_Group | None] = ContextVar("_GROUP", default=None)


@jax.jit
def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def _row(tree: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)

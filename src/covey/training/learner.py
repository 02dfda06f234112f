"""Runs an algorithm's pure functions: compiled, repeated, and on the right device."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from covey.algorithms.protocol import EACH_AGENT, Algorithm, Progress
from covey.buffers.protocol import Batches
from covey.errors import RunError
from covey.networks.policies import PolicyNetwork
from covey.rollout import TD_ERROR, Rollout
from covey.training.machine import Processor
from covey.training.update import Update, Work


class Learner:
    def __init__(
        self, algorithm: Algorithm, state: Any, processor: Processor, agents: Sequence[str] = ()
    ) -> None:
        self._algorithm, self._agents, self._threads = algorithm, agents, processor.cpu_threads
        self.state = jax.device_put(state, processor.device)
        self._update: Update | None = None
        self._has_statistics = True

    def compile(self, batches: Batches, rollout: Rollout, progress: Progress) -> None:
        """Compile for data of these shapes now, while the actors are still starting."""
        self._compiled(Work(self.state, batches, _key(np.random.default_rng(0)), progress))
        observing = _observe.lower(self._algorithm, self.state, rollout)
        self._has_statistics = bool(observing.out_info)
        if self._has_statistics:
            observing.compile()

    def update(
        self, batches: Batches, rng: np.random.Generator, progress: Progress
    ) -> tuple[dict[str, float], np.ndarray | None]:
        """The mean metrics, and each row's TD error if the algorithm gives one."""
        work = Work(self.state, batches, _key(rng), progress)
        self.state, metrics, finite = self._compiled(work)(work)
        if not finite:
            raise RunError(
                "Training diverged: an update gave NaN or infinite weights."
                " Try a lower --learning-rate, or check the scale of observations and rewards."
            )
        # Averaged here, because each reduction in the update would add to its compile time.
        found = {name: np.asarray(values) for name, values in metrics.items()}
        for key in [key for key in found if key.startswith(EACH_AGENT)]:
            name = key.removeprefix(EACH_AGENT)
            found[name] = found.pop(key)
            found |= {f"{agent}/{name}": found[name][:, i] for i, agent in enumerate(self._agents)}
        known = {name: values[~np.isnan(values)] for name, values in found.items()}
        means = {name: float(values.mean()) for name, values in known.items() if values.size}
        return means, found.get(TD_ERROR)

    def observe(self, rollout: Rollout) -> None:
        if not self._has_statistics:
            return
        leaves, structure = jax.tree.flatten(self.state)
        for index, leaf in _observe(self._algorithm, self.state, rollout).items():
            leaves[index] = leaf
        self.state = jax.tree.unflatten(structure, leaves)

    def policy(self, progress: Progress) -> PolicyNetwork:
        return jax.tree.map(np.asarray, self._algorithm.policy(self.state, progress))

    def _compiled(self, work: Work) -> Update:
        self._update = self._update or Update(self._algorithm, work, self._threads)
        return self._update


def _key(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2**32, size=2, dtype=np.uint32)


@functools.partial(jax.jit, static_argnums=0)
def _observe(algorithm: Algorithm, state: Any, rollout: Rollout) -> dict[int, jax.Array]:
    """Only the leaves that change, by number. A compiled call would copy the others too."""
    pairs = zip(*map(jax.tree.leaves, (state, algorithm.observe(state, rollout))), strict=True)
    return {index: new for index, (old, new) in enumerate(pairs) if new is not old}

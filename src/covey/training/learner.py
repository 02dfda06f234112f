"""Runs an algorithm's pure functions: compiled, repeated, and on the right device."""

from typing import Any

import jax
import numpy as np

from covey.algorithms.protocol import EACH_AGENT, Algorithm, Progress
from covey.buffers.protocol import Batches
from covey.errors import RunError
from covey.experience import TD_ERROR, Rollout
from covey.networks.policies import PolicyNetwork
from covey.runs.train_state import DIVERGENCE_CURE
from covey.spec import Spec
from covey.system.memory import refuse_beyond_memory
from covey.training.resources import Processor
from covey.training.update import Update, Work, compiled


class Learner:
    """It keeps only compiled code. The state is passed in and given back."""

    def __init__(self, algorithm: Algorithm, processor: Processor, spec: Spec) -> None:
        self._algorithm, self._agents, (self._device, self._threads) = (
            algorithm,
            spec.agents,
            processor,
        )
        self._update: Update | None = None
        self._observe = compiled(algorithm, on_gpu=not self._threads).observe
        self._has_statistics = True

    @property
    def is_compiled(self) -> bool:
        return self._update is not None

    def placed(self, state: Any) -> Any:
        return jax.device_put(state, self._device)

    def compile(self, state: Any, batches: Batches, rollout: Rollout, progress: Progress) -> None:
        """Compile for data of these shapes now, while the actors are still starting."""
        update = self._compiled(Work(state, batches, _key(np.random.default_rng(0)), progress))
        if self._threads:
            cure = "Lower --batch-size, --hidden, --envs or --rollout-length."
            refuse_beyond_memory("An update, with its activations,", update.bytes, cure)
        observing = self._observe.lower(state, rollout)
        self._has_statistics = bool(observing.out_info)
        if self._has_statistics:
            observing.compile()

    def update(
        self, state: Any, batches: Batches, rng: np.random.Generator, progress: Progress
    ) -> tuple[Any, dict[str, float], np.ndarray | None]:
        """The new state, the mean metrics, and each row's TD error if the algorithm gives one."""
        work = Work(state, batches, _key(rng), progress)
        state, metrics, finite = self._compiled(work)(work)
        if not finite:
            raise RunError(
                f"Training diverged: an update gave NaN or infinite weights. {DIVERGENCE_CURE}"
            )
        # Averaged here, because each reduction in the update would add to its compile time.
        found = {name: np.asarray(values) for name, values in metrics.items()}
        for key in [key for key in found if key.startswith(EACH_AGENT)]:
            name = key.removeprefix(EACH_AGENT)
            found[name] = found.pop(key)
            found |= {f"{agent}/{name}": found[name][:, i] for i, agent in enumerate(self._agents)}
        known = {name: values[np.isfinite(values)] for name, values in found.items()}
        means = {name: float(values.mean()) for name, values in known.items() if values.size}
        return state, means, found.get(TD_ERROR)

    def observe(self, state: Any, rollout: Rollout) -> Any:
        if not self._has_statistics:
            return state
        leaves, structure = jax.tree.flatten(state)
        for index, leaf in self._observe(state, rollout).items():
            if not np.isfinite(leaf).all() and np.isfinite(leaves[index]).all():
                raise RunError(
                    "The running statistics overflowed. The environment gave values of up to"
                    f" {_largest(rollout):.3g}. Have it clip or scale its observations and rewards."
                )
            leaves[index] = leaf
        return jax.tree.unflatten(structure, leaves)

    def policy(self, state: Any, progress: Progress) -> PolicyNetwork:
        return jax.tree.map(np.asarray, self._algorithm.policy(state, progress))

    def _compiled(self, work: Work) -> Update:
        self._update = self._update or Update(self._algorithm, work, self._threads)
        return self._update


def _key(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2**32, size=2, dtype=np.uint32)


def _largest(rollout: Rollout) -> float:
    return max(float(np.abs(a).max(initial=0)) for a in (*rollout.observation, rollout.reward))

"""Runs an algorithm's pure functions: compiled, repeated, and on the right device."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from covey.algorithms import hyperparameters
from covey.algorithms.protocol import EACH_AGENT, AlgorithmOptions, Metrics, Progress
from covey.buffers.protocol import Batches
from covey.errors import RunError, UsageError
from covey.experience import Rollout, from_origins
from covey.networks.policies import PolicyNetwork
from covey.runs.train_state import DIVERGENCE_CURE
from covey.spec import Spec
from covey.system.compilation import device_with_one_thread
from covey.system.memory import refuse_beyond_memory
from covey.training.resources import Processor
from covey.training.update import Update, Work, compiled, is_small


class Outcome(NamedTuple):
    """Of one compiled call. Its arrays may still be under way."""

    metrics: Metrics  # of each step
    finite: list[jax.Array]


class Learner:
    """It keeps only compiled code. The state is passed in and given back."""

    def __init__(self, algorithm: Any, processor: Processor, spec: Spec) -> None:
        self._algorithm, self._spec, self._threads = algorithm, spec, processor.cpu_threads
        devices, numbers = processor.devices, hyperparameters.traced(algorithm)
        self._mesh = Mesh(devices, "batch") if len(devices) > 1 else None
        self._home = NamedSharding(self._mesh, P()) if self._mesh else devices[0]
        general = algorithm.model_copy(update=dict.fromkeys(numbers, 1.0))
        self._functions = compiled(
            general, self._threads, tuple(numbers), self._mesh, processor.mapped_runs
        )
        # Several devices must get their calls in one order, and mapped runs take turns.
        self._is_serial = bool(self._mesh) or processor.mapped_runs > 1
        self._numbers = np.array(list(numbers.values()), np.float32)
        self._update: Update | None = None
        self._has_statistics, self._origins = True, spec.origins

    @property
    def is_compiled(self) -> bool:
        return self._update is not None

    def placed(self, state: Any) -> Any:
        is_alone = self._threads > 1 and not self._mesh and self._is_small(state)
        return jax.device_put(state, device_with_one_thread(0) if is_alone else self._home)

    def compile(self, state: Any, batches: Batches, rollout: Rollout, progress: Progress) -> None:
        """Compile for data of these shapes now, while the actors are still starting."""
        batches, rollout = from_origins(self._origins, (batches, rollout))
        work = Work(state, batches, _key(np.random.default_rng(0)), progress, self._numbers)
        with ThreadPoolExecutor(2) as threads:  # which compile one program while the next is traced
            observing = self._functions.observe.lower(state, rollout, self._numbers)
            self._has_statistics = bool(observing.out_info)
            if self._has_statistics:
                threads.submit(observing.compile)
            started = [threads.submit(each.compile) for each in self._compiled(work).lowered(work)]
        needs = [each.result().memory_analysis() for each in started]
        if self._threads:
            size = sum(
                each.temp_size_in_bytes + each.output_size_in_bytes for each in needs if each
            )
            cure = "Lower --batch-size, --hidden, --envs or --rollout-length."
            refuse_beyond_memory("An update, with its activations,", size, cure)

    def update(
        self, state: Any, batches: Batches, rng: np.random.Generator, progress: Progress
    ) -> tuple[Any, Outcome]:
        """It does not wait for a device. A model that has diverged stays so, and `means` tells."""
        work = Work(state, from_origins(self._origins, batches), _key(rng), progress, self._numbers)
        state, metrics, finite = self._compiled(work)(work)
        return state, Outcome(metrics, finite)

    def means(self, outcome: Outcome) -> dict[str, float]:
        """Of an update's metrics."""
        metrics, finite = outcome
        if not all(map(np.asarray, finite)):
            raise RunError(
                f"Training diverged: an update gave NaN or infinite weights. {DIVERGENCE_CURE}"
            )
        # Averaged here, because each reduction in the update would add to its compile time.
        found = {name: np.asarray(values) for name, values in metrics.items()}
        for key in [key for key in found if key.startswith(EACH_AGENT)]:
            name = key.removeprefix(EACH_AGENT)
            found[name] = found.pop(key)
            found |= {
                f"{agent}/{name}": found[name][:, i] for i, agent in enumerate(self._spec.agents)
            }
        known = {name: values[np.isfinite(values)] for name, values in found.items()}
        return {name: float(values.mean()) for name, values in known.items() if values.size}

    def with_signals(self, state: Any, rollout: Rollout) -> Rollout:
        """With those that the algorithm adds."""
        if type(self._algorithm).signals_of is AlgorithmOptions.signals_of:
            return rollout
        seen = from_origins(self._origins, rollout)
        own = jax.device_get(self._functions.signals_of(state, seen, self._numbers))
        for name, values in own.items():
            if values.shape != rollout.reward.shape:
                raise UsageError(
                    f"The signal {name} has the shape {values.shape}, and needs the rewards', which"
                    f" is {rollout.reward.shape}."
                )
            if not np.isfinite(values).all():
                raise RunError(f"The algorithm's own {name} is NaN or infinite. Keep it finite.")
        return rollout._replace(signals=rollout.signals | own)

    def concluded(
        self, state: Any, rollout: Rollout, outcome: Outcome | None, progress: Progress
    ) -> tuple[Any, dict[str, float] | None, PolicyNetwork]:
        """The state once it has observed the rollout, the means of an outcome, and the policy.

        This is where a round waits for the device, once.
        """
        leaves, structure = jax.tree.flatten(state)
        moved = {}
        if self._has_statistics:
            rollout = from_origins(self._origins, rollout)
            moved = self._functions.observe(state, rollout, self._numbers)
            state = jax.tree.unflatten(structure, (moved.get(i, x) for i, x in enumerate(leaves)))
        outcome, moved, network = self._fetched(
            (outcome, moved, self._algorithm.policy(state, progress))
        )
        losses = outcome and self.means(outcome)
        for index, leaf in moved.items():
            if not np.isfinite(leaf).all() and np.isfinite(leaves[index]).all():
                raise RunError(
                    "The running statistics overflowed. The environment gave values of up to"
                    f" {_largest(rollout):.3g}. Have it clip or scale its observations and rewards."
                )
        return state, losses, network

    def _is_small(self, state: Any) -> bool:
        return is_small(self._algorithm, state, self._spec)

    def _fetched(self, tree: Any) -> Any:
        return jax.tree.map(np.asarray, tree) if self._threads else jax.device_get(tree)

    def _compiled(self, work: Work) -> Update:
        if self._update is None:
            small = self._is_small(work.state)
            has_helper = small and self._threads > 1 and not self._is_serial
            self._update = Update(self._functions, work, small, has_helper)
        return self._update


def _key(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2**32, size=2, dtype=np.uint32)


def _largest(rollout: Rollout) -> float:
    return max(float(np.abs(a).max(initial=0)) for a in (*rollout.observation, rollout.reward))

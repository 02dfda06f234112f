"""Runs an algorithm's pure functions: compiled, repeated, and on the right device."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from covey.algorithms.protocol import EACH_AGENT, Algorithm, Metrics, Progress
from covey.buffers.protocol import Batches
from covey.errors import RunError
from covey.networks.policies import PolicyNetwork
from covey.rollout import TD_ERROR, Rollout

# Below this product of batch size and weights, a step's operations are so short that sharing them
# among threads costs more than it gains. This schedule runs them in a row, to the same result.
_SMALL = 1_000_000
_IN_A_ROW = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_FEWER_COPIES = {"xla_cpu_copy_insertion_use_region_analysis": True}  # of the weights, each step


class Learner:
    def __init__(
        self, algorithm: Algorithm, state: Any, device: jax.Device, agents: Sequence[str] = ()
    ) -> None:
        self._algorithm, self._agents = algorithm, agents
        self.state = jax.device_put(state, device)
        work = algorithm.data().batch_size * sum(leaf.size for leaf in jax.tree.leaves(state.model))
        self._update = _small_update if work < _SMALL else _update
        self._has_statistics = True

    def trace(self, batches: Batches, progress: Progress) -> jax.stages.Traced:
        key = _key(np.random.default_rng(0))
        return self._update.trace(self._algorithm, self.state, batches, key, progress)

    def compile(self, batches: Batches, rollout: Rollout, progress: Progress) -> None:
        """Compile for data of these shapes now, while the actors are still starting."""
        self.trace(batches, progress).lower().compile()
        observing = _observe.lower(self._algorithm, self.state, rollout)
        self._has_statistics = bool(observing.out_info)
        if self._has_statistics:
            observing.compile()

    def update(
        self, batches: Batches, rng: np.random.Generator, progress: Progress
    ) -> tuple[dict[str, float], np.ndarray | None]:
        """The mean metrics, and each row's TD error if the algorithm gives one."""
        self.state, metrics, finite = self._update(
            self._algorithm, self.state, batches, _key(rng), progress
        )
        if not np.asarray(finite):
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


def _key(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2**32, size=2, dtype=np.uint32)


def _steps(
    algorithm: Algorithm, state: Any, batches: Batches, key: jax.Array, progress: Progress
) -> tuple[Any, Metrics, jax.Array]:
    """All the gradient steps of `batches` in one call. Also says if the model is still finite."""
    rows = algorithm.prepare(state, batches.data, progress)

    def step(state: Any, chosen: tuple[jax.Array, jax.Array]) -> tuple[Any, Metrics]:
        indices, key = chosen
        minibatch = jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), rows)
        return algorithm.step(state, minibatch, key, progress)

    keys = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"), len(batches.order))
    state, metrics = jax.lax.scan(step, state, (jnp.asarray(batches.order), keys))
    return state, metrics, jnp.isfinite(ravel_pytree(state.model)[0].sum())


_update = jax.jit(_steps, static_argnums=0, compiler_options=_FEWER_COPIES)
_small_update = jax.jit(_steps, static_argnums=0, compiler_options=_IN_A_ROW)


@functools.partial(jax.jit, static_argnums=0)
def _observe(algorithm: Algorithm, state: Any, rollout: Rollout) -> dict[int, jax.Array]:
    """Only the leaves that change, by number. A compiled call would copy the others too."""
    pairs = zip(*map(jax.tree.leaves, (state, algorithm.observe(state, rollout))), strict=True)
    return {index: new for index, (old, new) in enumerate(pairs) if new is not old}

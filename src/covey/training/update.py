"""An algorithm's gradient steps as compiled calls, arranged to suit their size."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from covey.algorithms.protocol import Algorithm, Metrics, Progress
from covey.buffers.protocol import Batches
from covey.rollout import Array, Rollout

# Below this product of batch size and weights, a step's operations are so short that XLA loses
# time by sharing them among threads.
_SMALL = 2_000_000
_IN_A_ROW = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
_FEWER_COPIES = {"xla_cpu_copy_insertion_use_region_analysis": True}  # of the weights, each step
_REPEATABLE = {"xla_gpu_exclude_nondeterministic_ops": True}

_ALGORITHMS_KEPT = 4  # compiled; each holds about 20 MB, and hundreds of the process's mappings


class Work(NamedTuple):
    state: Any
    batches: Batches
    key: Array
    progress: Progress


class _Share(NamedTuple):
    """Some of the results of `steps`, by their numbers as leaves. XLA drops the others' work."""

    results: tuple[int, ...]
    weights: tuple[int, ...]  # those of them that are the model's


class Update:
    def __init__(self, algorithm: Algorithm, example: Work, cpu_threads: int) -> None:
        """Compile for work of these shapes. A GPU has no `cpu_threads`."""
        weights = sum(leaf.size for leaf in jax.tree.leaves(example.state.model))
        small = algorithm.data().batch_size * weights < _SMALL
        functions = compiled(algorithm, on_gpu=not cpu_threads)
        self._call = functions.small_share if small else functions.large_share
        self._helper = ThreadPoolExecutor(1)

        leaves, self._structure = jax.tree.flatten(functions.steps.eval_shape(example))
        state, metrics = jax.tree.unflatten(self._structure, range(len(leaves)))
        apart = set()
        if small and cpu_threads > 1 and hasattr(algorithm, "apart"):
            apart = set(jax.tree.leaves(algorithm.apart(state, metrics)))
        model = set(jax.tree.leaves(state.model))
        self._shares = [
            _Share(tuple(sorted(part)), tuple(sorted(part & model)))
            for part in (set(range(len(leaves))) - apart, apart)
            if part
        ]
        calls = [self._call.lower(share, example).compile() for share in self._shares]
        needs = [call.memory_analysis() for call in calls]
        self.bytes = sum(n.temp_size_in_bytes + n.output_size_in_bytes for n in needs if n)

    def __call__(self, work: Work) -> tuple[Any, Metrics, bool]:
        """The new state, each step's metrics, and whether the model is still finite."""
        helped = [self._helper.submit(self._call, share, work) for share in self._shares[1:]]
        done = [self._call(self._shares[0], work), *(future.result() for future in helped)]
        found = {
            number: leaf
            for share, (results, _) in zip(self._shares, done, strict=True)
            for number, leaf in zip(share.results, results, strict=True)
        }
        state, metrics = jax.tree.unflatten(self._structure, map(found.get, range(len(found))))
        return state, metrics, all(np.asarray(finite) for _, finite in done)


def steps(algorithm: Algorithm, work: Work) -> tuple[Any, Metrics]:
    state, batches, key, progress = work
    rows = algorithm.prepare(state, batches.data, progress)

    def step(state: Any, chosen: tuple[jax.Array, jax.Array]) -> tuple[Any, Metrics]:
        indices, key = chosen
        minibatch = jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), rows)
        return algorithm.step(state, minibatch, key, progress)

    keys = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"), len(batches.order))
    return jax.lax.scan(step, state, (jnp.asarray(batches.order), keys))


class Compiled(NamedTuple):
    steps: Any
    small_share: Any
    large_share: Any
    observe: Any


@functools.lru_cache(maxsize=_ALGORITHMS_KEPT)
def compiled(algorithm: Algorithm, on_gpu: bool) -> Compiled:
    """Functions of this algorithm's own, since JAX keeps compiled code as long as its function."""
    traced = jax.jit(lambda work: steps(algorithm, work))

    def share(share: _Share, work: Work) -> tuple[list[jax.Array], jax.Array]:
        leaves = jax.tree.leaves(traced(work))
        weights, _ = ravel_pytree([leaves[number] for number in share.weights])
        return [leaves[number] for number in share.results], jnp.isfinite(weights.sum())

    def observe(state: Any, rollout: Rollout) -> dict[int, jax.Array]:
        """Only the leaves that change, by number. A compiled call would copy the others too."""
        pairs = zip(*map(jax.tree.leaves, (state, algorithm.observe(state, rollout))), strict=True)
        return {index: new for index, (old, new) in enumerate(pairs) if new is not old}

    def jitted(function: Any, on_cpu: dict[str, Any], *static: int) -> Any:
        options = _REPEATABLE if on_gpu else on_cpu
        return jax.jit(function, static_argnums=static, compiler_options=options)

    return Compiled(
        traced, jitted(share, _IN_A_ROW, 0), jitted(share, _FEWER_COPIES, 0), jitted(observe, {})
    )

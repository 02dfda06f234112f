"""An algorithm's gradient steps as compiled calls, arranged to suit their size."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from covey.algorithms.protocol import Metrics, Progress
from covey.buffers.protocol import Batches
from covey.experience import Array, Rollout
from covey.networks.product import targeting
from covey.spec import Spec
from covey.system import compilation, imports, mapping

# Below this product of batch size and weights, a step's operations are so short that XLA loses
# time by sharing them among threads.
_SMALL = 30_000_000
_USES = 15  # of a weight in one row, roughly, where it serves many pixels, entities or agents
_ALGORITHMS_KEPT = 4  # compiled; each holds about 20 MB, and hundreds of the process's mappings


class Work(NamedTuple):
    state: Any
    batches: Batches
    key: Array
    progress: Progress
    numbers: Array = None  # the traced hyperparameters
    rows: Any = None  # what `prepare` has made of the batches' data, if it ran by itself

    def having(self, rows: Any) -> "Work":
        return self._replace(batches=self.batches._replace(data=None), rows=rows)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Share:
    """Some of the results of `steps`, by their numbers as leaves. XLA drops the others' work."""

    results: tuple[int, ...]
    weights: tuple[int, ...]  # those of them that are the model's


def is_small(algorithm: Any, state: Any, spec: Spec) -> bool:
    weights = sum(leaf.size for leaf in jax.tree.leaves(state.model))
    is_mapped = spec.team or spec.entities or any(field.image for field in spec.observation)
    return algorithm.data().batch_size * weights * (_USES if is_mapped else 1) < _SMALL


class Update:
    def __init__(self, functions: "Compiled", example: Work, small: bool, has_helper: bool) -> None:
        """Trace it for work of these shapes. A helper is a second thread on the CPU."""
        self._prepare, self._helper = functions.prepare, ThreadPoolExecutor(1)
        self._call = functions.small_share if small else functions.large_share
        minibatch = functions.minibatch.eval_shape(example)
        step = functions.step.trace(example.state, *minibatch, example.progress, example.numbers)
        leaves, self._structure = jax.tree.flatten(step.out_info)
        state, _ = jax.tree.unflatten(self._structure, range(len(leaves)))
        apart = independent(step.jaxpr.jaxpr, len(jax.tree.leaves(state))) if has_helper else set()
        model = set(jax.tree.leaves(state.model))
        self._shares = [
            _Share(tuple(sorted(part)), tuple(sorted(part & model)))
            for part in (set(range(len(leaves))) - apart, apart)
            if part
        ]

    def lowered(self, work: Work) -> Iterator[Any]:
        """Each program that a call runs, ready to be compiled."""
        own, *others = self._shares
        if others:
            yield (preparing := self._prepare.lower(work))
            rows = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), preparing.out_info)
            work = work.having(rows)
        yield self._call.lower(own, work)
        for share in others:
            with jax.default_device(compilation.device_with_one_thread(1)):
                lowered = self._call.lower(share, _on_host(work))
            yield lowered

    def __call__(self, work: Work) -> tuple[Any, Metrics, list[jax.Array]]:
        """The new state, each step's metrics, and whether each share of the model is finite."""
        own, *others = self._shares
        if others:
            work = work.having(_on_host(self._prepare(work)))
        helped = [self._helper.submit(self._helped, share, work) for share in others]
        done = [self._call(own, work)]
        done += [jax.device_put(future.result(), done[0][1].sharding) for future in helped]
        found = {
            number: leaf
            for share, (results, _) in zip(self._shares, done, strict=True)
            for number, leaf in zip(share.results, results, strict=True)
        }
        state, metrics = jax.tree.unflatten(self._structure, map(found.get, range(len(found))))
        return state, metrics, [finite for _, finite in done]

    def _helped(self, share: _Share, work: Work) -> Any:
        with jax.default_device(compilation.device_with_one_thread(1)):
            return _on_host(self._call(share, _on_host(work)))


def independent(step: Jaxpr, state_size: int) -> set[int]:
    """Results of a gradient step that another thread can compute by itself, as PPO's critic.

    The step's first arguments and results are the state's leaves. Two results belong together if
    both depend on a leaf that changes. Gives the second largest such set, by its arrays' sizes.
    """
    changing = zip(step.invars[:state_size], step.outvars, strict=False)
    sources = {id(old): 1 << i for i, (old, new) in enumerate(changing) if new is not old}
    for equation in step.eqns:
        found = functools.reduce(or_, (sources.get(id(each), 0) for each in equation.invars), 0)
        sources |= {id(each): found for each in equation.outvars}
    parts: dict[int, set[int]] = {}  # by the bits of their sources
    for number, result in enumerate(step.outvars):
        if bits := sources.get(id(result), 0):
            joined = [key for key in parts if key & bits]
            members = {number}.union(*map(parts.pop, joined))
            parts[functools.reduce(or_, joined, bits)] = members
    sizes = [getattr(result.aval, "size", 0) for result in step.outvars]
    ranked = sorted(parts.values(), key=lambda part: -sum(sizes[number] for number in part))
    is_worth_a_thread = len(ranked) > 1 and 10 * sum(sizes[i] for i in ranked[1]) > sum(sizes)
    return ranked[1] if is_worth_a_thread else set()


class Compiled(NamedTuple):
    step: Any
    minibatch: Any  # the first rows and key that `steps` gives it
    steps: Any
    prepare: Any
    small_share: Any
    large_share: Any
    observe: Any
    signals_of: Any


def compiled(
    algorithm: Any,
    threads: int,
    names: tuple[str, ...] = (),
    mesh: Mesh | None = None,
    mapped_runs: int = 1,
) -> Compiled:
    """Outside a sweep a user's class is traced anew: what its methods read may have changed."""
    is_kept = compilation.is_in_sweep or not imports.is_users(type(algorithm))
    try:
        hash(algorithm)
    except TypeError:  # a field of the user's holds a list, say
        is_kept = False
    make = _compiled if is_kept else _compiled.__wrapped__
    return make(algorithm, threads, names, mesh, mapped_runs)


@functools.lru_cache(maxsize=_ALGORITHMS_KEPT)
def _compiled(
    algorithm: Any, threads: int, names: tuple[str, ...], mesh: Mesh | None, mapped_runs: int
) -> Compiled:
    """Functions of this algorithm's own, since JAX keeps compiled code as long as its function.

    Their `numbers` take the place of the hyperparameters with these names. Each minibatch is shared
    among the devices of a `mesh`. A GPU has no `threads`.
    """

    def method(name: str) -> Callable[..., Any]:
        def call(*given: Any) -> Any:
            values = {name: given[-1][index] for index, name in enumerate(names)}
            with targeting(threads):
                return getattr(algorithm.model_copy(update=values), name)(*given[:-1])

        return call

    step, prepare = (jax.jit(method(name), inline=True) for name in ("step", "prepare"))

    def rows_of(work: Work) -> Any:
        return prepare(work.state, work.batches.data, work.progress, work.numbers)

    def prepared(work: Work) -> tuple[Any, jax.Array]:
        key = jax.random.wrap_key_data(work.key, impl="threefry2x32")
        rows = rows_of(work) if work.rows is None else work.rows
        return rows, jax.random.split(key, len(work.batches.order))

    @jax.jit
    def minibatch(work: Work) -> tuple[Any, jax.Array]:
        rows, keys = prepared(work)
        return _taken(rows, work.batches.order[0]), keys[0]

    @jax.jit
    def traced(work: Work) -> tuple[Any, Metrics]:
        rows, keys = prepared(work)

        def later(state: Any, chosen: tuple[jax.Array, jax.Array]) -> tuple[Any, Metrics]:
            taken = _taken(rows, chosen[0])
            if mesh is not None:
                taken = jax.lax.with_sharding_constraint(
                    taken, NamedSharding(mesh, P(*mesh.axis_names))
                )
            return step(state, taken, chosen[1], work.progress, work.numbers)

        return jax.lax.scan(later, work.state, (jnp.asarray(work.batches.order), keys))

    def share(share: _Share, work: Work) -> tuple[list[jax.Array], jax.Array]:
        leaves = jax.tree.leaves(traced(work))
        weights, _ = ravel_pytree([leaves[number] for number in share.weights])
        return [leaves[number] for number in share.results], jnp.isfinite(weights.sum())

    def observe(state: Any, rollout: Rollout, numbers: Array) -> dict[int, jax.Array]:
        """Only the leaves that change, by number. A compiled call would copy the others too."""
        moved = method("observe")(state, rollout, numbers)
        pairs = zip(*map(jax.tree.leaves, (state, moved)), strict=True)
        return {index: new for index, (old, new) in enumerate(pairs) if new is not old}

    def jitted(function: Any, options: dict[str, Any], width: int = 1) -> Any:
        alike = None if mesh is None else NamedSharding(mesh, P())
        return mapping.jit(function, width, compiler_options=options, out_shardings=alike)

    small, large = compilation.options(not threads, True), compilation.options(not threads, False)
    shares = jitted(share, small, mapped_runs), jitted(share, large, mapped_runs)
    others = jitted(observe, small), jitted(method("signals_of"), large)
    return Compiled(step, minibatch, traced, jitted(rows_of, small), *shares, *others)


def _on_host(tree: Any) -> Any:
    return jax.tree.map(np.asarray, tree)


def _taken(rows: Any, indices: jax.Array) -> Any:
    return jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), rows)

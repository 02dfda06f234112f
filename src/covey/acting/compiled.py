"""A policy network made ready to be called thousands of times a second on the CPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.acting import in_numpy
from covey.acting.in_numpy import ROLLOUT, STEP, WEIGHTS
from covey.errors import UsageError
from covey.experience import Action, Array, Leaves, Observation, Rollout, from_origins
from covey.networks.policies import Exploration, Extras, PolicyNetwork
from covey.networks.torso import HiddenState
from covey.spec import Spec
from covey.system import imports
from covey.system.compilation import cpu_device


class CompiledPolicy:
    def __init__(self, network: PolicyNetwork, spec: Spec) -> None:
        # Flattening a module, or moving its weights, would cost more than a small network's call.
        # For the same reason, an observation gets its names only inside the compiled function.
        self._weights, structure = jax.tree.flatten(network)
        self._calls, self._in_numpy = _compile(structure, spec.names), dict[Any, Any]()
        self.noise_size, self.empty_hidden_state = network.noise_size, network.torso.empty_memory
        self._spec = spec
        self._finishes = type(network).final_extras is not PolicyNetwork.final_extras

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Uniform numbers strictly inside (0, 1), [*shape, noise_size]."""
        noise = rng.random((*shape, self.noise_size), np.float32)
        return np.maximum(noise, np.float32(2**-24))

    def act(
        self,
        observation: Leaves,
        hidden_state: HiddenState,
        noise: np.ndarray | None = None,
        env: np.ndarray | None = None,
        mask: Any = None,
    ) -> tuple[Action, Extras, HiddenState]:
        """Greedy without `noise`."""
        rows = None if noise is None else noise[None]
        return self.acting(observation, hidden_state, rows, env, mask)(0, observation, hidden_state)

    def acting(
        self, like: Leaves, first: HiddenState, noise: Array, env: Array, mask: Any = None
    ) -> Callable[[int, Leaves, HiddenState], tuple[Action, Extras, HiddenState]]:
        """`act` at each row of that noise, [T, B, ...], for such observations and hidden states."""
        moved = self._moved
        given = moved(like), first, None if noise is None else noise[0], env, mask
        leaves, structure = jax.tree.flatten(given)
        shapes, quietly = (structure, *((x.shape, x.dtype) for x in leaves)), in_numpy.quietly()
        if shapes not in self._in_numpy:
            found = self._translated(given, shapes)
            self._in_numpy[shapes] = found and (quietly(found[0], *self._weights), found[1])

        def in_jax(t: int, seen: Leaves, hidden_state: HiddenState) -> Any:
            action, *rest = self._calls.act(
                self._leaves,
                moved(seen),
                hidden_state,
                noise if noise is None else noise[t],
                env,
                mask,
            )
            if isinstance(action, dict | tuple):
                return jax.tree.map(np.asarray, action), *rest
            return np.asarray(action), *rest

        if self._in_numpy[shapes] is None:
            return in_jax
        of_rollout, results = self._in_numpy[shapes]
        of_step = quietly(of_rollout, *[noise] * (noise is not None))
        fixed, assembled = jax.tree.leaves((env, mask)), results.unflatten
        if first is None:
            return lambda t, seen, _: assembled(quietly(of_step, t, *moved(seen), *fixed))
        return lambda t, seen, state: assembled(quietly(of_step, t, *moved(seen), state, *fixed))

    def probabilities(self, observation: Leaves, hidden_state: HiddenState, mask: Any) -> Any:
        return jax.device_get(
            self._calls.probabilities(self._leaves, self._moved(observation), hidden_state, mask)
        )

    def log_prob(
        self, observation: Leaves, hidden_state: HiddenState, action: Action, mask: Any
    ) -> Any:
        seen = self._moved(observation)
        return jax.device_get(self._calls.log_prob(self._leaves, seen, hidden_state, action, mask))

    def extras(self, rollout: Rollout, observation: Leaves, hidden_state: HiddenState) -> Extras:
        """What a finished rollout should record, given what the policy sees at its row T."""
        if not self._finishes:
            return rollout.extras
        rollout = rollout._replace(observation=Observation(rollout.observation.names, observation))
        rollout = from_origins(self._spec.origins, rollout)
        return jax.device_get(self._calls.final_extras(self._leaves, rollout, hidden_state))

    @functools.cached_property
    def _leaves(self) -> list[jax.Array]:
        return _mover()(self._weights)

    def _translated(self, given: tuple[Any, ...], shapes: Any) -> Any:
        """`act` in NumPy and the structure of its results, or None."""
        key = shapes, *((np.shape(x), getattr(x, "dtype", type(x))) for x in self._weights)
        if key not in (known := self._calls.in_numpy):
            traced = self._calls.act.trace(self._weights, *given)
            each = zip(
                (self._weights, *given), (WEIGHTS, STEP, STEP, ROLLOUT, STEP, STEP), strict=True
            )
            times = [when for part, when in each for _ in jax.tree.leaves(part)]
            function = in_numpy.translated(traced.jaxpr, times)
            known[key] = function and (function, jax.tree.structure(traced.out_info))
        return known[key]

    def _moved(self, observation: Leaves) -> Leaves:
        if not (origins := self._spec.origins):
            return observation
        return tuple(from_origins(origins, Observation(self._spec.names, observation)))


def with_records(rollout: Rollout, network: PolicyNetwork) -> Rollout:
    """A blank rollout, with zeros for the extras that an actor would add. Nothing is compiled."""
    leaves, structure = jax.tree.flatten(network)
    calls, seen = _compile(structure, rollout.observation.names), rollout.observation.map(_first)
    noise = np.zeros((len(rollout.env), network.noise_size), np.float32)
    action, row, _ = jax.eval_shape(
        calls.act, leaves, tuple(seen), rollout.memory, noise, rollout.env, None
    )
    given, wanted = (str(jax.tree.structure(each)) for each in (action, rollout.action))
    if given != wanted:
        raise UsageError(
            "The algorithm's head does not give the structure that this action space needs, which"
            f" is {wanted}. A mixed action is a dict with the keys choices and continuous."
        )
    length = len(rollout.reward)
    extras = {name: np.zeros((length, *each.shape), each.dtype) for name, each in row.items()}
    ending = rollout._replace(observation=seen, extras=extras)
    if (shapes := jax.eval_shape(calls.final_extras, leaves, ending, rollout.memory)) is not None:
        extras = {name: np.zeros(each.shape, each.dtype) for name, each in shapes.items()}
    return rollout._replace(extras=extras)


def _first(rows: np.ndarray) -> np.ndarray:
    return rows[0]


@functools.cache
def _mover() -> Callable[[list[Any]], list[jax.Array]]:
    """Puts arrays on the CPU device in a tenth of the time that `jax.device_put` takes."""
    cpu = jax.sharding.SingleDeviceSharding(cpu_device())
    return jax.jit(lambda leaves: leaves, out_shardings=cpu)


class _Calls(NamedTuple):
    act: Any
    probabilities: Callable[..., Any]
    log_prob: Callable[..., Any]
    final_extras: Callable[..., Any]
    in_numpy: dict[Any, Any]  # `act`, by the shapes of its arguments


def _compile(structure: Any, names: tuple[str, ...]) -> _Calls:
    return _calls(structure, names, imports.edition if _has_users_code(structure) else 0)


@functools.lru_cache(maxsize=256)
def _has_users_code(structure: Any) -> bool:
    node = structure.node_data()
    return bool(node) and (
        imports.is_users(node[0]) or any(map(_has_users_code, structure.children()))
    )


@functools.lru_cache(maxsize=16)
def _calls(structure: Any, names: tuple[str, ...], edition: int) -> _Calls:
    network = structure.unflatten

    def act(leaves: Any, seen: Leaves, hidden_state: Any, noise: Any, env: Any, mask: Any) -> Any:
        exploration = None if noise is None else Exploration(noise, env)
        return network(leaves).act(Observation(names, seen), hidden_state, exploration, mask)

    def probabilities(leaves: Any, seen: Leaves, hidden_state: Any, mask: Any) -> Any:
        return network(leaves).probabilities(Observation(names, seen), hidden_state, mask)

    def log_prob(leaves: Any, seen: Leaves, *rest: Any) -> Any:
        return network(leaves).log_prob(Observation(names, seen), *rest)

    def final_extras(leaves: Any, rollout: Rollout, hidden_state: Any) -> Any:
        return network(leaves).final_extras(rollout, hidden_state)

    jitted = jax.jit(act), jax.jit(probabilities), jax.jit(log_prob), jax.jit(final_extras)
    return _Calls(*jitted, {})

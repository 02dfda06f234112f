"""Intrinsic rewards, such as a bonus for novelty, for any single-agent algorithm."""

from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.algorithms.agents import AgentOptions
from covey.algorithms.protocol import AlgorithmOptions, Metrics, Progress
from covey.algorithms.subclasses import number_and, same_shapes
from covey.errors import UsageError
from covey.experience import Observation, OffPolicy, Rollout, Signals, Transitions
from covey.networks.policies import PolicyNetwork
from covey.spec import Spec

_EPISODIC = "episodic_bonus"  # a signal, as it cannot be told from a replayed step alone


class State(eqx.Module):
    model: Any
    rest: Any  # the algorithm's own state, without that model
    bonus: Any
    empty: Any  # an episode's memory before its first observation
    episodes: Any  # each environment's, [envs, ...]

    def around(self, inner: Any) -> Self:
        return replace(self, model=inner.model, rest=replace(inner, model=None))

    @property
    def inner(self) -> Any:
        return replace(self.rest, model=self.model)


class IntrinsicReward(AlgorithmOptions):
    """A mixin that adds a bonus to the reward of each step, in training only.

    List it before the algorithm, as in `class Curious(IntrinsicReward, covey.PPO)`. Write `bonus`
    for novelty over the whole run, `episodic_bonus` for novelty within an episode, or both.
    """

    def model_post_init(self, context: Any) -> None:
        parents = type(self).__mro__
        if AgentOptions in parents[: parents.index(IntrinsicReward)]:
            raise UsageError(
                f"List IntrinsicReward first among the parents of {parents[0].__name__}."
            )

    def init_bonus(self, spec: Spec, rng: np.random.Generator) -> Any:
        """The first state: any pytree of arrays, such as counts or a predictor. It is saved."""
        return None

    def bonus(self, state: Any, observation: Observation) -> jax.Array:
        """For reaching each of these raw observations, [N]. A replayed step gets today's."""
        raise NotImplementedError

    def update_bonus(self, state: Any, observation: Observation, valid: jax.Array) -> Any:
        """The state after a round that reached those observations that are `valid`, [N]."""
        return state

    def init_episode(self, spec: Spec) -> Any:
        """The memory with which each episode begins: any pytree of arrays."""
        return None

    def episodic_bonus(
        self, state: Any, memory: Any, observation: Observation
    ) -> tuple[jax.Array, Any]:
        """For reaching one raw observation, with no batch axis; and the episode's memory after it.

        It is shown each episode's observations in order. The first one's bonus is not paid.
        """
        raise NotImplementedError

    def fitted(self, spec: Spec) -> Self:
        if not (self._writes("bonus") or self._writes("episodic_bonus")):
            raise UsageError(f"{type(self).__name__} needs a method bonus or episodic_bonus.")
        if self._writes("bonus") and "n_step" in type(self).model_fields:
            self = self.preferring(n_step=1)
        found = self._algorithm.fitted(spec)
        if (
            self._writes("bonus")
            and isinstance(data := found.data(), OffPolicy)
            and (data.n_step > 1 or dict(found).get("n_step") == "auto")
        ):
            raise UsageError(
                "An intrinsic reward is added to single steps, so it needs --n-step 1."
            )
        if self._writes("episodic_bonus") and found.data().arrival_order:
            raise UsageError("An episodic bonus needs each episode in order. Drop --arrival-order.")
        return found

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        inner, empty = self._algorithm.init(spec, rng), self.init_episode(spec)
        episodes = jax.tree.map(lambda x: np.stack([x] * self._envs), empty)
        return State(None, None, self.init_bonus(spec, rng), empty, episodes).around(inner)

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        return self._algorithm.policy(state.inner, progress)

    def signals_of(self, state: State, rollout: Rollout) -> Signals:
        own = {_EPISODIC: self._visits(state, rollout)[0]} if self._writes(_EPISODIC) else {}
        return self._algorithm.signals_of(state.inner, rollout) | own

    def prepare(self, state: State, data: Any, progress: Progress) -> Any:
        return self._algorithm.prepare(state.inner, self._rewarded(state, data), progress)

    def step(
        self, state: State, rows: Any, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        inner, metrics = self._algorithm.step(state.inner, rows, key, progress)
        return state.around(inner), metrics

    def observe(self, state: State, rollout: Rollout) -> State:
        inner = self._algorithm.observe(state.inner, self._rewarded(state, rollout))
        reached, counted = _reached(rollout)
        bonus = self.update_bonus(state.bonus, reached, (counted & rollout.valid).ravel())
        same_shapes(state.bonus, bonus, "update_bonus", "init_bonus")
        episodes = self._visits(state, rollout)[1] if self._writes(_EPISODIC) else None
        return replace(state.around(inner), bonus=bonus, episodes=episodes)

    @property
    def _algorithm(self) -> Any:
        return super()

    @property
    def _envs(self) -> int:
        return self.envs  # type: ignore[attr-defined]

    def _writes(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(IntrinsicReward, method)

    def _visits(self, state: State, rollout: Rollout) -> tuple[jax.Array, Any]:
        """Each step's episodic bonus, [T, B], and every environment's memory afterwards."""

        def either(flag: jax.Array, one: Any, other: Any) -> Any:
            return jax.tree.map(lambda a, b: jnp.where(flag, a, b), one, other)

        def visit(memory: Any, seen: Observation) -> tuple[jax.Array, Any]:
            given = self.episodic_bonus(state.bonus, jax.tree.map(jnp.asarray, memory), seen)
            bonus, after = number_and(given, "episodic_bonus", "the memory")
            return bonus, same_shapes(memory, after, "episodic_bonus", "init_episode")

        def later(memory: Any, row: Any) -> tuple[Any, jax.Array]:
            before, reached, first, counts = row
            memory = either(first, visit(state.empty, before)[1], memory)
            bonus, after = visit(memory, reached)
            return either(counts, after, memory), jnp.where(counts, bonus, 0).astype(jnp.float32)

        seen, env = rollout.observation, rollout.env
        pair = seen.map(lambda x: x[:-1]), seen.map(lambda x: x[1:])
        rows = *pair, rollout.first[:-1], rollout.valid & ~rollout.terminal[1:]
        episodes = jax.tree.map(jnp.asarray, state.episodes)
        start = jax.tree.map(lambda x: x[env], episodes)
        end, bonus = jax.lax.scan(jax.vmap(later), start, rows)
        return bonus, jax.tree.map(lambda every, x: every.at[env].set(x), episodes, end)

    def _rewarded(self, state: State, data: Any) -> Any:
        reward = data.reward + data.signals[_EPISODIC] if _EPISODIC in data.signals else data.reward
        if self._writes("bonus"):
            reached, counted = _reached(data)
            reward += jnp.where(counted, self.bonus(state.bonus, reached).reshape(counted.shape), 0)
        return data._replace(reward=reward)


def _reached(data: Any) -> tuple[Observation, jax.Array]:
    """Each step's next observation, [N, ...], and whether that is no termination's placeholder."""
    if isinstance(data, Transitions):
        return data.next_observation, data.discount > 0
    later = np.s_[1:] if isinstance(data, Rollout) else np.s_[:, 1:]
    return data.observation.map(lambda x: jax.lax.collapse(x[later], 0, 2)), ~data.terminal[later]

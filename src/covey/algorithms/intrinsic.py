"""Intrinsic rewards, such as a bonus for novelty, for any single-agent algorithm."""

from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.algorithms.protocol import AlgorithmOptions, Metrics, Progress
from covey.errors import UsageError
from covey.experience import Observation, OffPolicy, Rollout, Transitions
from covey.networks.policies import PolicyNetwork
from covey.spec import Spec


class State(eqx.Module):
    model: Any
    rest: Any  # the algorithm's own state, without that model
    bonus: Any

    @classmethod
    def around(cls, inner: Any, bonus: Any) -> Self:
        return cls(inner.model, replace(inner, model=None), bonus)

    @property
    def inner(self) -> Any:
        return replace(self.rest, model=self.model)


class IntrinsicReward(AlgorithmOptions):
    """A mixin that adds `bonus` to the reward of each step, in training only.

    List it before the algorithm, as in `class Curious(IntrinsicReward, covey.PPO)`, and write the
    three methods below. Their state is saved with the run. A replayed step gets today's bonus.
    """

    def init_bonus(self, spec: Spec, rng: np.random.Generator) -> Any:
        """The bonus's first state: any pytree of arrays."""
        raise NotImplementedError

    def bonus(self, state: Any, observation: Observation) -> jax.Array:
        """For reaching each of these raw observations: [N, ...] to [N]."""
        raise NotImplementedError

    def update_bonus(self, state: Any, observation: Observation, valid: jax.Array) -> Any:
        """The state after a round that reached those observations that are `valid`, [N]."""
        raise NotImplementedError

    def fitted(self, spec: Spec) -> Self:
        if "n_step" in type(self).model_fields:
            self = self.preferring(n_step=1)
        found = self._algorithm.fitted(spec)
        if isinstance(data := found.data(), OffPolicy) and data.n_step > 1:
            raise UsageError(
                "An intrinsic reward is added to single steps, so it needs --n-step 1."
            )
        return found

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        return State.around(self._algorithm.init(spec, rng), self.init_bonus(spec, rng))

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        return self._algorithm.policy(state.inner, progress)

    def prepare(self, state: State, data: Any, progress: Progress) -> Any:
        return self._algorithm.prepare(state.inner, self._rewarded(state, data), progress)

    def step(
        self, state: State, rows: Any, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        inner, metrics = self._algorithm.step(state.inner, rows, key, progress)
        return State.around(inner, state.bonus), metrics

    def observe(self, state: State, rollout: Rollout) -> State:
        inner = self._algorithm.observe(state.inner, self._rewarded(state, rollout))
        reached, counted = _reached(rollout)
        valid = (counted & rollout.valid).ravel()
        return State.around(inner, self.update_bonus(state.bonus, reached, valid))

    @property
    def _algorithm(self) -> Any:
        return super()

    def _rewarded(self, state: State, data: Any) -> Any:
        reached, counted = _reached(data)
        bonus = self.bonus(state.bonus, reached).reshape(counted.shape)
        return data._replace(reward=data.reward + jnp.where(counted, bonus, 0))


def _reached(data: Any) -> tuple[Observation, jax.Array]:
    """Each step's next observation, [N, ...], and whether that is no termination's placeholder."""
    if isinstance(data, Transitions):
        return data.next_observation, data.discount > 0
    later = np.s_[1:] if isinstance(data, Rollout) else np.s_[:, 1:]
    return data.observation.map(lambda x: jax.lax.collapse(x[later], 0, 2)), ~data.terminal[later]

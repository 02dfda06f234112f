"""An actor: a group of environments that a policy is run in, one rollout at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey import seeds
from covey.acting.compiled import CompiledPolicy
from covey.envs import space_json
from covey.envs.episodes import Episode, Tracked
from covey.envs.factory import EnvFactory
from covey.envs.position import Position
from covey.envs.reward import RewardFunction
from covey.envs.stepper import Stepper
from covey.errors import RunError
from covey.imports import Reference
from covey.rollout import Rollout
from covey.seeds import Purpose


@dataclass(frozen=True)
class Plan:
    """All that the actors of one run need to know, wherever they are."""

    train_env: EnvFactory
    eval_env: EnvFactory
    spaces: dict[str, Any]  # as JSON: some environments' own space classes cannot be unpickled
    reward: Reference | None
    log_info: tuple[str, ...]
    seed: int
    envs: int
    actors: int
    rollout_length: int

    def envs_of(self, actor: int) -> range:
        return range(actor * self.envs // self.actors, (actor + 1) * self.envs // self.actors)


class Experience(NamedTuple):
    rollout: Rollout
    episodes: list[Episode]  # those that ended in it
    exact: bool  # every environment was where the run had left it


class Actor:
    def __init__(self, plan: Plan, index: int, positions: Sequence[Position | None]) -> None:
        """Build the environments and bring them to their positions, given for the whole run."""
        self._plan, self._index = plan, index
        self._spaces = space_json.load(plan.spaces)
        self._own = plan.envs_of(index)
        self._stepper = Stepper(
            [self._build() for _ in self._own],
            self._spaces,
            [seeds.first_episode_seed(plan.seed, Purpose.EPISODES, env) for env in self._own],
            [positions[env] for env in self._own],
        )

    def collect(self, policy: CompiledPolicy, round_: int) -> Experience:
        length, stepper = self._plan.rollout_length, self._stepper
        rng = seeds.generator(self._plan.seed, Purpose.ACTING, self._index, round_)
        noise = policy.noise(rng, length, len(self._own))
        rollout = stepper.begin(length)
        emitted = []
        for t in range(length):
            observation = tuple([part[t] for part in rollout.observation])
            action, extras = policy.explore(observation, noise[t])
            if not np.isfinite(action).all():
                self._refuse_non_finite(rollout)
                raise RunError("The policy gave a NaN or infinite action.")
            stepper.step(t, action)
            emitted.append(extras)
        self._refuse_non_finite(rollout)
        rollout.extras.update({name: np.stack([e[name] for e in emitted]) for name in emitted[0]})
        return Experience(rollout, stepper.take_finished(), stepper.exact)

    def close(self) -> None:
        self._stepper.close()

    def _build(self) -> Tracked:
        plan = self._plan
        reward = None if plan.reward is None else RewardFunction(plan.reward)
        return Tracked(plan.train_env(), plan.log_info, reward)

    def _refuse_non_finite(self, rollout: Rollout) -> None:
        for index, array in enumerate([*rollout.observation, rollout.reward]):
            if not np.isfinite(array).all():
                name = "reward" if array is rollout.reward else self._spaces.field_name(index)
                row, env, *element = np.argwhere(~np.isfinite(array))[0].tolist()
                raise RunError(
                    f"{self._plan.train_env.name} (environment {self._own[env]}) gave"
                    f" {array[row, env][tuple(element)]} as its {name}{element or ''},"
                    f" {row} steps into the round."
                )

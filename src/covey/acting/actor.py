"""An actor: a group of environments that a policy is run in, one rollout at a time."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey import frames, seeds
from covey.acting.compiled import CompiledPolicy
from covey.acting.opponents import Lineup, Opponents
from covey.envs import space_json
from covey.envs.episodes import Episode
from covey.envs.factory import EnvFactory
from covey.envs.position import Position, memory_of, stack_of
from covey.envs.reward import RewardFunction
from covey.envs.stepper import Stepper
from covey.envs.tracking import Tracked, tracked
from covey.errors import RunError
from covey.imports import Code, Reference
from covey.networks.torso import Memory
from covey.rollout import Rollout
from covey.seeds import Purpose


@dataclass(frozen=True)
class Plan:
    """All that the actors of one run need to know, wherever they are."""

    train_env: EnvFactory
    eval_env: EnvFactory
    spaces: dict[str, Any]  # as JSON: some environments' own space classes cannot be unpickled
    reward: Reference | None
    clip_rewards: bool
    log_info: tuple[str, ...]
    seed: int
    envs: int
    actors: int
    rollout_length: int
    opponents: Opponents
    code: Code

    @property
    def frames(self) -> int:
        return self.spaces["view"]["frames"]

    def envs_of(self, actor: int) -> range:
        return range(actor * self.envs // self.actors, (actor + 1) * self.envs // self.actors)


class Experience(NamedTuple):
    rollout: Rollout  # of single frames
    memory: Memory  # a recurrent policy's, before row T
    episodes: list[Episode]  # those that ended in it
    exact: bool  # every environment was where the run had left it
    seconds: float


class Actor:
    def __init__(self, plan: Plan, index: int, positions: Sequence[Position | None]) -> None:
        """Build its environments, and bring them to their positions."""
        self._plan, self._index = plan, index
        self._spaces = space_json.load(plan.spaces)
        self._own = plan.envs_of(index)
        envs = [self._build() for _ in self._own]
        self._stepper = Stepper(envs, self._spaces, self._own, self._first_seeds(), positions)
        self._lineup = Lineup(self._spaces.spec, plan.opponents)
        self._memory = memory_of(positions)
        self._seen = self._stepper.observation  # what the policy is shown at the next row
        if plan.frames > 1:
            self._seen = stack_of(positions, self._seen, plan.frames)

    def collect(self, policy: CompiledPolicy, draw: tuple[int, ...]) -> Experience:
        began, length, stepper = time.monotonic(), self._plan.rollout_length, self._stepper
        rng = seeds.generator(self._plan.seed, Purpose.ACTING, self._index, *draw)
        noise = policy.noise(rng, length, len(self._own))
        if self._memory is None:
            self._memory = policy.empty_memory(len(self._own))
        rollout = stepper.begin(length)._replace(memory=self._memory)
        emitted, floats, stacks = [], rollout.action.dtype.kind == "f", self._plan.frames > 1
        for t in range(length):
            action, memory, extras = policy.explore(self._seen, self._memory, noise[t], rollout.env)
            if floats and not math.isfinite(np.add.reduce(action, None)):
                self._refuse_non_finite(rollout)
                raise RunError("The policy gave a NaN or infinite action.")
            frame = stepper.step(t, self._lineup.replaced(action, self._seen, rng))
            emitted.append(extras)
            self._seen = frames.pushed(self._seen, frame, rollout.first[t + 1]) if stacks else frame
            if memory is not None:
                self._memory = np.where(rollout.first[t + 1, :, None], 0, memory)
        self._refuse_non_finite(rollout)
        rollout.extras.update({name: np.stack([e[name] for e in emitted]) for name in emitted[0]})
        rollout = rollout._replace(extras=policy.extras(rollout, self._seen, self._memory))
        episodes, seconds = stepper.take_finished(), time.monotonic() - began
        return Experience(rollout, self._memory, episodes, stepper.exact, seconds)

    def close(self) -> None:
        self._stepper.close()

    def _first_seeds(self) -> list[int]:
        return [seeds.first_episode_seed(self._plan.seed, Purpose.EPISODES, e) for e in self._own]

    def _build(self) -> Tracked:
        plan = self._plan
        reward = None if plan.reward is None else RewardFunction(plan.reward)
        return tracked(plan.train_env(), plan.log_info, reward, plan.clip_rewards)

    def _refuse_non_finite(self, rollout: Rollout) -> None:
        floats = [a for a in (*rollout.observation, rollout.reward) if a.dtype.kind == "f"]
        if all(np.isfinite(array).all() for array in floats):
            return
        for row, env in np.ndindex(rollout.first.shape):
            fault = self._spaces.non_finite([part[row, env] for part in rollout.observation])
            if row and not fault and not np.isfinite(reward := rollout.reward[row - 1, env]).all():
                fault = f"{reward} as its reward"
            if fault:
                seed, step = self._stepper.place(row, env)
                raise RunError(
                    f"{self._plan.train_env.name} (environment {self._own[env]}) gave {fault},"
                    f" at step {step} of the episode with seed {seed}."
                )

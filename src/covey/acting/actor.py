"""An actor: a group of environments that a policy is run in, one rollout at a time."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey import frames, seeds
from covey.acting.compiled import CompiledPolicy
from covey.acting.opponents import Lineup, Opponents
from covey.envs import space_json
from covey.envs.copies import Copy
from covey.envs.episodes import Episode
from covey.envs.factory import EnvFactory
from covey.envs.position import Position, Restore, advanced, memory_of, stack_of
from covey.envs.reward import RewardFunction
from covey.envs.stepper import Replaying, Stepper
from covey.envs.tracking import NOT_FINITE, Tracked, tracked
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
    restore: Restore = "replay"
    restores_exactly: bool = True
    limits: tuple[float, float] = (math.inf, math.inf)  # on observations' and rewards' sizes

    @property
    def frames(self) -> int:
        return self.spaces["view"]["frames"]

    @property
    def eval_copies(self) -> float:
        """How many evaluation may have of its own. With none, it borrows environment 0."""
        return (self.train_env.copies or math.inf) - self.envs

    def envs_of(self, actor: int) -> range:
        return range(actor * self.envs // self.actors, (actor + 1) * self.envs // self.actors)


class Experience(NamedTuple):
    rollout: Rollout  # of single frames
    memory: Memory  # a recurrent policy's, before row T
    episodes: list[Episode]  # those that ended in it
    exact: bool  # every environment was where the run had left it
    seconds: float
    states: list[np.ndarray | None]  # each environment's own, if it is restored from that
    notices: set[str]


class Actor:
    def __init__(self, plan: Plan, index: int, positions: Sequence[Position | None]) -> None:
        """Build its environments. `catch_up` brings them to their positions."""
        self._plan, self._index = plan, index
        self._spaces = space_json.load(plan.spaces)
        self._own = plan.envs_of(index)
        with ExitStack() as built:
            envs = [self._tracked(built.enter_context(plan.train_env(e))) for e in self._own]
            self._stepper = Stepper(
                envs, self._spaces, self._own, self._first_seeds(), positions, plan.restore
            )
            built.pop_all()
        self._stepper.exact = plan.restores_exactly or not any(positions)
        self._lends, self._lent = index == 0 and not plan.eval_copies, False
        self._position = positions[0]  # kept up only for an environment that is lent
        self._lineup = Lineup(self._spaces.spec, plan.opponents)
        self._memory = memory_of(positions)
        self._seen = self._stepper.observation  # what the policy is shown at the next row
        if plan.frames > 1:
            self._seen = stack_of(positions, self._seen, plan.frames)

    def catch_up(self, seconds: float) -> Replaying | None:
        return self._stepper.catch_up(seconds)

    def lend(self) -> Copy | None:
        """Give up environment 0 until `take_back`. None if it is away already."""
        lent, self._lent = self._lent, True
        return None if lent else self._stepper.envs[0].env

    def take_back(self, env: Copy | None) -> None:
        """That environment, or None if it has been closed."""
        if self._lent:
            assert self._position is not None
            self._stepper.envs[0], self._lent = self._tracked(env or self._plan.train_env(0)), False
            self._stepper.restore(0, self._position)
            self._stepper.exact &= self._plan.restores_exactly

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
                self._refuse_faults()
                raise RunError("The policy gave a NaN or infinite action.")
            frame = stepper.step(t, self._lineup.replaced(action, self._seen, rng))
            emitted.append(extras)
            self._seen = frames.pushed(self._seen, frame, rollout.first[t + 1]) if stacks else frame
            if memory is not None:
                self._memory = np.where(rollout.first[t + 1, :, None], 0, memory)
        self._refuse_faults()
        rollout.extras.update({name: np.stack([e[name] for e in emitted]) for name in emitted[0]})
        rollout = rollout._replace(extras=policy.extras(rollout, self._seen, self._memory))
        restore = self._plan.restore
        states = [env.save() if restore == "state" else None for env in stepper.envs]
        if self._lends:
            self._position = advanced(self._position, rollout, 0, restore, state=states[0])
        notices = set().union(*(env.notices for env in stepper.envs))
        episodes, seconds = stepper.take_finished(), time.monotonic() - began
        return Experience(rollout, self._memory, episodes, stepper.exact, seconds, states, notices)

    def close(self) -> None:
        for env in self._stepper.envs[self._lent :]:
            env.env.close()

    def _first_seeds(self) -> list[int]:
        return [seeds.first_episode_seed(self._plan.seed, Purpose.EPISODES, e) for e in self._own]

    def _tracked(self, env: Copy) -> Tracked:
        plan = self._plan
        reward = None if plan.reward is None else RewardFunction(plan.reward)
        return tracked(env, self._spaces, env.name, plan.log_info, reward, plan.clip_rewards)

    def _refuse_faults(self) -> None:
        if found := self._stepper.fault(*self._plan.limits):
            column, fault = found
            cure = NOT_FINITE
            if not fault.startswith(("nan", "inf", "-inf")):
                cure = "Its square overflows the statistics. Have the environment clip it."
            name = f"{self._plan.train_env.name} (environment {self._own[column]})"
            raise RunError(f"{name} gave {fault}. {cure}")

"""An actor: a group of environments that a policy is run in, one rollout at a time."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from covey import seeds
from covey.acting.compiled import CompiledPolicy
from covey.acting.noise import ColoredNoise
from covey.acting.opponents import OpponentPolicies, Opponents
from covey.envs import frames, space_json
from covey.envs.checked import NOT_FINITE, CheckedEnv, checked_env
from covey.envs.copies import Copy, keeping_directory
from covey.envs.episodes import Episode
from covey.envs.factory import EnvFactory
from covey.envs.position import Position, Restore, advanced, hidden_states_of, stack_of
from covey.envs.reward import RewardFunction
from covey.envs.vector import Replaying, VectorEnv
from covey.errors import RunError, UsageError
from covey.experience import Rollout
from covey.networks.torso import HiddenState
from covey.seeds import Purpose
from covey.system.imports import Code, Reference


@dataclass(frozen=True)
class WorkerConfig:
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
    noise_color: float = 0.0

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
    hidden_state: HiddenState  # a recurrent policy's, before row T
    episodes: list[Episode]  # those that ended in it
    exact: bool  # every environment was where the run had left it
    seconds: float
    states: list[np.ndarray | None]  # each environment's own, if it is restored from that
    notices: set[str]


class Actor:
    def __init__(
        self, config: WorkerConfig, index: int, positions: Sequence[Position | None]
    ) -> None:
        """Build its environments. `catch_up` brings them to their positions."""
        self._config, self._index = config, index
        self._spaces = space_json.load(config.spaces)
        self._own = config.envs_of(index)
        with ExitStack() as built:
            envs = [self._checked(built.enter_context(config.train_env(e))) for e in self._own]
            self._vector = VectorEnv(
                envs, self._spaces, self._own, self._first_seeds(), positions, config.restore
            )
            built.pop_all()
        self._vector.exact = config.restores_exactly or not any(positions)
        self._lends, self._lent = index == 0 and not config.eval_copies, False
        self._position = positions[0]  # kept up only for an environment that is lent
        self._opponent_policies = OpponentPolicies(self._spaces, config.opponents)
        self._colored = ColoredNoise(config.seed, self._own, config.noise_color)
        self._hidden_state = hidden_states_of(positions)
        self._seen = self._vector.observation  # what the policy is shown at the next row
        if config.frames > 1:
            self._seen = stack_of(positions, self._seen, config.frames)

    def catch_up(self, seconds: float) -> Replaying | None:
        return self._vector.catch_up(seconds)

    def lend(self) -> Copy | None:
        """Give up environment 0 until `take_back`. None if it is away already."""
        lent, self._lent = self._lent, True
        return None if lent else self._vector.envs[0].env

    def take_back(self, env: Copy | None) -> None:
        """That environment, or None if it has been closed."""
        if self._lent:
            assert self._position is not None
            self._vector.envs[0], self._lent = (
                self._checked(env or self._config.train_env(0)),
                False,
            )
            self._vector.restore(0, self._position)
            self._vector.exact &= self._config.restores_exactly

    def collect(self, policy: CompiledPolicy, draw: tuple[int, ...]) -> Experience:
        with keeping_directory([env.copy for env in self._vector.envs]):
            return self._collect(policy, draw)

    def _collect(self, policy: CompiledPolicy, draw: tuple[int, ...]) -> Experience:
        began, length, vector = time.monotonic(), self._config.rollout_length, self._vector
        rng = seeds.generator(self._config.seed, Purpose.ACTING, self._index, *draw)
        if self._config.noise_color:
            noise = self._colored.rows(draw[0] * length, length, policy.noise_size)
        else:
            noise = policy.noise(rng, length, len(self._own))
        if self._hidden_state is None:
            self._hidden_state = policy.empty_hidden_state(len(self._own))
        rollout = vector.begin(length)._replace(memory=self._hidden_state)
        floats = any(leaf.dtype.kind == "f" for leaf in jax.tree.leaves(rollout.action))
        emitted, stacks = [], self._config.frames > 1
        for t in range(length):
            action, extras, after = policy.act(
                self._seen, self._hidden_state, noise[t], rollout.env
            )
            if floats and not _is_finite(action):
                self._refuse_faults()
                raise RunError("The policy gave a NaN or infinite action.")
            frame = vector.step(t, self._opponent_policies.replaced(action, self._seen, rng))
            emitted.append(extras)
            self._seen = frames.pushed(self._seen, frame, rollout.first[t + 1]) if stacks else frame
            if after is not None:
                self._hidden_state = np.where(rollout.first[t + 1, :, None], 0, after)
        self._refuse_faults()
        rollout.extras.update({name: np.stack([e[name] for e in emitted]) for name in emitted[0]})
        rollout = rollout._replace(extras=policy.extras(rollout, self._seen, self._hidden_state))
        restore = self._config.restore
        states = [_state_of(env) if restore == "state" else None for env in vector.envs]
        if self._lends:
            self._position = advanced(self._position, rollout, 0, restore, state=states[0])
        notices = set().union(*(env.notices for env in vector.envs))
        episodes, seconds = vector.take_finished(), time.monotonic() - began
        return Experience(
            rollout, self._hidden_state, episodes, vector.exact, seconds, states, notices
        )

    def close(self) -> None:
        for env in self._vector.envs[self._lent :]:
            env.env.close()

    def _first_seeds(self) -> list[int]:
        return [seeds.first_episode_seed(self._config.seed, Purpose.EPISODES, e) for e in self._own]

    def _checked(self, env: Copy) -> CheckedEnv:
        config = self._config
        reward = None if config.reward is None else RewardFunction(config.reward)
        return checked_env(
            env, self._spaces, env.name, config.log_info, reward, config.clip_rewards
        )

    def _refuse_faults(self) -> None:
        if found := self._vector.fault(*self._config.limits):
            column, fault = found
            cure = NOT_FINITE
            if not fault.startswith(("nan", "inf", "-inf")):
                cure = "Its square overflows the statistics. Have the environment clip it."
            name = f"{self._config.train_env.name} (environment {self._own[column]})"
            raise RunError(f"{name} gave {fault}. {cure}")


def _is_finite(action: Any) -> bool:
    if type(action) is np.ndarray:
        return math.isfinite(np.add.reduce(action, None))
    return all(map(_is_finite, jax.tree.leaves(action)))


def _state_of(env: CheckedEnv) -> np.ndarray | None:
    try:
        return env.save()
    except UsageError as error:
        env.notices.add(
            f"{error} Training goes on, but a resume will not be exact unless that is mended or"
            " the run uses --restore replay."
        )
        return None

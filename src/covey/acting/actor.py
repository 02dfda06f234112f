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
from covey.acting.opponents import OpponentPolicies, Opponents, with_past
from covey.envs.sources.copies import Copy, keeping_directory
from covey.envs.sources.factory import EnvFactory
from covey.envs.spaces import frames, space_json
from covey.envs.stepping.episodes import Episode
from covey.envs.stepping.forms import Form, Share
from covey.envs.stepping.position import Position, Restore, advanced, hidden_states_of, stack_of
from covey.envs.stepping.separate import Replaying, SeparateCopies, refusal
from covey.errors import RunError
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
    form: Form = Form()  # noqa: RUF009
    tasks: int = 1  # scenarios, or copies of a vector environment, that evaluation takes in turn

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
    hidden_state: HiddenState  # before row T: a recurrent policy's, and then its opponents'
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
        self._share = Share(
            factory=config.train_env,
            spaces=self._spaces,
            numbers=self._own,
            total=config.envs,
            positions=positions,
            seed=config.seed,
            restore=config.restore,
            is_exact=config.restores_exactly,
            log_info=config.log_info,
            reward=config.reward,
            clip_rewards=config.clip_rewards,
        )
        with ExitStack() as built:
            self._vector = config.form.stepper(self._share, built)
            built.pop_all()
        if not config.form.continues_episodes:
            positions = [None] * len(positions)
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
        return None if lent else self._vector.copies[0]

    def take_back(self, env: Copy | None) -> None:
        """That environment, or None if it has been closed."""
        if self._lent:
            assert self._position is not None
            assert isinstance(self._vector, SeparateCopies)
            self._vector.envs[0] = self._share.checked(env or self._config.train_env(0))
            self._lent = False
            self._vector.restore(0, self._position)
            self._vector.exact &= self._config.restores_exactly

    def collect(
        self, policy: CompiledPolicy, draw: tuple[int, ...], past: CompiledPolicy | None = None
    ) -> Experience:
        with keeping_directory(self._vector.copies):
            return self._collect(policy, draw, past)

    def _collect(
        self, policy: CompiledPolicy, draw: tuple[int, ...], past: CompiledPolicy | None
    ) -> Experience:
        began, length, vector = time.monotonic(), self._config.rollout_length, self._vector
        rng = seeds.generator(self._config.seed, Purpose.ACTING, self._index, *draw)
        if self._config.noise_color:
            noise = self._colored.rows(draw[0] * length, length, policy.noise_size)
        else:
            noise = policy.noise(rng, length, len(self._own))
        hidden_state, theirs = _parted(
            self._hidden_state, policy.empty_hidden_state(len(self._own))
        )
        rollout = vector.begin(length)._replace(memory=hidden_state)
        floats = any(leaf.dtype.kind == "f" for leaf in jax.tree.leaves(rollout.action))
        emitted, stacks = [], self._config.frames > 1
        act = policy.acting(self._seen, hidden_state, noise, rollout.env)
        for t in range(length):
            action, extras, hidden_state = act(t, self._seen, hidden_state)
            if floats and not _is_finite(action):
                self._refuse_faults()
                raise RunError("The policy gave a NaN or infinite action.")
            if past is None:
                action, theirs = self._opponent_policies.replaced(action, self._seen, theirs, rng)
            else:
                action, theirs = with_past(past, self._spaces, action, self._seen, theirs, rng)
            frame, first = vector.step(t, action)
            emitted.append(extras)
            self._seen = frames.pushed(self._seen, frame, first) if stacks else frame
            if hidden_state is not None:
                hidden_state = np.where(first[:, None], 0, hidden_state)
            if theirs is not None:
                theirs = np.where(first[:, None], 0, theirs)
            if vector.is_full:
                break
        rollout.extras.update(
            vector.finish({k: np.stack([e[k] for e in emitted]) for k in emitted[0]})
        )
        self._refuse_faults()
        rollout = rollout._replace(extras=policy.extras(rollout, self._seen, hidden_state))
        both = [each for each in (hidden_state, theirs) if each is not None]
        self._hidden_state, restore = np.hstack(both) if both else None, self._config.restore
        states = vector.states()
        if self._lends:
            self._position = advanced(self._position, rollout, 0, restore, state=states[0])
        episodes, seconds = vector.take_finished(), time.monotonic() - began
        return Experience(
            rollout, self._hidden_state, episodes, vector.exact, seconds, states, vector.notices
        )

    def close(self) -> None:
        for env in self._vector.copies[self._lent :]:
            env.close()

    def _refuse_faults(self) -> None:
        if found := self._vector.fault(*self._config.limits):
            raise refusal(self._config.train_env.name, self._own[found[0]], found[1])


def _parted(both: HiddenState, empty: HiddenState) -> tuple[HiddenState, HiddenState]:
    """The policy's hidden state, which has the shape of an empty one, and its opponents'."""
    if both is None:
        return empty, None
    own, theirs = np.hsplit(both, [0 if empty is None else empty.shape[1]])
    return None if empty is None else own, theirs if theirs.size else None


def _is_finite(action: Any) -> bool:
    if type(action) is np.ndarray:
        is_few = action.size < 64  # then Python is quicker than a call of NumPy's
        return math.isfinite(sum(action.ravel().tolist()) if is_few else action.sum())
    return all(map(_is_finite, jax.tree.leaves(action)))

"""The forms of environment. Each says how it is stepped and brought back, and what it refuses."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from covey import seeds
from covey.envs.sources.copies import Copy
from covey.envs.sources.factory import EnvFactory
from covey.envs.sources.jax_env import functions_of
from covey.envs.sources.vector import AnyCopy
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping.checked_env import CheckedEnv, checked_env
from covey.envs.stepping.lockstep import Lockstep
from covey.envs.stepping.position import Position, Restore
from covey.envs.stepping.reward import RewardFunction
from covey.envs.stepping.separate import SeparateCopies
from covey.errors import RunError, UsageError
from covey.options import flag
from covey.seeds import Purpose
from covey.system.imports import Reference

_INEXACT = "Training goes on, but no longer exactly as an undisturbed run would."
_COUNTED = {
    "env_copies": "Set their number with --envs.",
    "vary": "Name what builds one copy, or give the copies their values where they are built.",
}
_IN_ONE_CALL = {"reward": "Build that into the environment."} | _COUNTED

log = logging.getLogger("covey")


class Share(NamedTuple):
    """An actor's environments."""

    factory: EnvFactory
    spaces: Spaces
    numbers: range  # among the run's
    total: int  # of the run's
    positions: Sequence[Position | None]
    seed: int  # of the run
    restore: Restore
    is_exact: bool  # as far as a trial of that shows
    log_info: Sequence[str]
    reward: Reference | None
    clip_rewards: bool

    def checked(self, env: Copy) -> CheckedEnv:
        reward = None if self.reward is None else RewardFunction(self.reward)
        return checked_env(env, self.spaces, env.name, self.log_info, reward, self.clip_rewards)

    @property
    def vector_seed(self) -> int:
        """Another after each restart, which would otherwise play the same episodes again."""
        played = sum(position.episode + 1 for position in self.positions if position)
        number = self.numbers[0] + self.total * played
        return seeds.first_episode_seed(self.seed, Purpose.EPISODES, number)


@dataclass(frozen=True)
class Form:
    """Separate copies, which an actor builds and steps one by one."""

    copies: int = 1  # that are built at once

    kind: ClassVar[str] = "an environment"
    unfit: ClassVar[Mapping[str, str]] = {}  # the options that cannot apply, each with its cure
    takes_entities: ClassVar[bool] = True
    restore: ClassVar[Restore | None] = None  # the only way that it has
    is_vector: ClassVar[bool] = False  # each actor builds one, of several copies
    is_compiled: ClassVar[bool] = False  # it steps on the learner's device, in `acting/scan.py`
    continues_episodes: ClassVar[bool] = True  # after a restart
    least_rollout_length: ClassVar[int] = 1

    def refuse(self, options: Mapping[str, Any], name: str) -> None:
        for option, cure in self.unfit.items():
            if options.get(option):
                raise UsageError(f"{flag(option)} cannot apply, as {name} is {self.kind}. {cure}")
        if self.restore and options["restore"] not in ("auto", self.restore):
            raise UsageError(
                f"--restore {options['restore']} cannot apply, as {name} is {self.kind}. Use"
                f" --restore {self.restore}."
            )

    def actors(self, asked: int | None, factory: EnvFactory, envs: int) -> int | None:
        """How many so many environments need. None leaves it open."""
        if not self.is_vector or factory.takes_count or not envs:
            return asked
        if asked not in (None, actors := envs // self.copies):
            raise UsageError(
                f"Each actor has one {factory.name}, of {self.copies} copies, so --actors"
                f" {asked} needs --envs {self.copies * (asked or 0)}."
            )
        return actors

    def stepper(self, share: Share, stack: ExitStack) -> SeparateCopies | Lockstep:
        """What makes an actor's rollouts. All that is built is entered into the stack."""
        envs, own = list(map(share.checked, self._built(share, stack))), share.numbers
        firsts = [seeds.first_episode_seed(share.seed, Purpose.EPISODES, env) for env in own]
        stepper = SeparateCopies(envs, share.spaces, own, firsts, share.positions, share.restore)
        stepper.exact = share.is_exact or not any(share.positions)
        return stepper

    def why_inexact(self, restore: Restore) -> str:
        if restore == "reset":
            return f"An episode was cut short, since --restore reset repeats no action. {_INEXACT}"
        return (
            f"An environment could not be replayed to the same observation and rewards. {_INEXACT}"
            " If it keeps anything from one episode to the next, or its episodes are very long,"
            " give it get_state and set_state methods."
        )

    def _built(self, share: Share, stack: ExitStack) -> list[Copy]:
        return [stack.enter_context(share.factory(env)) for env in share.numbers]


class Bundled(Form):
    """The copies within a SyncVectorEnv, which are taken out of it and stepped as separate ones."""

    kind, unfit, is_vector = "a vector environment", _COUNTED, True

    def _built(self, share: Share, stack: ExitStack) -> list[Copy]:
        copies, count = _vector(share, stack), len(share.numbers)
        if len(copies) != count:
            raise RunError(f"{copies[0].name} has {len(copies)} copies, and should have {count}.")
        return copies


class Vector(Form):
    """A vector environment whose copies all step in one call."""

    kind, restore, is_vector = "a vector environment", "reset", True
    unfit = _IN_ONE_CALL | {"max_episode_steps": "Give it its own limit, as with --env-arg."}
    continues_episodes, least_rollout_length, takes_entities = False, 2, False

    def stepper(self, share: Share, stack: ExitStack) -> Lockstep:
        (env,), seed = _vector(share, stack), share.vector_seed
        options = share.log_info, share.clip_rewards
        return Lockstep(env, share.spaces, share.numbers, seed, share.positions, *options)

    def why_inexact(self, restore: Restore) -> str:
        return (
            "A vector environment's copies cannot be brought back one by one, so they began new"
            f" episodes. {_INEXACT}"
        )


class Compiled(Form):
    """A JAX environment, whose copies step in one scan with the policy."""

    kind, restore, is_compiled = "a JAX environment", "state", True
    takes_entities = False
    unfit = _IN_ONE_CALL | dict.fromkeys(
        ["env_timeout", "env_index", "arrival_order"],
        "Its copies are one compiled call, so drop that.",
    )

    def actors(self, asked: int | None, factory: EnvFactory, envs: int) -> int:
        if (asked or 1) > 1:
            log.warning("A JAX environment's copies all step in one call, so there is one actor.")
        return 1


def form_of(env: Copy) -> Form:
    if isinstance(inner := env.unwrapped, AnyCopy):
        return Vector(inner.batched.count)
    if functions_of(env):
        return Compiled()
    return Bundled(env.bundled) if env.bundled else Form()


def _vector(share: Share, stack: ExitStack) -> list[Copy]:
    built = share.factory.build(share.numbers[0], len(share.numbers), share.vector_seed)
    return list(map(stack.enter_context, built))

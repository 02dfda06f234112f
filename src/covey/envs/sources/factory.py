"""A recipe that builds an environment, with its arguments and wrappers, in any process."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import chdir, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from covey.envs.remote import simulator
from covey.envs.sources import atari, conventions, jax_env, suites, variation, zoo
from covey.envs.sources.copies import Copy, InTurn, SideEffects, layers
from covey.envs.sources.finding import creator_of, find, is_built, is_instance
from covey.envs.sources.joint import Joint
from covey.envs.sources.vector import AnyCopy, Batched, is_batched
from covey.envs.spaces.checks import OLD_INTERFACE
from covey.errors import (
    BuildingError,
    UsageError,
    missing_extra,
    unknown_argument,
    user_code,
)
from covey.system import imports
from covey.system.imports import Reference

_MOST_TASKS = 16  # of a vector environment that does not show whether its copies differ


@dataclass(frozen=True)
class EnvFactory:
    """Environments do not survive pickling, so this travels to the workers in their place."""

    source: Any  # a reference, a registration, or the one environment that there is
    arguments: Mapping[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    wrappers: tuple[Reference, ...] = ()
    screen_size: int = atari.SCREEN_SIZE  # of an Atari game's frames; 0 leaves the game as it is
    timeout: float | None = None  # seconds for one reset or step
    index_name: str | None = None  # the argument that takes each copy's number
    first_index: int = 0  # runs side by side must not share numbers
    copies: int | None = None  # how many may be alive at once
    side_effects: SideEffects = field(default_factory=SideEffects)
    team: bool = False  # the parts of a Gymnasium environment's Tuple spaces are its agents'
    share: int = 1  # of the copies that an actor's vector environment has, if it can be told
    replaces_limits: bool = True  # before format 3, a shorter time limit within the environment won
    variants: tuple[Mapping[str, Any], ...] = ()  # more arguments, which the copies take in turn
    isolate: bool = False  # each copy has a process of its own
    python: str | None = None  # likewise, in that other Python

    @property
    def name(self) -> str:
        source = self.source
        return (
            source.id if isinstance(source, EnvSpec | zoo.Registration) else imports.name_of(source)
        )

    def portable(self) -> "EnvFactory":
        """Carry along an id's registration, which the user's script may have made only here."""
        if not isinstance(self.source, str) or ":" in self.source or self.python:
            return self
        if self.source not in gym.registry:
            found, _ = self.find()
            return replace(self, source=found) if isinstance(found, zoo.Registration) else self
        spec = gym.registry[self.source]
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
            creator: Any = load_env_creator(spec.entry_point)
            spec = replace(spec, entry_point=creator)
        return replace(self, source=spec)

    @property
    def may_return_one_object(self) -> bool:
        """Whether the environment comes from a function. A class makes a new one each time."""
        found, _ = self.find()
        return not (
            self.is_remote
            or is_built(found)
            or isinstance(creator_of(found), type | zoo.Registration)
        )

    @property
    def is_remote(self) -> bool:
        return bool(self.isolate or self.python or simulator.is_foreign(self.source))

    @property
    def is_in_one_process(self) -> bool:
        """Whether no worker could have a copy."""
        return is_instance(self.source) or simulator.is_foreign(self.source, simulator.LISTEN)

    @property
    def is_scarce(self) -> bool:
        """Whether a copy holds something, such as a port or a licence, that another would want."""
        return bool(self.index_name or self.copies)

    @property
    def takes_count(self) -> bool:
        """Whether a vector environment can be told how many copies to have."""
        return "num_envs" in self._parameters() and "num_envs" not in self.arguments

    def varying(self, vary: variation.Vary, count: int | None = None) -> "EnvFactory":
        """For so many copies, or with the scenarios that an evaluation plays."""
        return replace(self, variants=variation.variants(vary, self._default_of, count))

    @property
    def scenarios(self) -> list["EnvFactory"]:
        """One for each variant, whose copies are all alike."""
        return [
            replace(self, arguments={**self.arguments, **each}, variants=())
            for each in self.variants
        ] or [self]

    def as_it_pays(self, index: int = 0) -> Copy:
        """A copy, which is a team if a step shows a reward for each part of its Tuple spaces."""
        env = self(index)
        if not conventions.has_a_part_for_each(env):
            return env
        with closing(env), user_code(self.name):
            team = conventions.pays_each(env)
        return replace(self, team=team)(index)

    def try_out(self) -> None:
        self().close()

    def with_every_task(self, index: int = 0) -> tuple[Copy, int]:
        """A copy to evaluate in, and the number of consecutive seeds that cover its tasks.

        They are a vector environment's copies, if those differ.
        """
        if is_instance(self.source):
            return self(index), 1
        first, *_ = built = self.build(index)
        inner = first.unwrapped
        is_vector = first.bundled or (isinstance(inner, AnyCopy) and inner.batched.holds_copies)
        if not is_vector:  # each episode steps all copies, so too many are only sampled
            count = inner.batched.count if isinstance(inner, AnyCopy) else 1
            return first, count if count <= _MOST_TASKS else 1
        for each in built:
            each.close()
        (whole,) = self.build(index, self.share, unbundles=False)
        with user_code(self.name), whole.entered():
            batched = cast(AnyCopy, whole.unwrapped).batched
            differ = batched.has_several_tasks()
        if differ and not first.bundled:
            return whole, batched.count
        whole.close()
        if not differ:
            return self(index), 1
        built = self.build(index, self.share)
        return Copy(InTurn(built), self.name, SideEffects(False), None, True), len(built)

    def find(self) -> tuple[Any, Path]:
        """What builds the environment, imported, and the directory in which it should."""
        if self.is_remote:
            return self._recipe(), Path.cwd()
        return find(self.source) if isinstance(self.source, str) else (self.source, Path.cwd())

    def _recipe(self) -> simulator.Recipe:
        """A Python environment is built and wrapped on the far side."""
        own = simulator.Recipe(self.name, self.source, self.timeout)
        if simulator.is_foreign(self.source):
            if self.python:
                raise UsageError(
                    f"--env-python is for a Python environment, and not for {self.name}."
                )
            return own
        given = [self.source, *self.wrappers]
        if self.python and not all(isinstance(each, str) for each in given):
            raise UsageError(
                "--env-python needs the environment and its wrappers by name, as in file.py:MyEnv."
            )
        if is_instance(self.source):
            raise UsageError(
                "An environment object is one copy in this process, so --isolate cannot apply."
            )
        found = None if self.python else replace(self, isolate=False).find()[0]
        if not self.python and isinstance(self.source, str) and ":" not in self.source:
            given[0] = found
        is_game = isinstance(found, EnvSpec) and atari.is_game(found, dict(self.arguments))
        if is_game and self.screen_size:
            raise UsageError("Atari games share nothing between copies. Leave out --isolate.")
        source, *wrappers = (
            each if isinstance(each, str) else cloudpickle.dumps(each) for each in given
        )
        python = self.python or sys.executable
        return own._replace(
            source=source,
            python=python,
            wrappers=wrappers,
            max_episode_steps=self.max_episode_steps,
        )

    def __call__(self, index: int = 0) -> Copy:
        first, *others = self.build(index)
        for other in others:
            other.close()
        return first

    def build(
        self, index: int, count: int = 1, seed: int | None = None, unbundles: bool = True
    ) -> list[Copy]:
        """One environment, which may be a vector of so many; or a SyncVectorEnv's own copies."""
        (found, directory), home = self.find(), Path.cwd()
        is_wrapped = isinstance(found, simulator.Recipe) and found.wrappers  # on the far side
        here = () if is_wrapped else self.wrappers
        wrappers = [(imports.resolve(each), imports.name_of(each)) for each in here]
        own = self.variants[index % len(self.variants)] if self.variants else {}
        arguments = copy.deepcopy({**self.arguments, **own})
        if self.index_name:
            arguments.setdefault(self.index_name, self.first_index + index)
        parameters = self._parameters()
        if self.takes_count:
            arguments["num_envs"] = count
        takes_seed = "seed" in parameters and "seed" not in arguments
        needs_seed = takes_seed and parameters["seed"].default is inspect.Parameter.empty
        if takes_seed and (seed is not None or "num_envs" in parameters or needs_seed):
            arguments["seed"] = index if seed is None else seed
        with user_code(f"Building {self.name}", BuildingError), chdir(directory):
            env = self._build(found, arguments)
            for wrapper, name in wrappers:
                env = _wrapped(env, wrapper, name)
            if needs_seed and not is_batched(env):
                raise UsageError(f"{self.name} needs a seed. Pass it with --env-arg seed=N.")
            bundled = unbundles and type(env) is gym.vector.SyncVectorEnv
            envs = self._copies_in(env) if bundled else [self._as_gymnasium(env)]
            if isinstance(first := envs[0].unwrapped, AnyCopy):
                self._add_atari_limit(first, arguments)
                if takes_seed:
                    first.rebuilt = lambda seed: self.build(index, count, seed)[0].unwrapped
            moved = self.side_effects.changes_directory or Path.cwd() != home
            side_effects = self.side_effects._replace(changes_directory=moved)
            owned = not is_instance(found)
            return [
                Copy(e, self.name, side_effects, self.timeout, owned, len(envs) * bundled)
                for e in envs
            ]

    def _add_atari_limit(self, env: AnyCopy, arguments: Mapping[str, Any]) -> None:
        """ALE's vector environment keeps its limit to itself."""
        if type(env.batched.core).__module__.startswith("ale_py"):
            given = {k: each.default for k, each in self._parameters().items()} | dict(arguments)
            frames = given.get("max_num_frames_per_episode", 108_000)
            skip = given.get("frameskip", 4)
            env.max_episode_steps = -(-frames // skip)

    def _copies_in(self, vector: Any) -> list[gym.Env]:
        """A SyncVectorEnv steps them one by one. So can Covey, which then seeds each itself."""
        Batched(vector, self.name)  # which refuses an unknown autoreset mode
        copies, vector.envs = vector.envs, []
        return [self._as_gymnasium(self._limited(each)) for each in copies]

    def _parameters(self) -> Mapping[str, Any]:
        found, _ = self.find()
        if isinstance(found, EnvSpec) or is_built(found):
            return {}
        try:
            return inspect.signature(found).parameters
        except ValueError:  # compiled code has no signature
            return {}

    def _default_of(self, key: str) -> Any:
        found, _ = replace(self, isolate=False).find()
        with suppress(KeyError, ValueError, TypeError):
            return inspect.signature(creator_of(found)).parameters[key].default
        return None

    def _as_gymnasium(self, env: Any) -> gym.Env:
        if is_batched(env):
            return self._limited(AnyCopy(Batched(env, self.name)))
        if jax_env.is_pure(env):
            is_suite = isinstance(env, suites.Suite)
            functions = env.functions if is_suite else jax_env.Functions(env, self.name)
            one: gym.Env = (
                Joint(jax_env.OneTeam(functions), self.name)
                if functions.agents
                else jax_env.OneAgent(functions)
            )
            limit = getattr(env, "max_episode_steps", None)
            return self._limited(one if limit is None else gym.wrappers.TimeLimit(one, limit))
        if hasattr(env, "agent_iter"):
            env = conventions.Turns(env)
        elif self.team and conventions.has_a_part_for_each(env):
            env = conventions.Tuples(env)
        return env if isinstance(env, gym.Env) else self._limited(Joint(env, self.name))

    def _limited(self, env: gym.Env) -> gym.Env:
        if (limit := self.max_episode_steps) is None:
            return env
        for each in layers(env) if self.replaces_limits and not is_instance(self.source) else ():
            if isinstance(each, gym.wrappers.TimeLimit) and type(each) is not simulator.FarLimit:
                each._max_episode_steps = max(each._max_episode_steps, limit)
        return gym.wrappers.TimeLimit(env, limit)

    def _build(self, found: Any, arguments: dict[str, Any]) -> Any:
        try:
            if is_built(found):
                env = found
            elif not isinstance(found, EnvSpec):
                env = found(**arguments)
            elif self.screen_size and atari.is_game(found, arguments):
                env = atari.make(found, arguments, self.screen_size)
            else:
                limit = {"max_episode_steps": self.max_episode_steps}
                return gym.make(found, disable_env_checker=True, **limit | arguments)
        except gym.error.DependencyNotInstalled as error:
            package = getattr(error.__cause__, "name", None)
            if package in imports.EXTRAS:
                raise missing_extra(self.name, imports.EXTRAS[package]) from None
            raise UsageError(f"{self.name} needs a package that is missing: {error}") from None
        except TypeError as error:
            self._refuse_arguments(found, arguments, error)
            raise
        _check_kind(env, self.name)
        return self._limited(env) if isinstance(env, gym.Env) else env

    def _refuse_arguments(self, found: Any, arguments: dict[str, Any], error: TypeError) -> None:
        """Raise `UsageError` if the arguments, and not the environment's code, caused the error."""
        signature = inspect.signature(creator_of(found))
        if refusal := unknown_argument(self.name, arguments, str(error), signature.parameters):
            raise refusal from None
        try:
            signature.bind(**(found.kwargs if isinstance(found, EnvSpec) else {}) | arguments)
        except TypeError as mismatch:
            raise UsageError(
                f"{self.name} cannot be built: {mismatch}. Pass it with --env-arg KEY=VALUE."
            ) from None


def _wrapped(env: Any, wrapper: Callable[[Any], Any], name: str) -> Any:
    if jax_env.is_pure(env):
        raise UsageError(
            "--wrapper cannot apply to a JAX environment. Wrap its reset and step in the function"
            " that builds it."
        )
    try:
        env = wrapper(env)
    except (AssertionError, TypeError, AttributeError) as error:
        if not is_batched(env):
            raise
        raise UsageError(
            f"--wrapper {name} cannot apply to a vector environment: {error}\nUse one from"
            " gymnasium.wrappers.vector, or wrap each copy in the function that builds them."
        ) from None
    _check_kind(env, f"The wrapper {name}")
    return env


def _check_kind(env: Any, maker: str) -> None:
    if isinstance(env, gym.Env) or is_batched(env) or jax_env.is_pure(env):
        return
    if hasattr(env, "step_async"):
        raise UsageError(
            f"{maker} gave a vector environment that is not Gymnasium's. Name what builds one copy,"
            " and set their number with --envs."
        )
    if hasattr(env, "possible_agents"):
        return
    raise UsageError(
        f"{maker} gave a {type(env).__name__}, not a gymnasium.Env or a PettingZoo"
        " environment with possible_agents."
        + (f"\n{OLD_INTERFACE}" if hasattr(env, "step") else "")
    )

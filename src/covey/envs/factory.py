"""From any way of naming an environment to a recipe that builds it in any process."""

import copy
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from contextlib import chdir
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from covey.envs import atari
from covey.envs.checks import OLD_INTERFACE
from covey.envs.copies import Copy, SideEffects
from covey.envs.joint import Joint
from covey.errors import UsageError, missing_extra, suggestion, user_code
from covey.system import imports
from covey.system.imports import Reference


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

    @property
    def name(self) -> str:
        return self.source.id if isinstance(self.source, EnvSpec) else imports.name_of(self.source)

    def portable(self) -> "EnvFactory":
        """Carry along an id's registration, which the user's script may have made only here."""
        if not isinstance(self.source, str) or self.source not in gym.registry:
            return self
        spec = gym.registry[self.source]
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
            creator: Any = load_env_creator(spec.entry_point)
            spec = replace(spec, entry_point=creator)
        return replace(self, source=spec)

    @property
    def may_return_one_object(self) -> bool:
        """Whether the environment comes from a function. A class makes a new one each time."""
        found, _ = self.find()
        return not (is_instance(found) or isinstance(_creator(found), type))

    @property
    def is_scarce(self) -> bool:
        """Whether a copy holds something, such as a port or a licence, that another would want."""
        return bool(self.index_name or self.copies)

    def try_out(self) -> None:
        self().close()

    def find(self) -> tuple[Any, Path]:
        """What builds the environment, imported, and the directory in which it should."""
        return _find(self.source) if isinstance(self.source, str) else (self.source, Path.cwd())

    def __call__(self, index: int = 0) -> Copy:
        (found, directory), home = self.find(), Path.cwd()
        wrappers = [(imports.resolve(each), imports.name_of(each)) for each in self.wrappers]
        arguments = copy.deepcopy(dict(self.arguments))
        if self.index_name:
            arguments.setdefault(self.index_name, self.first_index + index)
        with user_code(f"Building {self.name}"), chdir(directory):
            env = self._build(found, arguments)
            for wrapper, name in wrappers:
                env = wrapper(env)
                _check_kind(env, f"The wrapper {name}")
            env = env if isinstance(env, gym.Env) else self._limited(Joint(env, self.name))
            moved = self.side_effects.changes_directory or Path.cwd() != home
            side_effects = self.side_effects._replace(changes_directory=moved)
            return Copy(env, self.name, side_effects, self.timeout, owned=not is_instance(found))

    def _limited(self, env: gym.Env) -> gym.Env:
        limit = self.max_episode_steps
        return env if limit is None else gym.wrappers.TimeLimit(env, limit)

    def _build(self, found: Any, arguments: dict[str, Any]) -> Any:
        try:
            if is_instance(found):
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
        signature = inspect.signature(_creator(found))
        for key in arguments:
            if f"unexpected keyword argument {key!r}" in str(error):
                hint = suggestion(key, signature.parameters)
                raise UsageError(f"{self.name} takes no argument {key}.{hint}") from None
        try:
            signature.bind(**(found.kwargs if isinstance(found, EnvSpec) else {}) | arguments)
        except TypeError as mismatch:
            raise UsageError(
                f"{self.name} cannot be built: {mismatch}. Pass it with --env-arg KEY=VALUE."
            ) from None


def is_instance(source: Any) -> bool:
    """Whether it is an environment itself, and not something that builds one."""
    return hasattr(source, "step") and not isinstance(source, type)


def _creator(found: Any) -> Any:
    creator = found.entry_point if isinstance(found, EnvSpec) else found
    return load_env_creator(creator) if isinstance(creator, str) else creator


def _find(name: str) -> tuple[EnvSpec | Callable[..., Any], Path]:
    module_name, _, rest = name.rpartition(":")
    if module_name:
        module = imports.import_module(module_name)
        is_id = not all(part.isidentifier() for part in rest.split("."))
        is_id |= rest in gym.registry and not hasattr(module, rest)
        return _registered(rest) if is_id else imports.resolve(name), imports.directory_of(module)
    if name.endswith(".py"):
        raise UsageError(f"Name the class or function in the file too, as in {name}:MyEnv.")
    if name.startswith("ALE/") or ("NoFrameskip-v" in name and name not in gym.registry):
        imports.import_module("ale_py")
    elif "." in name and name not in gym.registry and "-" not in name:
        module = imports.import_module(name)
        if hasattr(module, "raw_env") and not hasattr(module, "parallel_env"):
            raise UsageError(f"{name} {_TURN_BASED}")
        if not hasattr(module, "parallel_env"):
            raise UsageError(f"Name the class or function in the module too, as in {name}:MyEnv.")
        return module.parallel_env, imports.directory_of(module)
    elif name not in gym.registry and importlib.util.find_spec("ale_py"):
        imports.import_module("ale_py")  # its older ids, such as Pong-v4, have no mark
    return _registered(name), Path.cwd()


def _registered(name: str) -> EnvSpec:
    if name not in gym.registry:
        # Newest first, so that an id without a version is offered its latest one.
        versions = sorted(
            (id_ for id_ in gym.registry if id_.startswith(f"{name}-v")), reverse=True
        )
        raise UsageError(
            f"There is no environment {name}.{suggestion(name, versions[:1] or gym.registry)}\n"
            "Name your own as file.py:MyEnv, module:function or module:MyEnv-v0."
        )
    return gym.registry[name]


def _check_kind(env: Any, maker: str) -> None:
    if hasattr(env, "agent_iter"):
        raise UsageError(f"{maker} {_TURN_BASED}")
    if isinstance(env, gym.vector.VectorEnv) or hasattr(env, "step_async"):
        raise UsageError(
            f"{maker} gave a vector environment. Name what builds one copy, and set their number"
            " with --envs."
        )
    if isinstance(env, gym.Env) or hasattr(env, "possible_agents"):
        return
    raise UsageError(
        f"{maker} gave a {type(env).__name__}, not a gymnasium.Env or a PettingZoo"
        " ParallelEnv with possible_agents."
        + (f"\n{OLD_INTERFACE}" if hasattr(env, "step") else "")
    )


_TURN_BASED = """\
is turn-based, and Covey needs agents that act at the same time. Name its parallel_env if it has
one. If it changes only after every agent's turn, pettingzoo.utils.aec_to_parallel converts it.
Otherwise wrap it as a gymnasium.Env for one player, with the others' moves made inside step."""

"""From any way of naming a Python environment to what builds it."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from covey.envs.sources import jax_env, suites, zoo
from covey.errors import NotFoundError, UsageError, suggestion
from covey.system import imports


def find(name: str) -> tuple[EnvSpec | Callable[..., Any], Path]:
    """What builds the environment, imported, and the directory in which it should."""
    module_name, _, rest = name.rpartition(":")
    if module_name and name.partition(":")[0] in suites.SUITES:
        return functools.partial(suites.built, name), Path.cwd()
    if module_name:
        module = imports.import_module(module_name)
        is_id = not all(part.isidentifier() for part in rest.split("."))
        is_id |= rest in gym.registry and not hasattr(module, rest)
        return _registered(rest) if is_id else imports.resolve(name), imports.directory_of(module)
    if name.endswith(".py"):
        raise UsageError(f"Name the class or function in the file too, as in {name}:MyEnv.")
    is_known = name in gym.registry
    if name.startswith("ALE/") or ("NoFrameskip-v" in name and not is_known):
        imports.import_module("ale_py")
    elif not is_known:
        if "." in name and "-" not in name:
            return _pettingzoo_module(name)
        if found := zoo.registered(name):
            return found, Path.cwd()
        if importlib.util.find_spec("ale_py"):
            imports.import_module("ale_py")  # its older ids, such as Pong-v4, have no mark
    return _registered(name), Path.cwd()


def is_instance(source: Any) -> bool:
    """Whether it is an environment itself, with a state, and not something that builds one."""
    return is_built(source) and not jax_env.is_pure(source)


def is_built(source: Any) -> bool:
    return hasattr(source, "step") and not isinstance(source, type)


def creator_of(found: Any) -> Any:
    """The class or function, which a registration only names."""
    creator = found.entry_point if isinstance(found, EnvSpec) else found
    return load_env_creator(creator) if isinstance(creator, str) else creator


def _pettingzoo_module(name: str) -> tuple[Callable[..., Any], Path]:
    module = imports.import_module(name)
    if not (hasattr(module, "parallel_env") or hasattr(module, "raw_env")):
        raise UsageError(f"Name the class or function in the module too, as in {name}:MyEnv.")
    creators = (getattr(module, each, None) for each in ("parallel_env", "env", "raw_env"))
    return next(filter(callable, creators)), imports.directory_of(module)


def _registered(name: str) -> EnvSpec | zoo.Registration:
    if name not in gym.registry:
        if found := zoo.registered(name):
            return found
        known = [*gym.registry, *(spec.id for spec in zoo.specs())]
        # Newest first, so that an id without a version is offered its latest one.
        versions = sorted((id_ for id_ in known if id_.startswith(f"{name}-v")), reverse=True)
        raise NotFoundError(
            f"There is no environment {name}.{suggestion(name, versions[:1] or known)}\n"
            "Name your own as file.py:MyEnv, module:function or module:MyEnv-v0."
        )
    return gym.registry[name]

"""A `Config` from flat keys and values and back, and the user's code that it names."""

from collections.abc import Mapping
from typing import Any, TypeVar

from covey.algorithms import registry
from covey.envs.remote import simulator
from covey.envs.sources import atari
from covey.envs.sources.factory import EnvFactory
from covey.envs.sources.logged import NO_ENV, Logged
from covey.errors import UsageError
from covey.experience import OnPolicy
from covey.options import Options, refuse_unknown
from covey.runs.settings import Call, Config
from covey.system import imports

_USUAL_UPDATES = 20_000

Chosen = TypeVar("Chosen", bound=Options)


def parse_config(values: Mapping[str, Any]) -> Config:
    """The options of a `Call` may be among the values, and are ignored."""
    given = values.get("algorithm")
    if values.get("env") is None and values.get("dataset"):
        values = {"eval_episodes": 0, **values, "env": NO_ENV}
    if given is None or values.get("env") is None:
        raise UsageError("Name an algorithm and an environment: covey train ppo CartPole-v1")
    if isinstance(given, Options):
        values = given.model_dump(exclude_unset=True) | dict(values)
        given = type(given)
    kind = registry.find(imports.keep(given) if callable(given) else given)
    refuse_unknown(values, [name for group in (kind, Config, Call) for name in group.model_fields])
    config = pick(Config, {**values, "algorithm": pick(kind, values)})
    if "steps" not in values and kind.counts_updates:
        config = config.model_copy(update={"steps": _USUAL_UPDATES})
    config = _with_updates(config, values)
    return _with_own_reward(config) if simulator.is_foreign(config.env, simulator.FMU) else config


def _with_updates(config: Config, values: Mapping[str, Any]) -> Config:
    """With the steps that `updates`, if among the values, stands for."""
    updates, own = pick(Call, {"updates": values.get("updates")}).updates, config.algorithm
    if updates is None:
        return config
    if not own.offline or not isinstance(data := own.data(), OnPolicy):
        raise UsageError("--updates is the budget for learning from a --dataset. Use --steps.")
    steps = updates if own.counts_updates else -(-updates * data.batch_size // data.epochs)
    return config.model_copy(update={"steps": steps})


def _with_own_reward(config: Config) -> Config:
    """An FMU has no reward but the user's, so that one is reported too."""
    name = config.reward and imports.name_of(config.reward)
    own = config.env_arg | ({"reward_function": name} if name else {})
    # Its own process could not find a function that has no import path.
    simulator.require_reward(config.env, {} if imports.is_unnamed(name) else own, "--reward ")
    return config.model_copy(update={"reward": None, "env_arg": own})


def replacing(config: Config, settings: Mapping[str, Any], call: Call) -> Config:
    """As a resume does."""
    if settings.get("reward") and simulator.is_foreign(config.env, simulator.FMU):
        raise UsageError("An FMU's reward changes with --env-arg reward_function=file.py:function.")
    return _with_updates(config.model_copy(update=settings), dict(call))


def flattened(config: Config) -> dict[str, Any]:
    """The inverse of `parse_config`, with each callable as its import path."""
    named: dict[str, Any] = {
        "algorithm": registry.name_of(config.algorithm),
        "env": imports.name_of(config.env),
        "wrapper": [imports.name_of(wrapper) for wrapper in config.wrapper],
    }
    for name in ("reward", "against", "init_from"):
        named[name] = (given := getattr(config, name)) and imports.name_of(given)
    return dict(config) | named | config.algorithm.model_dump()


def code_in(config: Config) -> dict[str, Any]:
    """The user's own objects that evaluation needs, whether or not they have import paths."""
    network = config.network
    return {
        "algorithm": config.algorithm,
        "network": imports.resolve(network) if network and imports.is_unnamed(network) else None,
        "env": config.env,
        "wrapper": config.wrapper,
        "against": config.against,
        "reward": config.reward,
    }


def env_factory(config: Config, *, evaluation: bool = False) -> EnvFactory:
    if config.env == NO_ENV:
        return EnvFactory(Logged, {"dataset": config.dataset})
    return EnvFactory(
        config.env,
        config.env_arg | (config.eval_env_arg if evaluation else {}),
        config.max_episode_steps,
        config.wrapper,
        atari.SCREEN_SIZE if config.screen_size is None else config.screen_size,
        config.env_timeout,
        config.env_index,
        copies=config.env_copies,
        share=-(-config.algorithm.envs // (config.actors or 1)),
        replaces_limits=config.format >= 3,
        isolate=config.isolate,
        python=config.env_python,
    )


def pick(kind: type[Chosen], values: Mapping[str, Any]) -> Chosen:
    """Build one group of options from those of the values that belong to it."""
    return kind(**{name: value for name, value in values.items() if name in kind.model_fields})

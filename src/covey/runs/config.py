"""An algorithm and its settings: all that shapes a run's result."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from covey import imports
from covey.algorithms import registry
from covey.algorithms.protocol import Algorithm
from covey.envs import atari
from covey.envs.factory import EnvFactory
from covey.errors import UsageError
from covey.options import Options, refuse_unknown
from covey.runs.settings import Call, Destination, Settings

Chosen = TypeVar("Chosen", bound=Options)


class Config(NamedTuple):
    algorithm: Algorithm
    settings: Settings

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Config":
        """From flat keys and values. The options of one call may be among them, and are ignored."""
        given = values.get("algorithm")
        if given is None or values.get("env") is None:
            raise UsageError("Name an algorithm and an environment: covey train ppo CartPole-v1")
        if isinstance(given, Options):
            values = given.model_dump(exclude_unset=True) | dict(values)
            given = type(given)
        kind = registry.find(imports.keep(given) if callable(given) else given)
        groups = (kind, Settings, Call, Destination)
        refuse_unknown(values, ["algorithm", *(name for g in groups for name in g.model_fields)])
        algorithm: Any = pick(kind, values)
        return cls(algorithm, pick(Settings, values))

    def flat(self) -> dict[str, Any]:
        """The inverse of `parse`, with each callable as its import path."""
        settings = self.settings
        named = {
            "env": imports.name_of(settings.env),
            "wrapper": [imports.name_of(wrapper) for wrapper in settings.wrapper],
            "reward": settings.reward and imports.name_of(settings.reward),
        }
        name = {"algorithm": registry.name_of(self.algorithm)}
        return name | dict(settings) | named | self.algorithm.model_dump()

    def code(self) -> dict[str, Any]:
        """The user's own objects that evaluation needs, whether or not they have import paths."""
        network = self.settings.network
        return {
            "algorithm": self.algorithm,
            "network": imports.resolve(network)
            if network and imports.is_unnamed(network)
            else None,
            "env": self.settings.env,
            "wrapper": self.settings.wrapper,
        }

    def env_factory(self, *, evaluation: bool = False) -> EnvFactory:
        settings = self.settings
        arguments = settings.env_arg | (settings.eval_env_arg if evaluation else {})
        screen = atari.SCREEN_SIZE if settings.screen_size is None else settings.screen_size
        return EnvFactory(
            settings.env,
            arguments,
            settings.max_episode_steps,
            settings.wrapper,
            screen,
            settings.env_timeout,
            settings.env_index,
            copies=settings.env_copies,
        )


def pick(kind: type[Chosen], values: Mapping[str, Any]) -> Chosen:
    """Build one group of options from those of the values that belong to it."""
    return kind(**{name: value for name, value in values.items() if name in kind.model_fields})

"""Who is to play and where: a call's options, completed by those of the run that it names."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from covey.acting.controllers import Controller
from covey.acting.opponents import Opponents, sampling
from covey.acting.policy import Policy
from covey.envs.remote.simulator import require_reward
from covey.envs.sources.factory import EnvFactory
from covey.envs.sources.finding import is_instance
from covey.envs.sources.logged import NO_ENV
from covey.envs.spaces.translation import Spaces
from covey.errors import UsageError
from covey.results.settings import TrialSettings
from covey.runs import changes
from covey.runs.config import env_factory
from covey.runs.folder import RunFolder
from covey.runs.run import code_of, controller_named, is_run, loaded, opponents_named
from covey.runs.settings import Config
from covey.system.imports import is_unnamed, name_of, refuse_unnamed


class Trial(NamedTuple):
    player: Controller
    factory: EnvFactory
    settings: Any  # `TrialSettings`, or more
    folder: RunFolder | None
    config: Config | None  # of that run
    vary: dict[str, Any]  # the run's, where it applies

    @classmethod
    def of(cls, given: Any, settings: TrialSettings) -> "Trial":
        folder, config, vary = None, None, dict[str, Any]()
        if is_run(given):
            config = changes.current(folder := RunFolder.existing(given))
            if config.env == NO_ENV and settings.env is None:
                raise UsageError(
                    f"{folder.path} learned from logs alone, so there is nothing to play in, and it"
                    " has no score. If you have a simulator, name it with `covey eval --env`."
                )
            settings, vary = _with_run_defaults(settings, config, code_of(given))
            given = loaded(given, settings.checkpoint)
        elif settings.checkpoint is not None:
            raise UsageError("checkpoint applies to a run. Choose a policy's in covey.load.")
        if settings.env is None:
            raise UsageError(
                "Name the environment, as in evaluate(policy, 'Hopper-v5') or with --env."
            )
        player = controller_named(given)._replace(samples=settings.stochastic)
        if not isinstance(given, Policy):
            for name in ("opponent", "stochastic"):
                if getattr(settings, name):
                    raise UsageError(
                        f"{name} applies to a trained policy, not to a plain function."
                    )
            is_judged = any(dict(settings).get(name) for name in ("against", "limit"))
            player = player._replace(is_checked=is_judged or isinstance(given, str | type))
        else:
            player = facing(player, opponents_named(settings.opponent, given._spaces))
            if settings.stochastic_opponents:
                player = facing(player, sampling(player.source._opponents))
            player = player._replace(name="The policy")
        require_reward(settings.env, settings.env_arg, "--env-arg reward_function=")
        factory = _factory(settings, config, given._spaces if isinstance(given, Policy) else None)
        return cls(player, factory, settings, folder, config, vary)

    @property
    def policy(self) -> Policy | None:
        return self.player.source if isinstance(self.player.source, Policy) else None

    @property
    def opponents(self) -> dict[str, str]:
        players = self.policy._opponents if self.policy else {}
        usual = {name: "the run's opponent" if each else "random" for name, each in players.items()}
        return usual | self.settings.opponent

    def in_one_scenario(self) -> "Trial":
        """The middle one of a run that varies its environment."""
        with self.building():
            every = self.factory.varying(self.vary).scenarios
        return self._replace(factory=every[len(every) // 2], vary={})

    def building(self) -> AbstractContextManager[None]:
        return self.folder.finding_user_code() if self.folder else nullcontext()


def facing(player: Controller, opponents: Opponents) -> Controller:
    """A trained policy, with some of its agents played by others."""
    if not opponents:
        return player
    own = player.source
    policy = Policy(own._network, own._spaces, own.step, {**own._opponents, **opponents})
    return player._replace(source=policy)


def _factory(settings: TrialSettings, config: Config | None, spaces: Spaces | None) -> EnvFactory:
    """What the settings leave open is as in the run, or else as the policy's spaces need it."""
    own = env_factory(config) if config else None
    is_new_limit = own and settings.max_episode_steps != own.max_episode_steps
    return EnvFactory(
        settings.env,
        settings.env_arg,
        settings.max_episode_steps,
        settings.wrapper,
        own.screen_size if own else spaces.view.screen_size if spaces else 0,
        share=own.share if own else 1,
        copies=own.copies if own else None,
        replaces_limits=own.replaces_limits if own and not is_new_limit else True,
        index_name=settings.env_index,
        timeout=settings.env_timeout,
        isolate=settings.isolate,
        python=settings.env_python,
        team=bool(spaces and spaces.spec.agents),
    )


def _with_run_defaults(
    given: TrialSettings, config: Config, code: Mapping[str, Any]
) -> tuple[TrialSettings, dict[str, Any]]:
    own = env_factory(config, evaluation=True)
    # Arguments belong to the environment that they were meant for.
    same = given.env in (None, own.source) or is_unnamed(config.env)
    source = code.get("env", own.source) if is_unnamed(own.source) else own.source
    wrappers = own.wrappers
    if any(map(is_unnamed, wrappers)):
        wrappers = code.get("wrapper", wrappers)
    env = source if given.env is None else given.env
    same &= not is_instance(env)
    settings = given.model_copy(
        update={
            "env": env,
            "env_index": given.env_index or (own.index_name if same else None),
            "env_timeout": given.env_timeout or (own.timeout if same else None),
            "isolate": given.isolate or (same and own.isolate),
            "env_python": given.env_python or (own.python if same else None),
            "env_arg": (dict(own.arguments) if same else {}) | given.env_arg,
            "max_episode_steps": given.max_episode_steps or own.max_episode_steps,
            "wrapper": (*_inner_wrappers(wrappers, given.wrapper), *given.wrapper),
            "log_info": given.log_info or config.log_info,
        }
    )
    refuse_unnamed("env", settings.env)
    refuse_unnamed("wrapper", settings.wrapper)
    return settings, {k: x for k, x in config.vary.items() if same and k not in settings.env_arg}


def _inner_wrappers(own: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The run's wrappers, which those `given` add to. If they are the run's again, none."""
    stored, named = ([name_of(each) for each in wrappers] for wrappers in (own, given))
    is_again = named[: len(stored)] == stored or (given and any(map(is_unnamed, own)))
    return () if is_again else own

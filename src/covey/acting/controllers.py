"""Whoever can play an episode: a trained policy, random play, or the user's own controller."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from covey.acting.policy import Policy
from covey.envs.sources.copies import layers
from covey.envs.spaces import checks, keys, masks
from covey.envs.spaces.checks import FaultError
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping import trajectories
from covey.envs.stepping.checked_env import CheckedEnv
from covey.envs.stepping.trajectories import Choose
from covey.errors import RaisedError, RunError, UsageError, user_code
from covey.experience import Action, Leaves
from covey.system import imports

RANDOM = "random"

Act = Callable[[Leaves], Any]  # from the latest checked observation to what `CheckedEnv.step` takes


class Constant(NamedTuple):
    """One action at every step. Where a mask forbids a choice, that is made at random."""

    action: Action  # in the policy's space


class Controller(NamedTuple):
    """It can be sent to a worker."""

    source: Any  # a `Policy`, `RANDOM`, a `Constant`, or a function or a class, which may be named
    name: str = "the policy"
    samples: bool = False  # a policy draws its actions, as in training
    is_checked: bool = True  # a function's action must lie in the action space

    def spaces(self, usual: Spaces) -> Spaces:
        """Through which it meets the environment."""
        return self.source._spaces.for_actor if isinstance(self.source, Policy) else usual

    def choosing(self, spaces: Spaces, seed: int) -> Choose:
        """For a new episode, unless it is the user's own code."""
        source, rng = self.source, trajectories.generator(seed)
        if isinstance(source, Policy):
            source.reset(seed)
            return lambda seen: source._actions(tuple(x[None] for x in seen), not self.samples)
        return trajectories.chooser(
            spaces, rng, source.action if isinstance(source, Constant) else None
        )

    def begin(self, env: CheckedEnv, seed: int, agents: Collection[Any] = ()) -> Act:
        """For the episode that has just been reset with that seed. It may play only some agents."""
        source, spaces, rng = self.source, env.spaces, trajectories.generator(seed)
        if isinstance(source, Policy | Constant) or (isinstance(source, str) and source == RANDOM):
            choose = self.choosing(spaces, seed)
            return lambda seen: spaces.to_env(choose(seen))[0]
        with self._failing():
            function = _fresh(imports.resolve(source), env, seed)
        call = _calling(function, env)

        def ask(shown: Any) -> Any:
            own = {k: x for k, x in shown.items() if keys.plain(k) in agents} if agents else shown
            with self._failing(env):
                return call(own) if not agents or own else {}

        def act(seen: Leaves) -> Any:
            action = env.ask(ask)
            if not self.is_checked:
                return action
            self._refuse_misfit(env, seen, action, rng)
            if not spaces.spec.agents:
                return _typed(action, spaces.action)
            own = {x: each.action for names, each in spaces.agent_spaces() for x in names}
            return {k: _typed(x, own[k]) if k in own else x for k, x in action.items()}

        return act

    @contextmanager
    def _failing(self, env: CheckedEnv | None = None) -> Iterator[None]:
        """Not as a `RaisedError`, after which a worker would restart the environment."""
        try:
            with user_code(self._subject):
                yield
        except RaisedError as error:
            where = f"\nThat was {env.place}." if env else ""
            raise RunError(f"{error}{where}") from error.__cause__

    @property
    def _subject(self) -> str:
        return f"The controller {self.name}"

    def _refuse_misfit(
        self, env: CheckedEnv, seen: Leaves, action: Any, rng: np.random.Generator
    ) -> None:
        spaces, whole = env.spaces, action
        if spaces.spec.agents and isinstance(action, Mapping):  # only those that act are judged
            whole = spaces.to_env(trajectories.chooser(spaces, rng)(seen))[0] | dict(action)
        try:
            chosen = spaces.where_present(spaces.checked_action(whole), seen)
        except UsageError as misfit:
            raise FaultError(
                f"{self._subject} left the action space {env.place}. {misfit}"
            ) from None
        if not masks.is_legal(spaces.spec.action, spaces.masks(seen), chosen):
            raise FaultError(
                f"{self._subject} chose {checks.shown(action)} {env.place}, and the action mask"
                " forbids that."
            )


class Seated(NamedTuple):
    """A game's players, each with its agents."""

    players: tuple[tuple[Controller, tuple[Any, ...]], ...]

    def begin(self, env: CheckedEnv, seed: int) -> Act:
        """Two that draw their actions must not draw alike."""
        count = len(self.players)
        acts = [
            (player.begin(env, count * seed + seat, agents), agents)
            for seat, (player, agents) in enumerate(self.players)
        ]
        return lambda seen: {
            agent: x for act, agents in acts for agent, x in act(seen).items() if agent in agents
        }


def _typed(action: Any, space: gym.Space) -> Any:
    """As a policy would give it: 0.5 may stand for an array of one, and True for the option 1."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _typed(action[key], part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(_typed, action, space))
    array = np.array(action, space.dtype).reshape(space.shape or ())
    return array.item() if isinstance(space, gym.spaces.Discrete) else array


def _fresh(found: Any, env: CheckedEnv, seed: int) -> Callable[..., Any]:
    """A class gives a new object. One with a state has a `reset`, or is such an object's method."""
    if isinstance(found, type):
        found = found(**{name: _offered(env, name) for name in _wanted(found)})
        if not callable(found):
            raise UsageError(
                f"An object of {type(found).__name__} cannot be called. Give it a method"
                " __call__(self, observation) that returns the action."
            )
    owner = getattr(found, "__self__", found)
    if callable(reset := getattr(owner, "reset", None)) and not isinstance(owner, gym.Env | type):
        reset(**{"seed": seed} if "seed" in _parameters(reset) else {})
    return found


def _calling(function: Callable[..., Any], env: CheckedEnv) -> Callable[[Any], Any]:
    names = _wanted(function)
    if not names:
        return function
    observes = next(iter(_parameters(function))) not in names
    return lambda seen: function(*[seen] * observes, **{k: _offered(env, k) for k in names})


def _wanted(function: Callable[..., Any]) -> list[str]:
    """One that has a value of its own, as in `lambda seen, env=env: ...`, keeps that."""
    found = _parameters(function).items()
    is_open = {name: each.default is None or each.default is each.empty for name, each in found}
    return [name for name in ("info", "env") if is_open.get(name)]


def _offered(env: CheckedEnv, name: str) -> Any:
    if name == "info":
        return env.info
    *outer, innermost = layers(env.env)
    own = (x for x in outer if not type(x).__module__.startswith(("covey.", "gymnasium.wrappers")))
    return next(own, innermost)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # compiled code has no signature
        return {}

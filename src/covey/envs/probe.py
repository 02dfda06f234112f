"""A first look at an environment, so that a broken one is refused before any work is done."""

import inspect
import numbers
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from covey.envs import atari
from covey.envs.factory import OLD_INTERFACE, EnvFactory
from covey.envs.joint import Joint
from covey.envs.spaces import Spaces, View
from covey.envs.team_spaces import TeamSpaces
from covey.errors import UsageError, user_code

USUAL = View(frames=0)  # as a wish, 0 leaves the frames to the kind of environment


class Description(NamedTuple):
    spaces: Spaces
    episode_limit: int | None
    is_atari: bool  # and is played in the standard way


def probe(factory: EnvFactory, wishes: View = USUAL, reads_state: bool = False) -> Description:
    with closing(factory()) as env:
        return describe(env, factory.name, wishes, reads_state)


def describe(env: gym.Env, name: str, wishes: View, reads_state: bool = False) -> Description:
    """Reset the environment, take one step, and check what both return."""
    for attribute in ("observation_space", "action_space"):
        if getattr(env, attribute, None) is None:
            raise UsageError(f"{name} has no {attribute}. Set one in its __init__.")
    game = next((each for each in _wrappers(env) if isinstance(each, atari.Preprocessed)), None)
    view, inner = wishes._replace(frames=wishes.frames or 1), env.unwrapped
    if game is not None and game.observation_space == env.observation_space:
        view = view._replace(
            frames=wishes.frames or atari.FRAME_STACK, screen_size=game.screen_size
        )
    if isinstance(inner, Joint):
        if view.network:
            raise UsageError(f"--network applies to one agent, and {name} has several.")
        state = inner.state_space if reads_state else None
        spaces: Spaces = TeamSpaces(env.observation_space, env.action_space, state, view)
    elif view.opponents or view.frozen:
        raise UsageError(f"--opponent and --frozen need several agents, and {name} has one.")
    else:
        spaces = Spaces(env.observation_space, env.action_space, view)
    action = spaces.to_env(np.zeros((1, spaces.spec.action.size), spaces.spec.action.dtype))[0]
    with user_code(name):
        try:
            observation, _ = env.reset(seed=0)
            spaces.checked(observation)
            observation, reward, _, _, _ = env.step(action)
        except Exception:
            if not isinstance(inner, Joint):
                _refuse_old_interface(inner, name)
            raise
    spaces.checked(observation)
    for each in reward.values() if isinstance(reward, dict) and spaces.spec.team else [reward]:
        if not isinstance(np.asarray(each).tolist(), numbers.Real):
            raise UsageError(f"{name} gave the reward {each!r}, which should be one number.")
    return Description(spaces, episode_limit(env), game is not None)


def episode_limit(env: gym.Env) -> int | None:
    limits = [each for each in _wrappers(env) if isinstance(each, gym.wrappers.TimeLimit)]
    cycles = env.unwrapped.max_cycles if isinstance(env.unwrapped, Joint) else None
    return min(filter(None, [cycles, *(each._max_episode_steps for each in limits)]), default=None)


def _wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def _refuse_old_interface(env: gym.Env, name: str) -> None:
    """Ask the innermost environment: the wrappers around an old one fail in obscure ways."""
    faults = []
    with suppress(Exception):
        parameters = inspect.signature(env.reset).parameters.values()
        if not any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
            faults.append("its reset takes no seed")
        started = env.reset()
        if not (isinstance(started, tuple) and len(started) == 2 and isinstance(started[1], dict)):
            faults.append("its reset returns no info")
        if len(env.step(env.action_space.sample())) == 4:
            faults.append("its step returns four values, not five")
    if faults:
        raise UsageError(
            f"{name} follows the old Gym interface: {'; '.join(faults)}.\n{OLD_INTERFACE}"
        ) from None

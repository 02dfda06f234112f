"""What `covey inspect` finds out about an environment."""

import time
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from covey.algorithms import registry
from covey.envs.episodes import Episode
from covey.envs.factory import EnvFactory
from covey.envs.probe import describe
from covey.envs.spaces import View
from covey.envs.tracking import tracked
from covey.errors import user_code

SECONDS = 2.0
EPISODES = 100


def inspect(factory: EnvFactory) -> dict[str, Any]:
    with closing(factory()) as env, user_code(factory.name):
        spaces, limit, _ = describe(env, factory.name, View(channels="none"))
        episodes, rate = _play_at_random(env)
    returns = [episode.total_reward for episode in episodes]
    return {
        "env": factory.name,
        **({"agents": spaces.spec.team.names} if spaces.spec.team else {}),
        "observation_space": str(spaces.observation),
        "action_space": str(spaces.action),
        "max_episode_steps": limit,
        "steps_per_second": rate,
        "random_episodes": len(episodes),
        "random_return": float(np.mean(returns)) if episodes else None,
        "random_return_std": float(np.std(returns)) if episodes else None,
        "random_length": float(np.mean([e.length for e in episodes])) if episodes else None,
        "algorithms": registry.fitting(spaces.spec),
    }


def _play_at_random(env: gym.Env) -> tuple[list[Episode], float]:
    """Finished episodes, and steps a second. A slow environment gets longer to finish its first."""
    game, episodes = tracked(env), list[Episode]()
    env.action_space.seed(0)
    began, steps, stepping, last = time.perf_counter(), 0, 0.0, True
    while len(episodes) < EPISODES:
        action = env.action_space.sample()
        before = time.perf_counter()
        if before - began > SECONDS * (1 if episodes else 5):
            break
        if last:
            game.reset(seed=len(episodes))
        *_, last = game.step(action)
        steps, stepping = steps + 1, stepping + time.perf_counter() - before
        if last:
            episodes.append(game.episode)
    return episodes, steps / stepping

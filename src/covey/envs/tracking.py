"""One environment, with the accounts of the episode that it is in."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from covey.envs.episodes import EVALUATION_CAP, Episode
from covey.envs.joint import Joint
from covey.envs.probe import episode_limit
from covey.envs.reward import RewardFunction
from covey.errors import UsageError
from covey.spec import Status


class Tracked:
    def __init__(
        self,
        env: gym.Env,
        log_info: Sequence[str] = (),
        reward: RewardFunction | None = None,
        clip_rewards: bool = False,
    ) -> None:
        self.env = env
        self._log_info, self._reward, self._clip = log_info, reward, clip_rewards
        self._total, self.length = 0.0, 0
        self._info: dict[str, float] = {}

    @property
    def episode(self) -> Episode:
        return Episode(self._total, self.length, self._info)

    def reset(self, seed: int) -> Any:
        self._total, self.length, self._info = 0.0, 0, {}
        observation, _ = self.env.reset(seed=seed)
        if self._reward is not None:
            self._reward.remember(observation)
        return observation

    def step(self, action: Any) -> tuple[Any, Any, bool, bool]:
        """The observation, the reward to learn from, and the flags `terminal` and `last`."""
        observation, given, terminated, truncated, info = self.env.step(action)
        reward = float(given)
        self._total += reward
        self.length += 1
        for key in self._log_info:
            if key in info:
                self._info[key] = _number(key, info[key])
        if self._reward is not None:
            reward = self._reward(
                reward=reward,
                action=action,
                next_observation=observation,
                terminated=terminated,
                truncated=truncated,
                info=info,
            )
        if self._clip:
            reward = max(min(reward, 1.0), -1.0)
        return observation, reward, terminated, terminated or truncated

    def play(self, act: Callable[[Any], Any], seed: int) -> Episode:
        """A whole episode, cut short if it shows no sign of ending."""
        observation = self.reset(seed)
        for _ in range(max(episode_limit(self.env) or 0, EVALUATION_CAP)):
            observation, _, _, last = self.step(act(self._shown(observation)))
            if last:
                return self.episode
        return self.episode._replace(capped=True)

    def _shown(self, observation: Any) -> Any:
        return observation


class TrackedTeam(Tracked):
    """Its rewards are arrays, in the order of the team's agents."""

    @property
    def episode(self) -> Episode:
        returns = dict(zip(map(str, self._agents), self._returns.tolist(), strict=True))
        return Episode(float(self._returns.mean()), self.length, self._info, agents=returns)

    def reset(self, seed: int) -> Any:
        self._agents = self.env.get_wrapper_attr("agents")
        self._returns, self.length, self._info = np.zeros(len(self._agents)), 0, {}
        scene, _ = self.env.reset(seed=seed)
        self._remember(scene)
        return scene

    def step(self, action: Any) -> tuple[Any, Any, bool, bool]:
        given: Any
        scene, given, _, last, infos = self.env.step(action)
        rewards = np.array([given.get(agent, 0) for agent in self._agents], np.float64)
        self._returns += rewards
        self.length += 1
        for key in self._log_info:
            if values := [_number(key, info[key]) for info in infos.values() if key in info]:
                self._info[key] = sum(values) / len(values)
        if self._reward is not None:
            for agent in self._acted:
                status, index = scene.status.get(agent), self._agents.index(agent)
                rewards[index] = self._reward(
                    agent,
                    reward=rewards[index],
                    action=action[agent],
                    next_observation=scene.observations.get(agent),
                    terminated=status == Status.TERMINATED,
                    truncated=status == Status.TRUNCATED or (last and status == Status.ACTING),
                    info=infos.get(agent, {}),
                )
            self._remember(scene)
        return scene, rewards.clip(-1, 1) if self._clip else rewards, False, last

    def _remember(self, scene: Any) -> None:
        self._acted = scene.acting
        if self._reward is not None:
            for agent, observation in self._acted.items():
                self._reward.remember(observation, agent)

    def _shown(self, observation: Any) -> Any:
        return observation.acting


def tracked(env: gym.Env, *arguments: Any) -> Tracked:
    return (TrackedTeam if isinstance(env.unwrapped, Joint) else Tracked)(env, *arguments)


def _number(key: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise UsageError(
            f"--log-info {key} needs a number, but info[{key!r}] is a {type(value).__name__}."
        ) from None

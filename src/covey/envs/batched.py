"""A Gymnasium vector environment, whose copies step in one call: what it declares and gives."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from covey.envs import checks
from covey.errors import UsageError
from covey.seeds import SEED_RANGE


class Stepped(NamedTuple):
    """Each part is batched. A copy that has ended has its final observation among `finals`."""

    observation: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Mapping[str, Any]
    finals: dict[int, Any]  # only where the copy has been reset already
    final_info: Mapping[str, Any]


class Batched:
    """One interface for the three autoreset modes, and for EnvPool."""

    def __init__(self, env: Any, name: str) -> None:
        self.env, metadata = env, getattr(env, "metadata", None) or {}
        declared: Any
        if _is_envpool(env):
            self.count, declared = len(env), AutoresetMode.NEXT_STEP
        else:
            self.count, declared = env.num_envs, metadata.get("autoreset_mode")
        self.observation_space, self.action_space = (
            getattr(env, f"single_{side}_space", None) or getattr(env, f"{side}_space")
            for side in ("observation", "action")
        )
        try:
            self.mode = AutoresetMode(declared)
        except ValueError:
            raise UsageError(
                f"{name} has the autoreset mode {declared!r}, so it is unknown what follows the end"
                ' of an episode. Set its metadata["autoreset_mode"] to NEXT_STEP, SAME_STEP or'
                " DISABLED, of gymnasium.vector.AutoresetMode."
            ) from None

    @property
    def resets_later(self) -> bool:
        """Whether the step after an episode's end is that copy's reset."""
        return self.mode == AutoresetMode.NEXT_STEP

    def reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        given = self.env.reset() if _is_envpool(self.env) else self.env.reset(seed=seed)
        observation, info = checks.returned(given, 2)
        return observation, checks.info(info)

    def step(self, actions: Any) -> Stepped:
        observation, reward, terminated, truncated, info = checks.returned(
            self.env.step(actions), 5
        )
        reward, info = self._each(reward, "rewards"), checks.info(info)
        terminated, truncated = (self._each(x, "flags") != 0 for x in (terminated, truncated))
        finals, final_info = {}, info
        if not self.resets_later and (over := terminated | truncated).any():
            if self.mode == AutoresetMode.DISABLED:
                shown = self.by_copy(observation)
                finals = {i: _copied(shown[i]) for i in over.nonzero()[0].tolist()}
                final_info = _copied(info)
                observation, anew = self.env.reset(options={"reset_mask": over})
                info = _merged(final_info, anew, over)
            elif "final_obs" not in info:
                raise checks.MisfitError(
                    "An episode ended with no info['final_obs'], which its autoreset mode,"
                    ' SAME_STEP, requires. Add that, or correct metadata["autoreset_mode"].'
                )
            else:
                finals = {i: info["final_obs"][i] for i in over.nonzero()[0].tolist()}
                final_info = info.get("final_info", info)
        return Stepped(observation, reward, terminated, truncated, info, finals, final_info)

    def by_copy(self, observation: Any) -> list[Any]:
        return list(iterate(batch_space(self.observation_space, 1), observation))

    def _each(self, values: Any, name: str) -> np.ndarray:
        array = checks.as_numbers(values)
        if array is None or array.size != self.count:
            raise checks.MisfitError(
                f"The {name} are {checks.shown(values)}, and should be one for each of its"
                f" {self.count} copies."
            )
        return array.reshape(self.count)


class FirstCopy(gym.Env):
    """A vector environment as one, to check, evaluate and film. Any other copies follow it."""

    def __init__(self, batched: Batched) -> None:
        self.batched, env = batched, batched.env
        self.rebuilt: Callable[[int], Any] | None = None  # another such, from a seed
        self.observation_space, self.action_space = batched.observation_space, batched.action_space
        self.metadata = getattr(env, "metadata", None) or {}
        holders = (getattr(env, "unwrapped", env), getattr(env, "spec", None))
        limits = (getattr(holder, "max_episode_steps", None) for holder in holders)
        self.max_episode_steps = next(filter(None, limits), None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None and self.rebuilt and _is_envpool(self.batched.env):
            self.close()  # it is seeded only as it is built
            self.batched = self.rebuilt(seed % SEED_RANGE).batched
        observation, info = self.batched.reset(seed)
        return self.batched.by_copy(observation)[0], info_of(info, 0)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        space, count = self.action_space, self.batched.count
        empty: Any = create_empty_array(space, count)
        actions = concatenate(space, [action] * count, empty)
        given = self.batched.step(actions)
        observation, info = self.batched.by_copy(given.observation)[0], given.info
        if 0 in given.finals:
            observation, info = given.finals[0], given.final_info
        ends = given.terminated[0], given.truncated[0]
        return observation, given.reward[0], *ends, info_of(info, 0)

    def render(self) -> Any:
        return self.batched.env.render()[0]

    def close(self) -> None:
        self.batched.env.close()


def is_batched(env: Any) -> bool:
    return isinstance(env, gym.vector.VectorEnv) or _is_envpool(env)


def info_of(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One copy's part. Under "_key", Gymnasium says which copies have a key."""
    return {
        key: values[index]
        for key, values in info.items()
        if isinstance(values, np.ndarray | list | tuple) and np.shape(values[:1])[:1] == (1,)
        if f"_{key}" not in info or info[f"_{key}"][index]
    }


def _is_envpool(env: Any) -> bool:
    return any(kind.__module__.startswith("envpool") for kind in type(env).__mro__)


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(part) for key, part in value.items()}
    return tuple(map(_copied, value)) if isinstance(value, tuple) else np.array(value)


def _merged(info: Mapping[str, Any], anew: Mapping[str, Any], over: np.ndarray) -> dict[str, Any]:
    """A step's info, with the action masks of the copies that have since been reset."""
    merged = dict(info)
    if "action_mask" in info and "action_mask" in anew:
        merged["action_mask"] = np.array(info["action_mask"])
        merged["action_mask"][over] = np.asarray(anew["action_mask"])[over]
    return merged

"""A Gymnasium vector environment, whose copies step in one call: what it declares and gives."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from covey.envs.spaces import checks, masks
from covey.envs.spaces.checks import MisfitError
from covey.envs.spaces.translation import Spaces, View
from covey.errors import UsageError
from covey.seeds import SEED_RANGE

_OF_COPIES = (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv)  # which keep to their modes
_SECONDS_TO_COMPARE = 1.0
_MODE_CURE = (
    "If a copy is reset within the step that ends it, give its last observation as"
    ' info["final_obs"], and set metadata["autoreset_mode"] to SAME_STEP.'
)
NO_RESET = f"So it is no reset, as the autoreset mode NEXT_STEP says. {_MODE_CURE}"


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
        self.core = core = getattr(env, "unwrapped", env)
        self.is_pool, self.holds_copies = _is_envpool(core), isinstance(core, _OF_COPIES)
        declared: Any
        if self.is_pool:
            self.count, declared = len(core), AutoresetMode.NEXT_STEP
            if core.config["batch_size"] not in (0, self.count):
                raise UsageError(
                    f"{name} steps only a batch_size of {core.config['batch_size']} of its"
                    f" {self.count} copies at a time. Leave batch_size out."
                )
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
        self.ended, self._lengths = np.zeros(self.count, bool), np.zeros(self.count, int)

    @functools.cached_property
    def limit(self) -> int | None:
        """Of an episode's steps, if it declares one."""
        core = self.core
        if self.is_pool:
            return core.config["max_episode_steps"]
        if self.holds_copies:
            limits = [spec and spec.max_episode_steps for spec in core.get_attr("spec")]
            return max(limits) if all(limits) else None
        holders = (core, getattr(self.env, "spec", None))
        return next(filter(None, (getattr(x, "max_episode_steps", None) for x in holders)), None)

    def copies_have(self, attribute: str) -> bool:
        """Whether it is made of separate environments, and one of their layers has that."""
        return self.holds_copies and any(self.core.call("has_wrapper_attr", attribute))

    def action_masks(self) -> Any:
        """Each copy's, from a method of that name; None if there is none."""
        return self._mask_method and self._mask_method()

    @functools.cached_property
    def _mask_method(self) -> Callable[[], Any] | None:
        if self.copies_have("action_masks"):
            return functools.partial(self.core.call, "action_masks")
        methods = (getattr(layer, "action_masks", None) for layer in vector_layers(self.env))
        return next(filter(callable, methods), None)

    def has_several_tasks(self) -> bool:
        """Whether its copies differ, given the same seed and actions. Only separate ones tell."""
        if not self.holds_copies or self.count == 1:
            return False
        (observation, info), rng = self.reset([0] * self.count), np.random.default_rng(0)
        deadline, outcomes = time.monotonic() + _SECONDS_TO_COMPARE, [np.zeros(self.count)]
        while all(map(_are_equal, [self.by_copy(observation), *outcomes])):
            if self.ended.any() or time.monotonic() > deadline:
                return False
            self.action_space.seed(int(rng.integers(SEED_RANGE)))
            given = self.step(self.joined([self.legal_action(observation, info, 0)] * self.count))
            observation, info, outcomes = given.observation, given.info, list(given[1:4])
        return True

    def legal_action(self, observation: Any, info: Mapping[str, Any], index: int) -> Any:
        """A random one for that copy, which obeys any mask on offer."""
        seen, each = self.by_copy(observation)[index], self.action_masks()
        offered = [seen.get(masks.KEY) if isinstance(seen, Mapping) else None]
        offered += [info_of(info, index).get(masks.KEY), None if each is None else each[index]]
        for mask in offered:
            with suppress(UsageError):  # as at an episode's end; else it is told later
                if mask is not None:
                    spaces = self._spaces
                    legal = spaces.narrowed((), mask)
                    action = masks.random_action(
                        spaces.spec.action, legal, self.action_space.np_random
                    )
                    return spaces.to_env(jax.tree.map(lambda leaf: leaf[None], action))[0]
        return self.action_space.sample()

    @functools.cached_property
    def _spaces(self) -> Spaces:
        return Spaces(gym.spaces.Discrete(1), self.action_space, View(format=2))

    def joined(self, actions: Sequence[Any]) -> Any:
        empty: Any = create_empty_array(self.action_space, self.count)
        return concatenate(self.action_space, actions, empty)

    @property
    def resets_later(self) -> bool:
        """Whether the step after an episode's end is that copy's reset."""
        return self.mode == AutoresetMode.NEXT_STEP

    def reset(self, seed: Any) -> tuple[Any, Mapping[str, Any]]:
        given = self.env.reset() if self.is_pool else self.env.reset(seed=seed)
        observation, info = checks.returned(given, 2)
        self.ended, self._lengths = np.zeros(self.count, bool), np.zeros(self.count, int)
        return observation, checks.info(info)

    def step(self, actions: Any) -> Stepped:
        given = checks.returned(self.env.step(actions), 5)
        observation, reward, terminated, truncated, info = given
        reward, info = self._each(reward, "rewards"), checks.info(info)
        terminated, truncated = (self._each(x, "flags") != 0 for x in (terminated, truncated))
        finals, final_info, over = {}, info, terminated | truncated
        if not (self.holds_copies or self.is_pool):
            self._hold_to_declarations(reward, over)
        self.ended = over
        if not self.resets_later and over.any():
            if self.mode == AutoresetMode.DISABLED:
                shown = self.by_copy(_copied(observation))
                finals = {i: shown[i] for i in over.nonzero()[0].tolist()}
                final_info = _copied(info)
                observation, anew = self.env.reset(options={"reset_mask": over})
                info, after = _merged(final_info, anew, over), self.by_copy(observation)
                others = () if self.holds_copies else (~over).nonzero()[0]
                if not all(data_equivalence(shown[i], _copied(after[i])) for i in others):
                    raise MisfitError(
                        'A reset with options["reset_mask"] changed a copy that was not marked,'
                        f" which the autoreset mode DISABLED forbids. {_MODE_CURE}"
                    )
            elif "final_obs" not in info:
                raise MisfitError(
                    "An episode ended with no info['final_obs'], which its autoreset mode,"
                    ' SAME_STEP, requires. Add that, or correct metadata["autoreset_mode"].'
                )
            else:
                finals = {i: info["final_obs"][i] for i in over.nonzero()[0].tolist()}
                final_info = info.get("final_info", info)
        return Stepped(observation, reward, terminated, truncated, info, finals, final_info)

    def by_copy(self, observation: Any) -> list[Any]:
        return list(iterate(batch_space(self.observation_space, 1), observation))

    def _hold_to_declarations(self, reward: np.ndarray, over: np.ndarray) -> None:
        resetting = self.ended & self.resets_later
        if resetting.any() and self.env is self.core and (reward[resetting] != 0).any():
            raise MisfitError(f"The step after an episode's end paid a reward. {NO_RESET}")
        self._lengths = (self._lengths + ~resetting) * ~over
        if self.limit and self._lengths.max() > self.limit:
            raise MisfitError(
                f"An episode went on past its max_episode_steps of {self.limit:,}. Truncate it"
                " there, or correct that attribute."
            )

    def _each(self, values: Any, name: str) -> np.ndarray:
        array = checks.as_numbers(values)
        if array is None or array.size != self.count:
            raise MisfitError(
                f"The {name} are {checks.shown(values)}, and should be one for each of its"
                f" {self.count} copies."
            )
        return array.reshape(self.count)


class AnyCopy(gym.Env):
    """A vector environment as one, to check, evaluate and film. The seed says which copy counts."""

    def __init__(self, batched: Batched) -> None:
        self.batched, self._index = batched, 0
        self.rebuilt: Callable[[int], Any] | None = None  # another such, from a seed
        self.observation_space, self.action_space = batched.observation_space, batched.action_space
        self.metadata = getattr(batched.env, "metadata", None) or {}
        self.max_episode_steps = batched.limit

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None and self.rebuilt and self.batched.is_pool:
            self.close()  # it is seeded only as it is built
            self.batched = self.rebuilt(seed % SEED_RANGE).batched
        self._index = (seed or 0) % self.batched.count
        self.batched.action_space.seed(seed)
        self._shown = observation, info = self.batched.reset(seed)
        return self.batched.by_copy(observation)[self._index], info_of(info, self._index)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        batched, index = self.batched, self._index
        actions, (observation, info) = [action] * batched.count, self._shown
        shows_mask = masks.KEY in info or (
            isinstance(observation, Mapping) and masks.KEY in observation
        )
        if batched.count > 1 and (shows_mask or batched.action_masks() is not None):
            actions = [batched.legal_action(observation, info, i) for i in range(batched.count)]
            actions[index] = action
        given = batched.step(batched.joined(actions))
        self._shown = observation, info = given.observation, given.info
        observation = batched.by_copy(observation)[index]
        if index in given.finals:
            observation, info = given.finals[index], given.final_info
        ends = given.terminated[index], given.truncated[index]
        return observation, given.reward[index], *ends, info_of(info, index)

    @property
    def has_ended(self) -> bool:
        return bool(self.batched.ended[self._index])

    def action_masks(self) -> Any:
        each = self.batched.action_masks()
        return None if each is None else each[self._index]

    def render(self) -> Any:
        return self.batched.env.render()[self._index]

    def close(self) -> None:
        self.batched.env.close()


def is_batched(env: Any) -> bool:
    return isinstance(env, gym.vector.VectorEnv) or _is_envpool(env)


def vector_layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outermost in, and then the vector environment itself."""
    while isinstance(env, gym.vector.VectorWrapper):
        yield env
        env = env.env
    yield env


def info_of(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One copy's part. Under "_key", Gymnasium says which copies have a key."""
    found = {}
    for key, values in info.items():
        if f"_{key}" in info and not info[f"_{key}"][index]:
            continue
        if isinstance(values, Mapping):
            found[key] = info_of(values, index)
        elif (
            isinstance(values, np.ndarray | list | tuple)
            and np.iterable(values)
            and len(values) > index
        ):
            found[key] = values[index]
    return found


def _is_envpool(env: Any) -> bool:
    return any(kind.__module__.startswith("envpool") for kind in type(env).__mro__)


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(part) for key, part in value.items()}
    return tuple(map(_copied, value)) if isinstance(value, tuple) else np.array(value)


def _merged(info: Mapping[str, Any], anew: Mapping[str, Any], over: np.ndarray) -> dict[str, Any]:
    """A step's info, with the action masks of the copies that have since been reset."""
    merged = dict(info)
    if masks.KEY in info and masks.KEY in anew:
        merged[masks.KEY] = np.array(info[masks.KEY])
        merged[masks.KEY][over] = np.asarray(anew[masks.KEY])[over]
    return merged


def _are_equal(values: Any) -> bool:
    return all(data_equivalence(a, b, exact=True) for a, b in pairwise(values))

"""The environments of gymnax, Brax, Jumanji, Pgx and JaxMARL, each as a `JaxEnv`."""

import dataclasses
import functools
import importlib
import io
import pickle
import sys
from collections.abc import Collection
from contextlib import redirect_stdout, suppress
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from covey.envs.sources.jax_env import Functions
from covey.envs.spaces.masks import KEY
from covey.errors import NotFoundError, UsageError, suggestion


class Suite:
    """One of a package's environments. It has no state of its own, so all copies share it."""

    requirement: str  # for pip
    observation_space: gym.Space
    action_space: gym.Space
    max_episode_steps: int | None = None

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        package, _, own = name.partition(":")
        try:
            with redirect_stdout(io.StringIO()):  # JaxMARL and MJX tell of their imports
                module = importlib.import_module(package)
                known = sorted(self.names(module))
        except ModuleNotFoundError as error:
            command = f"{sys.executable} -m pip install {self.requirement}"
            raise UsageError(
                f"{name} cannot be imported: {error}. Install or upgrade it with:\n  {command}"
            ) from None
        if own not in known:
            hint = suggestion(own, known) or f" It has: {', '.join(known)}."
            raise NotFoundError(f"{package} has no environment {own}.{hint}")
        self.build(module, own, arguments)
        # A physics engine takes seconds to trace, and so is traced once.
        self.reset, self.step = jax.jit(self.reset), jax.jit(self.step)  # type: ignore[method-assign]
        self.functions = Functions(self, name)

    def names(self, module: Any) -> Collection[str]:
        return module.registered_envs

    def build(self, module: Any, name: str, arguments: dict[str, Any]) -> None:
        raise NotImplementedError

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        raise NotImplementedError

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def _first_observation(self) -> Any:
        """Its shapes and types, in which a package's own spaces are sometimes wrong."""
        return jax.eval_shape(self.reset, jax.random.key(0))[1]


class Gymnax(Suite):
    """An argument goes to its parameters if they have it, or else to `make`."""

    requirement = '"gymnax>=1.1"'

    def build(self, module: Any, name: str, arguments: dict[str, Any]) -> None:
        names = {field.name for field in dataclasses.fields(module.make(name)[1])}
        self._env, usual = module.make(
            name, **{k: v for k, v in arguments.items() if k not in names}
        )
        if not hasattr(self._env, "is_truncated"):
            raise UsageError("gymnax tells a time limit from an end only from 1.1 on. Upgrade it.")
        self._parameters = usual.replace(**{k: v for k, v in arguments.items() if k in names})
        self.max_episode_steps = int(self._parameters.max_steps_in_episode)
        self.observation_space = _space(self._env.observation_space(self._parameters))
        self.action_space = _space(self._env.action_space(self._parameters))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        observation, state = self._env.reset_env(key, self._parameters)
        return state, observation

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        env, parameters = self._env, self._parameters
        observation, state, reward, terminated, info = env.step_env(key, state, action, parameters)
        return state, observation, reward, terminated, env.is_truncated(state, parameters), info


class Brax(Suite):
    """Its metrics are the info."""

    requirement, max_episode_steps = "brax", 1000  # as in its own `create`

    def names(self, module: Any) -> Collection[str]:
        return importlib.import_module("brax.envs")._envs

    def build(self, module: Any, name: str, arguments: dict[str, Any]) -> None:
        self._env = env = module.envs.get_environment(name, **arguments)
        if hasattr(env, "sys") and env.backend != "mjx":
            # It is kept only to be validated at each reset, which fails with MuJoCo 4.
            env.sys = env.sys.replace(mj_model=None)
        self.observation_space = _space_like(self._first_observation())
        self.action_space = Box(-1, 1, (self._env.action_size,))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state = self._env.reset(jax.random.key_data(key))
        return state, state.obs

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        state = self._env.step(state, action)
        return state, state.obs, state.reward, state.done, False, dict(state.metrics)


class Jumanji(Suite):
    """One policy plays all of a task's agents, for the sum of their rewards.

    Where a mask allows combinations of choices, such as a row and a column, those are one choice.
    """

    requirement = "jumanji dm-tree"  # it imports the second without asking for it

    def names(self, module: Any) -> Collection[str]:
        return module.registered_environments()

    def build(self, module: Any, name: str, arguments: dict[str, Any]) -> None:
        self._env, self._joint = module.make(name, **arguments), None
        self.max_episode_steps = getattr(self._env, "time_limit", None)
        seen, spec = self._first_observation(), self._env.action_spec
        counts = np.asarray(getattr(spec, "num_values", 0))
        if counts.ndim == 1 and KEY in seen and seen[KEY].shape == tuple(counts):
            self._joint, counts = seen[KEY].shape, counts.prod()
        elif not counts.any() and KEY in seen:  # a choice whose spec is only a range of integers
            counts = np.full(spec.shape, seen[KEY].shape[-1])
        self.observation_space = _space_like(self._first_observation())
        if counts.any():
            self.action_space = MultiDiscrete(counts) if counts.ndim else Discrete(int(counts))
        else:
            low, high = (np.broadcast_to(x, spec.shape) for x in (spec.minimum, spec.maximum))
            self.action_space = Box(low, high, dtype=spec.dtype)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state, first = self._env.reset(jax.random.key_data(key))
        return state, self._seen(first.observation)

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        if self._joint:
            action = jnp.stack(jnp.unravel_index(action, self._joint))
        state, given = self._env.step(state, action.astype(self._env.action_spec.dtype))
        goes_on, seen = given.discount.max() > 0, self._seen(given.observation)
        ends = given.last() & ~goes_on, given.last() & goes_on
        return state, seen, given.reward.sum(), *ends, dict(given.extras or {})

    def _seen(self, observation: Any) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path(observation)
        seen = {
            jax.tree_util.keystr(path, simple=True, separator="."): _plain(leaf)
            for path, leaf in leaves
        }
        return seen | ({KEY: seen[KEY].ravel()} if self._joint else {})


class Pgx(Suite):
    """As PettingZoo's classic games: player_0 begins, and the mask is in the observation."""

    requirement = "pgx"

    def names(self, module: Any) -> Collection[str]:
        return module.available_envs()

    def build(self, module: Any, name: str, arguments: dict[str, Any]) -> None:
        self._env = module.make(name, **arguments)
        if (count := self._env.num_players) > 1:
            self.possible_agents = [f"player_{number}" for number in range(count)]
            self.acting = self._acting
        self.observation_space = _space_like(seen := self._first_observation())
        options = Discrete((seen["player_0"] if count > 1 else seen)[KEY].size)
        self.action_space = Dict(self._for_each(options)) if count > 1 else options

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        game = self._env.init(jax.random.key_data(key))
        return (game, game.current_player), self._seen(game)

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        (game, first), agents = state, getattr(self, "possible_agents", None)
        action = sum(action.values()) if agents else action  # all but one are 0
        game = self._env.step(game, action, jax.random.key_data(key))
        rewards = jnp.roll(game.rewards, -first)
        paid = dict(zip(agents, rewards, strict=True)) if agents else rewards
        return (game, first), self._seen(game), paid, game.terminated, game.truncated

    def _acting(self, state: Any) -> dict[str, Any]:
        (game, first), agents = state, self.possible_agents
        seat = (game.current_player - first) % len(agents)
        return {agent: seat == number for number, agent in enumerate(agents)}

    def _seen(self, game: Any) -> Any:
        seen = {"observation": _plain(game.observation), KEY: _plain(game.legal_action_mask)}
        return self._for_each(seen) if hasattr(self, "possible_agents") else seen

    def _for_each(self, value: Any) -> dict[str, Any]:
        return dict.fromkeys(self.possible_agents, value)


class JaxMarl(Suite):
    """It has one flag for all ends. One that comes at `max_steps` is taken for a time limit."""

    requirement = "jaxmarl"

    def build(self, module: Any, name: str, arguments: dict[str, Any]) -> None:
        self._env = env = module.make(name, **arguments)
        self.possible_agents, self._limit = list(env.agents), getattr(env, "max_steps", None)
        self.max_episode_steps = self._limit and self._limit + 1  # MPE's take one step more
        actions = {agent: _space(env.action_space(agent)) for agent in env.agents}
        seen, state = jax.eval_shape(env.reset, jax.random.key(0))
        if not isinstance(seen, dict) or not set(env.agents) <= seen.keys():
            raise UsageError(f"JaxMARL's {name} does not give a dict of observations by agent.")
        self._legal: Any = getattr(env, "get_legal_moves", env.get_avail_actions)
        is_masked = False
        if all(isinstance(each, Discrete) for each in actions.values()):
            with suppress(NotImplementedError):
                is_masked = bool(jax.eval_shape(self._legal, state))
        self._legal = self._legal if is_masked else None
        self.state_space = _space_like(seen["world_state"]) if "world_state" in seen else None
        self.observation_space = _space_like(self._first_observation())
        self.action_space = Dict(actions)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        seen, state = self._env.reset(jax.random.key_data(key))
        return (state, 0, seen.get("world_state")), self._seen(seen, state)

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        given = self._env.step_env(jax.random.key_data(key), state[0], action)
        (seen, after, rewards, ends, info), steps = given, state[1] + 1
        is_late = jnp.asarray(steps >= (self._limit or np.inf))
        paid = {agent: rewards[agent] for agent in self.possible_agents}
        flags = ends["__all__"] & ~is_late, ends["__all__"] & is_late
        return (after, steps, seen.get("world_state")), self._seen(seen, after), paid, *flags, info

    def global_state(self, state: Any) -> Any:
        return state[2]

    def _seen(self, seen: Any, state: Any) -> dict[str, Any]:
        own = {agent: jax.tree.map(_plain, seen[agent]) for agent in self.possible_agents}
        if self._legal is None:
            return own
        legal = self._legal(state)
        return {a: {"observation": x, KEY: _plain(legal[a] > 0)} for a, x in own.items()}


SUITES = {"gymnax": Gymnax, "brax": Brax, "jumanji": Jumanji, "pgx": Pgx, "jaxmarl": JaxMarl}


def built(name: str, /, **arguments: Any) -> Suite:
    return _built(name, pickle.dumps(arguments))


@functools.lru_cache(maxsize=4)
def _built(name: str, arguments: bytes) -> Suite:
    return SUITES[name.partition(":")[0]](name, pickle.loads(arguments))


def _plain(leaf: Any) -> jax.Array:
    """Flags as bytes, and any other numbers as floats."""
    leaf = jnp.asarray(leaf)
    return leaf.astype(jnp.int8 if leaf.dtype == bool else jnp.float32)


def _space_like(seen: Any) -> gym.Space:
    if isinstance(seen, dict):
        return Dict({key: _space_like(part) for key, part in seen.items()})
    if seen.dtype == np.int8:
        return Box(0, 1, seen.shape, np.int8)
    return Box(-np.inf, np.inf, seen.shape)


def _space(space: Any) -> gym.Space:
    """From gymnax's own kind, or JaxMARL's."""
    if isinstance(children := getattr(space, "spaces", None), dict):
        return Dict({key: _space(child) for key, child in children.items()})
    if children is not None:
        return gym.spaces.Tuple(map(_space, children))
    if hasattr(space, "n"):
        return Discrete(int(space.n))
    if hasattr(space, "num_categories"):
        return MultiDiscrete(np.asarray(space.num_categories))
    low, high = (np.broadcast_to(np.float32(x), space.shape) for x in (space.low, space.high))
    return Box(low, high)

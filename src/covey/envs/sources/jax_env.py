"""A JAX environment: two pure functions for one copy, which can be compiled with the policy."""

import dataclasses
import functools
import inspect
import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any, Protocol

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import covey
from covey.envs.spaces import checks
from covey.errors import UsageError, suggestion

GYMNAX = "gymnax:"
_TRACES, _SECONDS_TO_TRACE = 16, 1.0  # at most
_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class JaxEnv(Protocol):
    observation_space: gym.Space
    action_space: gym.Space

    def reset(self, key: jax.Array) -> tuple[Any, Any]: ...

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]: ...


def is_pure(env: Any) -> bool:
    """Whether it is such an object, by a `step` that needs a key, a state and an action."""
    if isinstance(env, type) or not callable(getattr(env, "step", None)):
        return False
    if isinstance(env, gym.Env) or hasattr(env, "possible_agents"):
        return False
    try:
        parameters = inspect.signature(env.step).parameters.values()
    except ValueError:  # compiled code has no signature
        return False
    return sum(each.default is each.empty for each in parameters) == 3


def key_of(seed: Any, step: Any) -> jax.Array:
    """For an evaluation episode's reset, at step 0, and for each of its steps."""
    return jax.random.fold_in(jax.random.key(seed), step)


class Functions:
    """The two functions, with a state that is a list of plain arrays whose types never change."""

    def __init__(self, env: JaxEnv, name: str) -> None:
        self.env = env
        try:
            self._like = self._settled(name)
        except _UNTRACEABLE as error:
            raise UsageError(
                f"JAX cannot trace {name}: {str(error).splitlines()[0]}\n{_where(error)}"
                "Use jax.numpy for NumPy, jnp.where or jax.lax.cond for `if`, and no float(), int()"
                " or bool() of an array. Or write it as a gymnasium.Env."
            ) from None
        self._leaves, self._structure = jax.tree.flatten(self._like)

    def reset(self, key: jax.Array) -> tuple[list[jax.Array], Any]:
        state, observation = self.env.reset(key)
        return self._flat(state), observation

    def step(self, key: jax.Array, state: list[jax.Array], action: Any) -> tuple[Any, ...]:
        leaves = (
            jax.random.wrap_key_data(leaf, impl=like.dtype._impl) if _is_key(like) else leaf
            for leaf, like in zip(state, self._leaves, strict=True)
        )
        after, observation, *rest = self.env.step(
            key, jax.tree.unflatten(self._structure, leaves), action
        )
        kinds = (jnp.float32, bool, bool)
        scalars = (jnp.asarray(x, kind).reshape(()) for x, kind in zip(rest, kinds, strict=True))
        return self._flat(after), observation, *scalars

    def _flat(self, state: Any) -> list[jax.Array]:
        return [
            jax.random.key_data(leaf) if _is_key(like) else jnp.asarray(leaf, like.dtype)
            for leaf, like in zip(jax.tree.leaves(state), self._leaves, strict=True)
        ]

    def _settled(self, name: str) -> Any:
        """The state's shapes and types. A reset's 0 may be a float after some steps."""
        env, key = self.env, jax.eval_shape(jax.random.key, 0)
        action = jax.tree.map(jnp.asarray, env.action_space.sample())
        like = _counted(jax.eval_shape(env.reset, key), 2, name)[0]
        while True:
            after, _, *rest = _counted(jax.eval_shape(env.step, key, like, action), 5, name)
            if any(np.prod(getattr(part, "shape", 0)) != 1 for part in rest):
                raise UsageError(f"{name} should give one reward and two flags, for one copy.")
            before, now = (jax.tree.map(lambda x: x.shape, each) for each in (like, after))
            if before != now:
                raise UsageError(
                    f"The state of {name} has the shapes {before} after a reset, and {now} after a"
                    " step. Keep them the same, as compiled code needs."
                )
            wider = jax.tree.map(_wider, like, after)
            if jax.tree.leaves(wider) == jax.tree.leaves(like):
                return like
            like = wider


def refuse_impure(functions: Functions, name: str) -> None:
    """Compiling would freeze a choice that is made in Python, so each trace must be the same."""
    key, action = jax.random.key(0), jax.tree.map(jnp.asarray, functions.env.action_space.sample())

    def traced() -> tuple[str, list[bytes]]:
        found = jax.make_jaxpr(
            lambda k, a: functions.step(k, functions.reset(k)[0], a)[:3] + functions.reset(k)
        )(key, action)
        arrays = (jax.random.key_data(x) if _is_key(x) else x for x in found.consts)
        return re.sub(r"0x[0-9a-f]+", "", str(found)), [np.asarray(x).tobytes() for x in arrays]

    first, deadline = traced(), time.monotonic() + _SECONDS_TO_TRACE
    for _ in range(_TRACES):
        if traced() != first:
            raise UsageError(
                f"The reset or step of {name} does something else each time that it is traced, and"
                " compiled code would do only one of those. Draw with jax.random from the key, and"
                " keep all that changes in the state."
            )
        if time.monotonic() > deadline:
            return


class OneCopy(gym.Env):
    """A JAX environment as an ordinary one, to check it, and to evaluate it after a run."""

    def __init__(self, env: JaxEnv, name: str) -> None:
        for side in ("observation_space", "action_space"):
            if not isinstance(getattr(env, side, None), gym.Space):
                raise UsageError(f"{name} needs a Gymnasium space as its {side}.")
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps = getattr(env, "max_episode_steps", None)
        self.functions = functions = Functions(env, name)
        self._reset = jax.jit(lambda seed: functions.reset(key_of(seed, 0)))
        self._step = jax.jit(lambda seed, t, *given: functions.step(key_of(seed, t), *given))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._seed, self._steps = np.uint32((seed or 0) % 2**32), 0
        self._state, observation = self._reset(self._seed)
        return jax.device_get(observation), {}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        self._steps += 1
        action = jax.tree.map(np.asarray, action)
        self._state, *given = self._step(self._seed, self._steps, self._state, action)
        observation, reward, terminated, truncated = jax.device_get(given)
        return observation, float(reward), bool(terminated), bool(truncated), {}


class Gymnax:
    """One of gymnax's. An argument goes to its parameters if they have it, or else to `make`."""

    def __init__(self, name: str, /, **arguments: Any) -> None:
        try:
            import gymnax
        except ModuleNotFoundError:
            command = f'{sys.executable} -m pip install "gymnax>=1.1"'
            raise UsageError(
                f"{GYMNAX}{name} needs gymnax. Install it with:\n  {command}"
            ) from None
        if name not in gymnax.registered_envs:
            hint = suggestion(name, gymnax.registered_envs)
            raise UsageError(f"gymnax has no environment {name}.{hint}")
        names = {field.name for field in dataclasses.fields(gymnax.make(name)[1])}
        self._env, usual = gymnax.make(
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

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        env, parameters = self._env, self._parameters
        observation, state, reward, terminated, _ = env.step_env(key, state, action, parameters)
        return state, observation, reward, terminated, env.is_truncated(state, parameters)


def gymnax_creator(name: str) -> Any:
    return functools.partial(Gymnax, name.removeprefix(GYMNAX))


def _space(space: Any) -> gym.Space:
    """From gymnax's own kind."""
    if isinstance(children := getattr(space, "spaces", None), dict):
        return gym.spaces.Dict({key: _space(child) for key, child in children.items()})
    if children is not None:
        return gym.spaces.Tuple(map(_space, children))
    if hasattr(space, "n"):
        return gym.spaces.Discrete(int(space.n))
    low, high = (np.broadcast_to(np.float32(x), space.shape) for x in (space.low, space.high))
    return gym.spaces.Box(low, high)


def _counted(given: Any, count: int, name: str) -> Any:
    if not isinstance(given, tuple | list) or len(given) != count:
        raise UsageError(
            f"{name} returned {checks.shown(given)}. A JAX environment's reset returns (state,"
            " observation), and its step (state, observation, reward, terminated, truncated)."
        )
    return given


def _is_key(like: Any) -> bool:
    return jnp.issubdtype(like.dtype, jax.dtypes.prng_key)


def _wider(one: Any, other: Any) -> Any:
    dtype = one.dtype if _is_key(one) else jnp.promote_types(one.dtype, other.dtype)
    return jax.ShapeDtypeStruct(one.shape, dtype)


def _where(error: Exception) -> str:
    """The user's own line."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = tuple(str(Path(str(each.__file__)).parent) for each in (jax, np, covey))
    return "".join(
        traceback.format_list([f for f in frames if not f.filename.startswith(libraries)][-1:])
    )

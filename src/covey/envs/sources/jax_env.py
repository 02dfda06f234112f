"""A JAX environment: two pure functions for one copy, which can be compiled with the policy."""

import inspect
import re
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import covey
from covey.envs.sources.copies import layers
from covey.envs.spaces import checks, masks
from covey.errors import UsageError

_TRACES, _SECONDS_TO_TRACE = 16, 1.0  # at most
_FORM = (
    "A JAX environment's reset returns (state, observation), and its step (state, observation,"
    " reward, terminated, truncated), with any info as a sixth value."
)
_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class JaxEnv(Protocol):
    """`docs/batched.md` has what a team adds."""

    observation_space: gym.Space
    action_space: gym.Space

    def reset(self, key: jax.Array) -> tuple[Any, Any]: ...

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]: ...


def is_pure(env: Any) -> bool:
    """Whether it is such an object, by a `step` that needs a key, a state and an action."""
    if isinstance(env, type) or not callable(getattr(env, "step", None)):
        return False
    if isinstance(env, gym.Env):
        return False
    try:
        parameters = inspect.signature(env.step).parameters.values()
    except ValueError:  # compiled code has no signature
        return False
    return sum(each.default is each.empty for each in parameters) == 3


def key_of(seed: Any, step: Any) -> jax.Array:
    """For an evaluation episode's reset, at step 0, and for each of its steps."""
    return jax.random.fold_in(jax.random.key(seed), step)


def aside(key: jax.Array, number: int) -> jax.Array:
    """For Covey's own draws. A small number would give a key that the environment splits off."""
    return jax.random.fold_in(key, np.uint32(2**31 + number))


class Scene(NamedTuple):
    """What a team sees."""

    observations: dict[str, Any]
    acting: dict[str, Any]  # the others wait for their turn
    state: Any  # in its `state_space`, if it has one


class Stepped(NamedTuple):
    state: list[jax.Array]
    observation: Any  # a team's is a `Scene`
    reward: Any  # a team's is a dict by agent
    terminated: Any
    truncated: Any
    info: dict[str, Any]


class Functions:
    """The two functions, with a state that is a list of plain arrays whose types never change."""

    def __init__(self, env: JaxEnv, name: str) -> None:
        self.env, self.agents = env, list(getattr(env, "possible_agents", ()))
        for side in ("observation_space", "action_space"):
            space = getattr(env, side, None)
            if not isinstance(space, gym.Space):
                raise UsageError(f"{name} needs a Gymnasium space as its {side}.")
            if self.agents and set(getattr(space, "spaces", ())) != set(self.agents):
                raise UsageError(
                    f"The {side} of {name} should be a Dict with a part for each agent."
                )
        try:
            self._like = self._settled(name)
        except _UNTRACEABLE as error:
            raise UsageError(
                f"JAX cannot trace {name}: {str(error).splitlines()[0]}\n{_where(error)}"
                "Use jax.numpy for NumPy, jnp.where or jax.lax.cond for `if`, and no float(), int()"
                " or bool() of an array. Or write it as a gymnasium.Env."
            ) from None
        self._leaves, self._structure = jax.tree.flatten(self._like)
        self.first_step = jax.jit(lambda seed: self.reset(key_of(seed, 0)))
        self.later_step = jax.jit(lambda seed, t, *given: self.step(key_of(seed, t), *given))

    def reset(self, key: jax.Array) -> tuple[list[jax.Array], Any]:
        state, observation = self.env.reset(key)
        return self._flat(state), self._seen(state, observation)

    def step(self, key: jax.Array, state: list[jax.Array], action: Any) -> Stepped:
        leaves = (
            jax.random.wrap_key_data(leaf, impl=like.dtype._impl) if _is_key(like) else leaf
            for leaf, like in zip(state, self._leaves, strict=True)
        )
        before = jax.tree.unflatten(self._structure, leaves)
        if self.agents and hasattr(self.env, "acting"):
            acting = self.env.acting(before)
            action = {agent: _or_zeros(acting[agent], own) for agent, own in action.items()}
        after, observation, reward, terminated, truncated, *info = self._step(key, before, action)
        return Stepped(
            self._flat(after),
            self._seen(after, observation),
            jax.tree.map(lambda x: jnp.asarray(x, jnp.float32).reshape(()), reward),
            jnp.asarray(terminated, bool).reshape(()),
            jnp.asarray(truncated, bool).reshape(()),
            info[0] if info else {},
        )

    def _step(self, key: jax.Array, state: Any, action: Any) -> Any:
        """Compiled code can give no text, so an info loses any."""
        given = self.env.step(key, state, action)
        if not isinstance(given, tuple | list) or len(given) != 6:
            return given
        return *given[:5], jax.tree.map(lambda x: None if isinstance(x, str) else x, given[5])

    def _seen(self, state: Any, observation: Any) -> Any:
        if not self.agents:
            return observation
        env: Any = self.env
        acting = env.acting(state) if hasattr(env, "acting") else dict.fromkeys(self.agents, True)
        return Scene(
            {agent: observation[agent] for agent in self.agents},
            {agent: jnp.asarray(acting[agent], bool) for agent in self.agents},
            env.global_state(state) if getattr(env, "state_space", None) is not None else None,
        )

    def _flat(self, state: Any) -> list[jax.Array]:
        return [
            jax.random.key_data(leaf) if _is_key(like) else jnp.asarray(leaf, like.dtype)
            for leaf, like in zip(jax.tree.leaves(state), self._leaves, strict=True)
        ]

    def _settled(self, name: str) -> Any:
        """The state's shapes and types. A reset's 0 may be a float after some steps."""
        env, key = self.env, jax.eval_shape(jax.random.key, 0)
        action = _zeros(env.action_space)
        like, seen = _counted(jax.eval_shape(env.reset, key), [2], name)
        if _sizes(like) == _sizes(_zeros(env.observation_space)) != _sizes(seen):
            raise UsageError(f"The reset of {name} seems to give the observation first. {_FORM}")
        while True:
            after, _, *rest = _counted(jax.eval_shape(self._step, key, like, action), [5, 6], name)
            self._refuse_misfit(name, *rest)
            before, now = (jax.tree.map(lambda x: x.shape, each) for each in (like, after))
            if str(before) != str(now):  # a state's class may compare in a way of its own
                raise UsageError(
                    f"The state of {name} has the shapes {before} after a reset, and {now} after a"
                    " step. Keep them the same, as compiled code needs."
                )
            wider = jax.tree.map(_wider, like, after)
            if jax.tree.leaves(wider) == jax.tree.leaves(like):
                return like
            like = wider

    def _refuse_misfit(self, name: str, reward: Any, stop: Any, cut: Any, info: Any = {}) -> None:  # noqa: B006
        is_by_agent = isinstance(reward, dict) and reward.keys() == set(self.agents)
        numbers = [*(reward.values() if is_by_agent else [reward]), stop, cut]
        if is_by_agent != bool(self.agents) or any(
            np.prod(getattr(part, "shape", 0)) != 1 for part in numbers
        ):
            paid = "a dict of rewards by agent" if self.agents else "one reward"
            raise UsageError(f"{name} should give {paid} and two flags, for one copy. {_FORM}")
        if not isinstance(info, dict):
            raise UsageError(f"The sixth value of the step of {name} should be a dict, its info.")
        if any(masks.KEY in x for x in (info, *info.values()) if isinstance(x, dict)):
            raise UsageError(
                f"{name} has an action_mask in its info, and a JAX environment's reset gives no"
                " info. Put the mask into a Dict observation, under that key."
            )


def refuse_impure(functions: Functions, name: str) -> None:
    """Compiling would freeze a choice that is made in Python, so each trace must be the same."""
    key, action = jax.random.key(0), _zeros(functions.env.action_space)

    def traced() -> tuple[str, list[bytes]]:
        found = jax.make_jaxpr(
            lambda k, a: (functions.step(k, functions.reset(k)[0], a), functions.reset(k))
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


class _OneCopy:
    def __init__(self, functions: Functions) -> None:
        self.functions = functions

    def _begun(self, seed: int | None) -> Any:
        self._seed, self._steps = np.uint32((seed or 0) % 2**32), 0
        self._state, observation = self.functions.first_step(self._seed)
        return jax.device_get(observation)

    def _stepped(self, action: Any) -> Stepped:
        self._steps += 1
        action = jax.tree.map(lambda x: np.asarray(x, jnp.result_type(x)), action)
        given = self.functions.later_step(self._seed, self._steps, self._state, action)
        self._state = given.state
        return jax.device_get(given._replace(state=[]))


class OneAgent(_OneCopy, gym.Env):
    """A JAX environment as an ordinary one, to check it, and to evaluate it after a run."""

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self.observation_space = functions.env.observation_space
        self.action_space = functions.env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return self._begun(seed), {}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        _, observation, reward, terminated, truncated, info = self._stepped(action)
        return observation, float(reward), bool(terminated), bool(truncated), info


class OneTeam(_OneCopy):
    """Likewise for several agents, with PettingZoo's parallel interface."""

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        env: Any = functions.env
        self.possible_agents, self.agents = functions.agents, list[str]()
        self.observation_space = env.observation_space.__getitem__
        self.action_space = env.action_space.__getitem__
        self.state_space = getattr(env, "state_space", None)
        self.convention = "turns" if hasattr(env, "acting") else "parallel"
        self._idle = {agent: _zeros(env.action_space[agent]) for agent in self.possible_agents}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.agents = self.possible_agents
        return self._shown(self._begun(seed), False), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        _, scene, rewards, terminated, truncated, info = self._stepped(self._idle | actions)
        ends = (dict.fromkeys(self.agents, bool(flag)) for flag in (terminated, truncated))
        given = self._shown(scene, truncated), {a: float(x) for a, x in rewards.items()}, *ends
        self.agents = [] if terminated or truncated else self.agents
        return *given, info

    def state(self) -> Any:
        return self._whole

    def close(self) -> None:
        """It holds nothing."""

    def _shown(self, scene: Scene, is_cut: bool) -> dict[str, Any]:
        self._whole = scene.state
        return {a: x for a, x in scene.observations.items() if is_cut or scene.acting[a]}


def functions_of(env: gym.Env) -> Functions | None:
    """If that is a JAX environment."""
    innermost = layers(env)[-1]
    return innermost.functions if isinstance(innermost, _OneCopy) else None


def _or_zeros(flag: Any, tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.where(flag, x, jnp.zeros_like(x)), tree)


def _sizes(tree: Any) -> list[int]:
    return sorted(int(np.prod(leaf.shape)) for leaf in jax.tree.leaves(tree))


def _zeros(space: gym.Space) -> Any:
    return jax.tree.map(lambda x: np.zeros_like(x, jnp.result_type(x)), space.sample())


def _counted(given: Any, counts: list[int], name: str) -> Any:
    if not isinstance(given, tuple | list) or len(given) not in counts:
        raise UsageError(f"{name} returned {checks.shown(given)}. {_FORM}")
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

"""Copies of a JAX environment, stepped together within compiled code."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from covey.envs.sources.jax_env import Scene, aside, functions_of
from covey.envs.spaces import masks
from covey.envs.spaces.team import TeamSpaces
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping import measures
from covey.envs.stepping.checked_env import episode_limit
from covey.experience import Action, Array, Leaves, Signals
from covey.spec import Status

_BEFORE_A_STEP = {"last": np.nan, "sum": 0, "mean": 0, "max": -np.inf, "min": np.inf}


class Carry(NamedTuple):
    """Where B environments stand."""

    env: list[Array]
    seen: Leaves  # with its frames stacked
    first: Array
    last: Array
    terminal: Array
    hidden_state: Any  # the policy's
    total: Array  # the episode's return so far, [B, *spec.reward_shape]
    length: Array
    measured: dict[str, Array]  # so far, by the measure's name
    theirs: Any = ()  # each opponent's hidden state


def cut_short(arrays: dict[str, Array]) -> dict[str, Array]:
    """Positions with their episodes truncated, and nothing kept of the environment's state."""
    kept = {name: x for name, x in arrays.items() if not name.startswith("of/env/")}
    return kept | {
        "of/last": np.ones_like(arrays["of/last"]),
        "of/first": np.zeros_like(arrays["of/last"]),
    }


def chosen(flags: jax.Array, one: Any, other: Any) -> Any:
    """Of two trees, along the first axes."""

    def where(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(flags, range(flags.ndim, b.ndim)), a, b)

    return jax.tree.map(where, one, other)


class CompiledCopies:
    """It gives the rows that `CheckedEnv` or `CheckedTeam` would. Its methods are to be traced."""

    def __init__(
        self, env: gym.Env, spaces: Spaces, log_info: Sequence[str], evaluates: bool
    ) -> None:
        functions = functions_of(env)
        assert functions is not None
        self._functions, self.limit = functions, episode_limit(env)
        self._spaces, self._evaluates = spaces, evaluates
        self._measures = list(map(measures.Measure.named, log_info))
        self._agents = spaces.agents if isinstance(spaces, TeamSpaces) else []
        self._unseen = set[str]()  # the measures whose keys its info lacks

    def begun(self, keys: jax.Array) -> Carry:
        """With no hidden states."""
        state, observation = jax.vmap(self._functions.reset)(keys)
        spec, count = self._spaces.spec, len(keys)
        no = jnp.zeros(count, bool)
        seen = (*self._leaves(observation, no, no), *self._seats(keys))
        if spec.frames > 1:
            seen = tuple(jnp.repeat(part[:, None], spec.frames, 1) for part in seen)
        total, length = jnp.zeros((count, *spec.reward_shape)), jnp.zeros(count, jnp.int32)
        measured = {x.name: jnp.full(count, _BEFORE_A_STEP[x.how], "f") for x in self._measures}
        return Carry(state, seen, ~no, no, no, None, total, length, measured)

    def stepped(
        self, carry: Carry, action: Action, keys: jax.Array
    ) -> tuple[Carry, Array, Signals]:
        spec, agents = self._spaces.spec, self._agents
        given = jax.vmap(self._functions.step)(keys, carry.env, self._spaces.batch_to_env(action))
        seen = self._leaves(given.observation, given.terminated, given.truncated)
        if spec.frames > 1:
            pairs = zip(carry.seen, seen, strict=False)
            seen = tuple(jnp.concatenate([old[:, 1:], new[:, None]], 1) for old, new in pairs)
        reward = jnp.stack([given.reward[x] for x in agents], 1) if agents else given.reward
        length = carry.length + 1
        last = given.terminated | given.truncated | (length >= (self.limit or np.iinfo("i").max))
        moved = carry._replace(
            env=given.state,
            seen=(*seen, *carry.seen[len(seen) :]),  # the seats stay
            first=jnp.zeros_like(last),
            last=last,
            terminal=given.terminated & (not agents),  # a team's statuses tell
            total=carry.total + reward,
            length=length,
            measured={x.name: self._including(x, carry, given.info) for x in self._measures},
        )
        return moved, reward, {key: self._signal(key, given.info, reward) for key in spec.signals}

    def measured(self, carry: Carry) -> dict[str, Array]:
        """At an episode's end, after `stepped` has been traced. NaN stands for no value."""
        return {
            x.name: carry.measured[x.name] / (carry.length if x.how == "mean" else 1)
            for x in self._measures
            if x.name not in self._unseen
        }

    def are_finite(self, carry: Carry) -> dict[str, Array]:
        """For each measure that must be, after a step."""
        return {
            name: jnp.isfinite(value) | carry.first
            for name, value in self.measured(carry).items()
            if measures.Measure.named(name).how != "last"
        }

    def _including(self, measure: measures.Measure, carry: Carry, info: Any) -> Array:
        before, key = carry.measured[measure.name], measure.key
        infos = measures.holders(key, info).values() if self._agents else [info] * (key in info)
        if not (infos := [each for each in infos if each[key] is not None]):
            self._unseen.add(measure.name)
            return before
        values = jnp.stack([each[key].astype("f").reshape(len(before)) for each in infos])
        values = jnp.where(jnp.isfinite(values), values, jnp.nan)
        if measure.how == "last":
            return jnp.where(jnp.isnan(mean := jnp.nanmean(values, 0)), before, mean)
        if measure.how in ("sum", "mean"):
            return before + values.mean(0)
        return getattr(jnp.concatenate([before[None], values]), measure.how)(0)

    def _signal(self, key: str, info: Any, reward: Array) -> Array:
        infos = measures.by_agent(key, info, self._agents) if self._agents else [info]
        values = [x.get(key, jnp.zeros(len(reward))).astype("f").ravel() for x in infos]
        return jnp.stack(values, 1).reshape(reward.shape)

    def _leaves(self, observation: Any, terminated: Array, truncated: Array) -> Leaves:
        """Of one frame, without the seats."""
        spaces = self._spaces
        if not isinstance(spaces, TeamSpaces):
            return _split(spaces, observation)
        scene: Scene = observation
        status = {}
        for agent in self._agents:
            own = jnp.where(scene.acting[agent], Status.ACTING.value, Status.WAITING.value)
            own = jnp.where(truncated, Status.TRUNCATED.value, own)
            status[agent] = jnp.where(terminated, Status.TERMINATED.value, own).astype(jnp.int8)
        leaves = [jnp.stack(list(status.values()), 1)]
        for agents, member in spaces.members:
            rows = (
                _where(~terminated & (truncated | scene.acting[x]), member, scene.observations[x])
                for x in agents
            )
            leaves += [jnp.stack(parts, 1) for parts in zip(*rows, strict=True)]
        whole = _where(~terminated, spaces.of_state, scene.state) if spaces.of_state else ()
        return (*leaves, *whole)

    def _seats(self, keys: jax.Array) -> Leaves:
        """In half of self-play's episodes, earlier policies take all sides but one."""
        team = self._spaces.spec.team
        if not (team and team.self_play):
            return ()
        tables = [[name not in side for name in team.names] for side in team.sides]
        tables = np.array(tables + [[False] * len(team.names)] * len(tables)) & (
            not self._evaluates
        )
        drawn = jax.vmap(lambda k: jax.random.randint(aside(k, 0), (), 0, len(tables)))
        return (jnp.asarray(tables)[drawn(keys)],)


def _split(spaces: Spaces, observation: Any) -> Leaves:
    return tuple(
        masks.at(observation, route)
        .astype(jax.dtypes.canonicalize_dtype(field.dtype))
        .reshape(-1, *field.shape)
        for route, field in zip(spaces.routes, spaces.spec.observation, strict=True)
    )


def _where(is_shown: Array, spaces: Spaces, observation: Any) -> Leaves:
    """And zeros elsewhere."""
    leaves = _split(spaces, observation)
    return chosen(is_shown, leaves, jax.tree.map(jnp.zeros_like, leaves))

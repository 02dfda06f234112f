"""A policy as one pure function from named arrays to named arrays, for a converter."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey.acting.policy import Policy
from covey.envs.spaces import Spaces
from covey.envs.team_spaces import TeamSpaces, refuse_unknown_agent
from covey.errors import UsageError
from covey.rollout import Observation
from covey.spec import Field, Status


class Port(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of one row
    dtype: str
    carrier: str | None = None  # what the policy takes it as, if that differs


class Signature(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    act: Callable[..., Sequence[jax.Array]]  # on one row of each input


def signature(policy: Policy, agent: str | None) -> Signature:
    spaces = policy._spaces
    if isinstance(spaces, TeamSpaces):
        return _of_team(policy, spaces, agent)
    if agent is not None:
        raise UsageError("--agent applies to a team, and this policy has one agent.")
    network, size = policy._network, policy._network.torso.memory_size

    def act(seen: Observation, memory: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        features, after = network.perceive(
            tuple(x[None] for x in seen), memory[None] if size else None
        )
        actions = spaces.action_arrays(network.head.greedy(features))
        return [action[0] for action in actions], memory if after is None else after[0]

    return _remembering(_observations(spaces), _actions(spaces), spaces.view.frames, size, act)


def _of_team(policy: Policy, team: TeamSpaces, agent: str | None) -> Signature:
    assert team.spec.team is not None
    names, columns = team.spec.team.names, team.spec.team.columns
    players = {name: policy._opponents.get(name, policy._network) for name in names}
    if agent is not None:
        refuse_unknown_agent(agent, names)
        if players[agent] is None:
            raise UsageError(f"{agent} was played at random in this run, so it has no policy.")
    chosen = [name for name in names if players[name] is not None and agent in (None, name)]
    own = {str(each): spaces for agents, spaces in team.members for each in agents}
    frames = (team.view.frames,) * (team.view.frames > 1)

    def act(seen: Observation, memory: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        given = iter(seen)
        joint: list[Any] = [np.full((1, *frames, len(names)), Status.ACTING, np.int8)]
        for agents, spaces in team.members:
            rows = [
                [next(given) if str(each) in chosen else _zeros(f) for f in spaces.spec.seen]
                for each in agents
            ]
            joint += [jnp.stack(parts, len(frames))[None] for parts in zip(*rows, strict=True)]
        actions, results = {}, []
        for name in chosen:
            network: Any = getattr(players[name], "network", players[name])
            if id(network) not in actions:
                actions[id(network)] = network.head.greedy(network.perceive(tuple(joint), None)[0])
            action = actions[id(network)][:, columns[names.index(name)]]
            results += own[name].action_arrays(action.astype(own[name].spec.action.dtype))
        return [result[0] for result in results], memory

    inputs, outputs = (
        [port for name in chosen for port in ports(own[name], "" if agent else f"{name}.")]
        for ports in (_observations, _actions)
    )
    return _remembering(inputs, outputs, team.view.frames, 0, act)


def _remembering(
    inputs: list[Port],
    outputs: list[Port],
    frames: int,
    memory_size: int,
    act: Callable[[Observation, jax.Array], tuple[list[jax.Array], jax.Array]],
) -> Signature:
    """All that lasts between steps is one vector, which is zeros at an episode's start.

    It holds a recurrent policy's state, then for a frame stack a 1 and each input's older frames.
    """
    older = [(frames - 1) * int(np.prod(port.shape)) for port in inputs]
    size = memory_size + (frames > 1) + sum(older)
    if not size:
        return Signature(inputs, outputs, lambda *seen: act(seen, jnp.zeros(0))[0])

    def step(*arrays: jax.Array) -> list[jax.Array]:
        *seen, memory = arrays
        kept, start = [jnp.ones(1)] * (frames > 1), memory_size + 1
        for index, frame in enumerate(seen if frames > 1 else ()):
            before = memory[start : (start := start + older[index])].reshape(-1, *frame.shape)
            newest = frame[None].astype(jnp.float32)
            stack = jnp.concatenate([jnp.where(memory[memory_size] > 0, before, newest), newest])
            seen[index] = stack.astype(frame.dtype)
            kept.append(stack[1:].ravel())
        actions, after = act(tuple(seen), memory[:memory_size])
        return [*actions, jnp.concatenate([after] * bool(memory_size) + kept)]

    memory = Port("memory", (size,), "float32")
    return Signature([*inputs, memory], [*outputs, memory._replace(name="next_memory")], step)


def _observations(spaces: Spaces, prefix: str = "") -> list[Port]:
    pairs = zip(spaces.spec.observation, spaces.leaves, strict=True)
    fields = [replace(field, dtype=str(leaf.dtype)) for field, leaf in pairs]
    ports = _ports(f"{prefix}observation", spaces.routes, fields)
    return [
        p._replace(carrier=f.dtype) for p, f in zip(ports, spaces.spec.observation, strict=True)
    ]


def _actions(spaces: Spaces, prefix: str = "") -> list[Port]:
    return _ports(f"{prefix}action", spaces.action_routes, spaces.action_fields)


def _ports(name: str, routes: Sequence[tuple[Any, ...]], fields: Sequence[Field]) -> list[Port]:
    return [
        Port(".".join([name, *map(str, route)]), field.shape, field.dtype)
        for route, field in zip(routes, fields, strict=True)
    ]


def _zeros(field: Field) -> jax.Array:
    return jnp.zeros(field.shape, jax.dtypes.canonicalize_dtype(field.dtype))

"""A policy as one pure function from named arrays to named arrays, for a converter."""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from covey.acting.opponents import Player
from covey.acting.policy import Policy
from covey.envs.spaces.masks import by_choice
from covey.envs.spaces.space_json import origins_in
from covey.envs.spaces.team import refuse_unknown_agent
from covey.envs.spaces.translation import Spaces
from covey.errors import UsageError
from covey.experience import Leaves, Observation
from covey.results.exports import entities
from covey.results.exports.ports import (
    Port,
    Signature,
    action_ports,
    fault_unless,
    observation_ports,
    stateful,
)
from covey.spec import Field, Status


def signature(policy: Policy, agent: str | None) -> Signature:
    spaces = policy._spaces
    if spaces.spec.agents:
        return _of_agents(policy, agent)
    if agent is not None:
        raise UsageError("--agent needs several agents, and this policy has one.")
    if spaces.spec.entities:
        return entities.signature(policy)
    network, size = policy._network, policy._network.torso.memory_size

    def act(seen: Leaves, state: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        observation = Observation(spaces.spec.names, (x[None] for x in _whole(spaces, iter(seen))))
        action, _, after = network.act(observation, state[None] if size else None, None)
        found = [x[0] for x in spaces.action_arrays(action, True)]
        return found, state if after is None else after[0]

    ports = observation_ports(spaces, "", dict(spaces.spec.origins)), action_ports(spaces)
    return Signature(*stateful(*ports, spaces.view.frames, size, act), _fault([spaces]))


def _of_agents(policy: Policy, agent: str | None) -> Signature:
    joint, names = policy._spaces, policy._spaces.spec.agents
    players = {name: policy._opponents.get(name, Player(policy._network, {})) for name in names}
    if agent is not None:
        refuse_unknown_agent(agent, names)
        if players[agent] is None:
            raise UsageError(f"{agent} was played at random in this run, so it has no policy.")
    chosen = {
        name: each.network for name, each in players.items() if each and agent in (None, name)
    }
    if agent is None and joint.view.convention == "turns" and policy._network.torso.memory_size:
        raise UsageError(
            f"A hidden state moves only at its agent's turns, so export each: --agent {names[0]}"
        )
    groups = joint.agent_spaces()
    seats = {
        str(a): (i, row) for i, (agents, _) in enumerate(groups) for row, a in enumerate(agents)
    }
    own = {name: groups[group][1] for name, (group, _) in seats.items()}
    frames = (joint.view.frames,) * (joint.view.frames > 1)

    networks = {id(network): network for network in chosen.values()}
    sizes = [network.torso.memory_size for network in networks.values()]

    def act(seen: Leaves, state: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        given = iter(seen)
        leaves: list[Any] = [np.full((1, *frames, len(names)), Status.ACTING, np.int8)]
        for agents, spaces in groups:
            rows = [
                _whole(spaces, given if str(each) in chosen else map(_zeros, _asked(spaces)))
                for each in agents
            ]
            leaves += [jnp.stack(parts, len(frames))[None] for parts in zip(*rows, strict=True)]
        observation = Observation(joint.spec.names[: len(leaves)], leaves)
        mask = joint.masks(observation, joint.view.frames)
        actions = {}
        results = []
        after = []
        start = 0
        for (key, network), size in zip(networks.items(), sizes, strict=True):
            before = state[None, start : (start := start + size)] if size else None
            actions[key], _, hidden_state = network.act(observation, before, None, mask)
            after += [] if hidden_state is None else [hidden_state[0]]
        for name, network in chosen.items():
            group, row = seats[name]
            seat = itemgetter(np.s_[:, row])
            action = jax.tree.map(seat, actions[id(network)][group])
            results += own[name].action_arrays(action, True)
        return [result[0] for result in results], jnp.concatenate(after) if after else state

    inputs, outputs = list[Port](), list[Port]()
    for name in chosen:
        prefix, under = "" if agent else f"{name}.", f"group{seats[name][0]}/"
        player = policy._opponents.get(name)
        origins = origins_in(player.header["spaces"]) if player else joint.spec.origins
        inputs += observation_ports(
            own[name], prefix, {k.removeprefix(under): v for k, v in origins}
        )
        outputs += action_ports(own[name], prefix)
    fault = _fault([own[name] for name in chosen])
    return Signature(*stateful(inputs, outputs, joint.view.frames, sum(sizes), act), fault)


def _fault(agents: Sequence[Spaces]) -> Callable[..., jax.Array]:
    """Of a row that begins with these agents' observations: 1 where `Policy.act` would refuse."""

    def fault(*row: jax.Array) -> jax.Array:
        sound, given = [jnp.isfinite(x).all() for x in row if x.dtype.kind == "f"], iter(row)
        for spaces in agents:
            seen = _whole(spaces, given)
            for field, x in zip(spaces.spec.seen, seen, strict=True):
                if field.choices and field.role == "input":
                    own = x.ravel() - np.array(field.starts, np.int32)
                    sound.append(((own >= 0) & (own < np.array(field.choices, np.int32))).all())
            if mask := spaces.spec.mask:
                flags = jnp.concatenate([seen[i].astype(jnp.float32).ravel() for i in mask.fields])
                sound += [(each != 0).any() for each in by_choice(cast(Any, flags), mask.counts)]
        return fault_unless(sound)

    return fault


def _asked(spaces: Spaces) -> list[Field]:
    return [field for field in spaces.spec.seen if field.role != "critic"]


def _whole(spaces: Spaces, given: Iterator[Any]) -> list[Any]:
    """One agent's leaves, with zeros for those that only critics see."""
    return [_zeros(f) if f.role == "critic" else next(given) for f in spaces.spec.seen]


def _zeros(field: Field) -> jax.Array:
    return jnp.zeros(field.shape, jax.dtypes.canonicalize_dtype(field.dtype))

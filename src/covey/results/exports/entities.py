"""The signature of a policy with entities, whose number is left open."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

from covey.acting.policy import Policy
from covey.envs.spaces.entities import EntitySpaces
from covey.envs.spaces.leaves import ActionPart
from covey.envs.spaces.masks import at
from covey.envs.spaces.sets import GraphSet, Table, row_of
from covey.experience import Observation
from covey.networks.entity_heads import EntityHead, resized
from covey.networks.policies import best_action
from covey.results.exports.ports import (
    Port,
    Signature,
    action_ports,
    bounds_of,
    fault_unless,
    observation_ports,
    stateful,
)
from covey.spec import Field

_CHECKED = 5  # entities and edges


def signature(policy: Policy) -> Signature:
    spaces, network = policy._spaces, policy._network
    assert isinstance(spaces, EntitySpaces)
    spec, ports = spaces.spec, _Ports(spaces)

    def act(given: Any, state: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        leaves = ports.leaves(given)
        observation = Observation(spec.names, (x[None] for x in leaves))
        before = state[None] if network.torso.memory_size else None
        if spec.acted is None:
            action, _, after = network.act(observation, before, None)
            found = [x[0] for x in spaces.action_arrays(action, True)]
        else:
            inputs = network.encoder(observation)
            features, after = network.torso.step(inputs, before)
            found = [_action(ports, network.head, features, inputs.mask, given)]
        return found, state if after is None else after[0]

    def fault(*row: jax.Array) -> jax.Array:
        leaves, sound = ports.leaves(row), [jnp.isfinite(x).all() for x in row[len(ports.inputs) :]]
        for index, leaf in enumerate(leaves):
            flags = spec.flags_of(index)
            real = True if flags is None else jnp.expand_dims(leaves[flags], range(1, leaf.ndim))
            if leaf.dtype.kind == "f":
                sound.append((jnp.isfinite(leaf) | ~jnp.asarray(real)).all())
        for each in spec.entities.sets if spec.entities else ():
            if each.links is not None:
                links, count = leaves[each.links], leaves[each.present].shape[0]
                sound.append(((links >= 0) & (links < count)).all())
        if spec.acted and (choices := spec.action.choices) and not choices.row:
            sound.append(leaves[-1].any())
        return fault_unless(sound)

    sides = stateful(ports.inputs, ports.outputs, 1, network.torso.memory_size, act)
    return Signature(*sides, fault, ports.sizes)


class _Ports:
    """The entities of a row are all real, unless a table has flags for that."""

    def __init__(self, spaces: EntitySpaces) -> None:
        self.spaces, spec = spaces, spaces.spec
        assert spec.entities is not None
        self.ordinary, self._scope = spec.entities.ordinary_options, jax.export.SymbolicScope()
        self.inputs = observation_ports(spaces, "", dict(spec.origins), with_mask=False)
        self.sizes = dict[str, int]()
        self._places = [
            i for i in range(len(spaces.routes)) if spec.observation[i].role != "critic"
        ]
        self._flags, self.count, self.outputs = dict[int, int](), None, action_ports(spaces)
        for own, places in zip(spaces.sets, spec.entities.sets, strict=True):
            is_acted, action = places == spec.acted, spaces.action
            is_fixed = (
                is_acted
                and isinstance(action, Box)
                and any((x != x[0]).any() for x in (action.low, action.high))
            )
            self._flags[places.present] = places.columns[0]
            count = spaces.entity_count if is_fixed else self._size(own.name)
            self.count = count if is_acted else self.count
            self._add_columns(places.columns, own.columns, count)
            if isinstance(own, Table) and own.has_gaps:
                route = own.routes[-1]
                dtype = str(at(spaces.observation, route).dtype)
                self._add(places.present, count, dtype, name=".".join(map(str, route)))
            if isinstance(own, GraphSet) and places.links is not None:
                self._flags[places.links + 1] = places.links
                edges = self._size(f"{own.name}_edges")
                self._add_columns(places.edge_columns, own.edge_columns, edges)
                self._add(places.links, edges, "int64")
        if spec.acted and self.outputs[0].shape:
            (port,) = self.outputs
            bounds, origin = bounds_of(row_of(spaces.action, "action")), port.origin
            if not isinstance(self.count, int):  # all entities share that of one
                origin = origin[: len(origin) // port.shape[0]]
            whole = (self.count, *port.shape[1:])
            self.outputs = [port._replace(shape=whole, bounds=bounds, origin=origin)]
        self._mask, source = None, spaces.view.action_mask
        if source != "none" and (spec.acted or spec.places("mask")):
            name = "observation.action_mask" if source == "observation" else "action_mask"
            self._mask = len(self.inputs)
            shape = (self._size("options"),) if spec.acted else spec.observation[-1].shape
            self.sizes["options"] = self.ordinary + self.width * (
                self.count if isinstance(self.count, int) else _CHECKED
            )
            self.inputs.append(Port(name, shape, "bool"))

    @property
    def width(self) -> int:
        """Each entity's options."""
        choices = self.spaces.spec.action.choices
        return (sum(choices.counts[: choices.row]) or 1) if choices else 0

    def leaves(self, given: Any) -> list[Any]:
        spec, found = self.spaces.spec, dict[int, Any](zip(self._places, given, strict=False))
        for flags, like in self._flags.items():
            found[flags] = (
                found[flags] != 0 if flags in found else jnp.ones(found[like].shape[0], bool)
            )
        if spec.acted and spec.mask:
            allowed = jnp.repeat(found[spec.acted.present], self.width)
            first = jnp.ones(self.ordinary, bool)
            if self._mask is not None:
                mask, size = given[self._mask], allowed.shape[0]
                allowed &= jax.lax.slice_in_dim(jnp.concatenate([mask, allowed]), 0, size)
                first = jnp.concatenate([first, mask])[mask.shape[0] :]
            found[len(spec.observation) - 1] = jnp.concatenate([first, allowed])
        elif self._mask is not None:
            found[len(spec.observation) - 1] = given[self._mask]
        return [
            found[i] if i in found else jnp.zeros(x.shape, jnp.float32)
            for i, x in enumerate(spec.observation)
        ]

    def first_ordinary(self, given: Any, count: Any) -> Any:
        """The number of that option, as `Policy.act` has it."""
        if self._mask is not None:
            return given[self._mask].shape[0] - self.ordinary
        is_table = self.spaces.sets[self.spaces.spec.entities.acted].rows  # type: ignore[union-attr,index]
        return count if is_table else jnp.maximum(count, self.spaces.entity_count)

    def _size(self, name: str) -> Any:
        name = re.sub(r"\W", "_", f"{name}_count" if name != "options" else name, flags=re.ASCII)
        name = f"_{name}" if name[0].isdecimal() else name
        self.sizes[name] = _CHECKED
        return jax.export.symbolic_shape(name, scope=self._scope)[0]

    def _add_columns(self, places: Sequence[int], columns: Sequence[Any], count: Any) -> None:
        for place, column in zip(places, columns, strict=True):
            self._add(place, count, str(column.row.dtype), bounds_of(column.row))

    def _add(self, place: int, count: Any, dtype: str, bounds: Any = None, name: str = "") -> None:
        origins = dict(self.spaces.spec.origins)
        field: Field = self.spaces.spec.observation[place]
        name = name or field.name.removeprefix("observation").replace("/", ".").lstrip(".")
        carrier = (
            "float64" if field.name in origins else dtype if field.dtype == "bool" else field.dtype
        )
        shape, origin = (count, *field.shape[1:]), origins.get(field.name, ())
        self.inputs.append(
            Port(f"observation.{name}".rstrip("."), shape, dtype, carrier, origin, bounds or {})
        )
        self._places.append(place)


def _action(
    ports: _Ports, head: Any, features: jax.Array, mask: jax.Array, given: Any
) -> jax.Array:
    spaces, ordinary = ports.spaces, ports.ordinary
    nodes = jax.tree.leaves(head, lambda x: isinstance(x, EntityHead))
    own = next(x for x in nodes if isinstance(x, EntityHead))
    size, width = own.whole_size, own.layout.width
    count = (features.shape[1] - size) // (width + 1)
    if not ports.outputs[0].shape:
        chosen = best_action(own(features)[:, own.leading :], mask)[0]
        found = jnp.where(
            chosen < ordinary, chosen + ports.first_ordinary(given, count), chosen - ordinary
        )
        return found + int(spaces.action.start)  # type: ignore[attr-defined]
    # Each entity is taken as the only one of an observation of its own.
    whole, each = jnp.broadcast_to(features[:, :size], (count, size)), features[0, size:]
    rows = [
        whole,
        each[: count * width].reshape(count, width),
        each[count * width :].reshape(count, 1),
    ]
    chosen = resized(head, 1, 0).greedy(
        jnp.concatenate(rows, 1), mask.reshape(count, own.layout.outputs)
    )
    if isinstance(ports.count, int):
        return spaces.action_arrays(chosen.reshape(1, -1), True)[0][0]
    part = ActionPart(row_of(spaces.action, "action"))
    return part.scaled(chosen, part.origin)

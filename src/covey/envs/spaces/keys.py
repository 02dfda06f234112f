"""Agents' ids and Dict keys of any hashable kind, as plain values that can be stored and sent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

from covey.errors import UsageError

_PLAIN = (str, int, float, bool, type(None))


class Label(str):
    """Stands for a key, such as an enum's member, that only the environment's code can make."""


class Actions(dict):
    """A policy's Dict action, which answers to such a key as well as to its label."""

    def __missing__(self, key: Any) -> Any:
        if plain(key) not in self:
            raise KeyError(key)
        return self[plain(key)]


def plain(key: Any, position: int | None = None) -> Any:
    """An equal value of a type that JSON has, a tuple of those, or else a label."""
    if type(key) in (*_PLAIN, Label):
        return key
    if isinstance(key, tuple):
        return tuple(plain(part, position) for part in key)
    if isinstance(key, np.number | np.bool_):
        return key.item()
    if isinstance(key, str | int):
        return str.__str__(key) if isinstance(key, str) else int(key)
    text = str(sorted(map(str, key)) if isinstance(key, frozenset) else key)
    if " at 0x" not in text:
        return Label(text)
    name = type(key).__name__  # an address differs in every copy of the environment
    if position is None:
        raise UsageError(
            f"The key {text} has no name that a stored policy could know it by. Use '{name}_0',"
            f" '{name}_1' and so on, as in the policy's spaces; or give {name} a __repr__,"
            " and train again."
        )
    return Label(f"{name}_{position}")


def dump(key: Any) -> Any:
    if isinstance(key, tuple):
        return [dump(part) for part in key]
    return {"label": key} if isinstance(key, Label) else key


def load(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(load, data))
    return Label(data["label"]) if isinstance(data, dict) else data


def every_key(space: Space) -> list[Any]:
    """At any depth, with a tuple's parts too."""
    if isinstance(space, Tuple):
        return [key for child in space for key in every_key(child)]
    if not isinstance(space, Dict):
        return []
    keys: list[Any] = [*space, *(key for child in space.values() for key in every_key(child))]
    for key in keys:
        keys += key if isinstance(key, tuple) else ()
    return keys


def are_plain(*spaces: Space) -> bool:
    return all(type(key) in (*_PLAIN, tuple, Label) for each in spaces for key in every_key(each))


def plain_space(space: Space) -> Space:
    if are_plain(space):
        return space
    if isinstance(space, Dict):
        return Dict([(plain(k, i), plain_space(space[k])) for i, k in enumerate(space)])
    assert isinstance(space, Tuple)
    return Tuple([plain_space(child) for child in space])


def to_plain(value: Any, space: Space | None = None) -> Any:
    """A value with plain keys. The environment's own space gives the keys their positions."""
    if isinstance(value, Mapping):
        children: Any = space.spaces if isinstance(space, Dict) else {}
        places = {key: place for place, key in enumerate(children)}
        unknown = -1 if children else None
        return {
            plain(k, places.get(k, unknown)): to_plain(v, children.get(k)) for k, v in value.items()
        }
    if isinstance(value, tuple):
        parts: Any = space.spaces if isinstance(space, Tuple) else [None] * len(value)
        return tuple(map(to_plain, value, parts))
    return value


def answering(action: Any) -> Any:
    if isinstance(action, dict):
        return Actions({key: answering(part) for key, part in action.items()})
    return tuple(map(answering, action)) if isinstance(action, tuple) else action


def has_labels(space: Space) -> bool:
    return any(isinstance(key, Label) for key in every_key(space))


def to_own(value: Any, space: Space) -> Any:
    """The inverse of `to_plain`, for an action."""
    if isinstance(space, Dict):
        names = {key: plain(key, place) for place, key in enumerate(space)}
        return {k: to_own(value[name], space[k]) for k, name in names.items() if name in value}
    if isinstance(space, Tuple):
        return tuple(map(to_own, value, space))
    return value

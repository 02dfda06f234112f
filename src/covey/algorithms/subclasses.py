"""Mistakes in a class of the user's that would otherwise pass in silence, or fail obscurely."""

import difflib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import jax
import numpy as np

from covey.errors import UsageError
from covey.system.imports import is_users

_ELSEWHERE = dict.fromkeys(
    ["make_auxiliary", "auxiliary_loss", "init_variables", "update_variables"],
    "It is a hook of PPO, IPPO, MAPPO, IMPALA, SAC, TD3 and DDPG.",
) | dict.fromkeys(
    ["init_bonus", "bonus", "update_bonus", "init_episode", "episodic_bonus"],
    "List covey.parts.IntrinsicReward first among its parents.",
)


def refuse_unused_hooks(kind: type) -> None:
    """A method that looks like a hook, and that neither Covey nor the class itself calls."""
    own = _methods(kind)
    known = {name for each in kind.__mro__ if not is_users(each) for name in vars(each)}
    for name in sorted(own.keys() - known - names_in(kind)):
        close = difflib.get_close_matches(name, known - own.keys(), n=1, cutoff=0.9)
        if cure := _ELSEWHERE.get(name) or (close and f"Did you mean {close[0]}?"):
            raise UsageError(f"Nothing would call {kind.__name__}.{name}. {cure}")


def names_in(kind: type) -> set[str]:
    """The attributes and globals that the user's own methods read."""
    return {name for member in _methods(kind).values() for name in _names(member.__code__)}


def same_shapes(before: Any, after: Any, source: str, first: str) -> Any:
    """What a hook gave as the next value of some state."""
    old, new = (jax.tree.map(np.shape, each) for each in (before, after))
    if old != new:
        raise UsageError(f"{source} gave the shapes {new}, and must keep those of {first}: {old}.")
    return after


def number_and(given: Any, source: str, second: str) -> tuple[jax.Array, Any]:
    """What a hook gave, which should be a number and one thing more."""
    if not (isinstance(given, tuple) and len(given) == 2 and np.shape(given[0]) == ()):
        raise UsageError(
            f"{source} should give one number and {second}, and gave the shapes"
            f" {jax.tree.map(np.shape, given)}."
        )
    return given


def _methods(kind: type) -> dict[str, Any]:
    return {
        name: member
        for each in filter(is_users, reversed(kind.__mro__))
        for name, member in vars(each).items()
        if inspect.isfunction(member)
    }


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()

"""Which entries of the observation the best policy's actions depend on."""

from typing import Any

import jax
import numpy as np

from covey.acting.policy import Policy
from covey.envs.probing import signs
from covey.envs.probing.signs import FEW
from covey.envs.stepping.trajectories import LARGE
from covey.experience import split_action
from covey.results.diagnosis.lab import Lab


def reliance(lab: Lab) -> dict[str, float]:
    """By entry: its share of how far the actions move as one after another is shuffled."""
    spec, policy, played = lab.spaces.spec, lab.best, lab.of(lab.greedy(lab.best).name)[:64]
    is_large = any(each.size > LARGE for each in spec.observation)
    if spec.agents or spec.entities or is_large or not played:
        return {}
    rng, length = np.random.default_rng(0), min(min(each.length for each in played), 50)
    places = range(len(spec.observation))
    if policy._is_stateful:  # [T, B, ...] for each leaf
        rows = [np.stack([x.seen[i][:length] for x in played], 1) for i in places]
    else:
        rows = [np.concatenate([x.seen[i][:-1] for x in played])[None, :4096] for i in places]

    def shuffled(x: np.ndarray) -> np.ndarray:
        return rng.permutation(x.reshape(-1, *x.shape[2:])).reshape(x.shape)

    def distance(one: Any, other: Any) -> float:
        ours, theirs = split_action(spec.action, one), split_action(spec.action, other)
        pairs = zip(ours, theirs, (np.sign, np.abs), strict=True)
        return sum(float(np.abs(size(a - b)).sum()) for a, b, size in pairs if a is not None)

    usual, found = _actions(policy, rows), {}
    columns = signs.columns(lab.spaces, played)
    for place, column in zip(spec.places("input", "goal"), columns, strict=True):
        is_listed = column.field.size <= FEW and not column.field.image
        for entry in () if column.is_mask else range(column.field.size) if is_listed else [None]:
            changed = shuffled(rows[place])
            if entry is not None:
                is_entry = np.arange(column.field.size).reshape(column.field.shape) == entry
                changed = np.where(is_entry, changed, rows[place])
            moved = distance(usual, _actions(policy, [*rows[:place], changed, *rows[place + 1 :]]))
            found[column.name if entry is None else column.entry(entry)] = moved
    total = sum(found.values())
    return {k: x / total for k, x in sorted(found.items(), key=lambda pair: -pair[1]) if total}


def _actions(policy: Policy, rows: list[np.ndarray]) -> Any:
    policy.reset()
    each = [policy._actions(row, deterministic=True) for row in zip(*rows, strict=True)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *each)

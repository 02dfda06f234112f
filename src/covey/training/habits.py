"""What a round shows of the actions that the policy takes."""

from typing import Any

import jax
import numpy as np

from covey.experience import Rollout, join_action, split_action
from covey.spec import Spec, Status

_NEAR_A_BOUND = 0.98  # within a hundredth of the range


def of_round(spec: Spec, rollout: Rollout) -> dict[str, Any]:
    """Values for `Counters`: the share of actions at a bound, and one agent's usual action."""
    valid, action = rollout.valid, rollout.action
    if not valid.any():
        return {}
    if spec.team is None:
        taken = [jax.tree.map(lambda x: x[valid], action)]
    else:
        status = rollout.observation["status"][:-1]
        acted = ((status[:, :, -1] if spec.frames > 1 else status) == Status.ACTING) & valid[
            ..., None
        ]
        ends = np.cumsum([len(group.names) for group in spec.team.groups])[:-1]
        pairs = zip(action, np.split(acted, ends, -1), strict=True)
        taken = [jax.tree.map(lambda x, rows=rows: x[rows], own) for own, rows in pairs]
    parts = [split_action(each.action, x) for each, x in zip(spec.members, taken, strict=True)]
    bounded = [
        np.abs(continuous).ravel() >= _NEAR_A_BOUND
        for each, (_, continuous) in zip(spec.members, parts, strict=True)
        if each.action.continuous and each.action.continuous.bounded and continuous.size
    ]
    found: dict[str, Any] = {"at_bound": float(np.concatenate(bounded).mean()) if bounded else None}
    if spec.team is None:
        choices, continuous = parts[0]
        usual = join_action(
            None if choices is None else np.array([np.bincount(x).argmax() for x in choices.T]),
            None if continuous is None else np.nan_to_num(continuous.mean(0)),
        )
        found["usual_action"] = [leaf.tolist() for leaf in jax.tree.leaves(usual)]
    return found

"""What an earlier format stored, brought to today's with the meaning that it had.

A new option needs an entry here with the value that gives the old behaviour. Otherwise a stored
run would get today's default.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.algorithms import registry
from covey.algorithms.agents import AgentOptions
from covey.algorithms.on_policy import OnPolicyOptions
from covey.spec import Spec
from covey.system.storage import Arrays, Stored

# Every stored config.yaml lists all the keys of its format, so these tell it from a person's file.
_ALWAYS_STORED = {"decay_steps", "learner_threads", "image_channels", "frozen", "ship", "log_every"}

_SETTINGS_AFTER_1: dict[str, Any] = {"env_index": None, "env_copies": None, "restore": "replay"}
_SETTINGS_AFTER_1 |= {"action_mask": "none", "dataset": None, "changes": []}
_SETTINGS_AFTER_1 |= {"team": {}, "self_play": False, "pool_size": None, "pool_every": None}
_SETTINGS_AFTER_1 |= {"stochastic_opponents": False}
_SETTINGS_AFTER_2: dict[str, Any] = {"format": 2, "origins": {}, "critic_only": []}
_SETTINGS_AFTER_2 |= {"vary": {}, "against": None, "limit": {}, "maximize": None, "minimize": None}
_SETTINGS_AFTER_2 |= {"entities": [], "act_on": None, "max_entities": None, "max_edges": None}
_SETTINGS_AFTER_2 |= {"entity_width": None, "entity_layers": None}
_SETTINGS_AFTER_2 |= {"isolate": False, "env_python": None, "mapped_runs": None}
_HYPERPARAMETERS_AFTER_1: dict[str, Any] = {
    "recurrent": False,
    "memory_size": None,
    "sequence_length": None,
    "choice_entropy": None,
    "preset": None,
    "critic_warmup_steps": 0,
    "atoms": 0,
    "normalize_returns": False,
    "weight_norm": False,
    "batch_norm": False,
    "actor_batch_norm": False,
    "noise_color": 0.0,
    "recency": 0.0,
    "demonstration_share": None,
    "hindsight": False,
    "hindsight_share": None,
    "diversity_bonus": 0.0,
    "imitation_weight": 0.0,
    "early_entropy_bonus": 0.0,
    "early_entropy_steps": 400_000,
    "anchor_weight": 0.0,
}


def is_stored(values: Mapping[str, Any]) -> bool:
    return values.keys() >= _ALWAYS_STORED


def settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a settings file. One that Covey did not store gets today's defaults."""
    if not is_stored(values):
        return dict(values)
    kind = registry.find(values.get("algorithm"))
    flattened = {"image_channels": "none"} if kind.multi_agent and "team" not in values else {}
    found: dict[str, Any] = _SETTINGS_AFTER_1 | _SETTINGS_AFTER_2
    found |= hyperparameters(kind, values) | flattened
    if found["format"] < 3 and found["action_mask"] == "auto":  # it was stored so if none was used
        found["action_mask"] = "none"
    return found


def completed(values: Mapping[str, Any]) -> dict[str, Any]:
    """As `settings`, without importing an algorithm of the user's, so that runs can be compared."""
    return (
        settings(values)
        if values.get("algorithm") in registry.BUILT_IN
        else _SETTINGS_AFTER_1 | _SETTINGS_AFTER_2 | dict(values)
    )


def recorded(header: Mapping[str, Any]) -> dict[str, str]:
    """A checkpoint's note of its settings. A team's images were flattened before it had sides."""
    found = header.get("settings", {})
    if found and "team" in header["spaces"] and "team" not in found:
        return found | {"image_channels": "'none'"}
    return found


def hyperparameters(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Stored ones, for an algorithm of that class."""
    later = {
        name: old for name, old in _HYPERPARAMETERS_AFTER_1.items() if name in kind.model_fields
    }
    return later | dict(values)


def state(stored: Stored, algorithm: Any, spec: Spec) -> Arrays:
    """Those of a checkpoint. Before format 3, PPO for a team had a model of its own."""
    found, renamed = arrays(stored, spec), dict[str, str]()
    if stored.format < 3 and isinstance(algorithm, OnPolicyOptions):
        renamed = {"/return_moments/": "/reward_moments/"}
        renamed |= {"state/model/actors/": "state/model/actor/"}
        renamed |= {"state/model/critics/": "state/model/critic/"}
    if stored.format < 3 and isinstance(algorithm, AgentOptions) and spec.team:
        renamed |= {"/state_encoder/": "/encoder/critic/", "/state_torso/": "/torso/critic/"}
    for old, new in renamed.items():
        found = {name.replace(old, new): array for name, array in found.items()}
    return found


def arrays(stored: Stored, spec: Spec) -> Arrays:
    """Those of a checkpoint, or of a file of the replay buffer."""
    if stored.format > 1 or not spec.team:
        return stored.arrays
    found = dict(stored.arrays)
    # Format 1 laid a team's actions end to end, as floats.
    for name in [n for n in found if n.partition("/")[0] in ("action", "actions", "earlier")]:
        joint, start = found.pop(name), 0
        for index, like in enumerate(spec.action.zeros()):
            block = joint[:, start : (start := start + like.size)]
            found[f"{name}/{index}"] = np.array(block.reshape(-1, *like.shape), like.dtype)
    return found

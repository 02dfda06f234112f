"""The command that `covey inspect` recommends, from the spaces and the cost of a step."""

import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from covey.envs.spaces import masks
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping.trajectories import Trajectory
from covey.options import words
from covey.results.settings import InspectSettings
from covey.spec import Spec
from covey.system.imports import name_of

# The seconds of learning that each spends on a step, roughly, on a CPU. An algorithm that needs
# fewer samples pays once a step of the environment costs about as much as its update.
_OFF_POLICY, _SAMPLE_EFFICIENT = 0.5e-3, 4e-3
_FEWEST_ROWS, _ORDINARY_OPTIONS = 3, 2  # of a table that is taken for entities


def recommended(
    env: str,
    settings: InspectSettings,
    spec: Spec,
    fitting: Sequence[str],
    step_seconds: float | None,
    has_goals: bool,
    sides: Sequence[Sequence[str]] = (),
) -> tuple[str, str]:
    """A command for a POSIX shell, and its reason. A JAX environment has no `step_seconds`."""
    dear = (step_seconds or 0) / (10 if spec.has_pixels else 1)  # convolutions make updates dearer
    off_policy = next((name for name in ("dqn", "sac", "maddpg") if name in fitting), None)
    on_policy, flags = "mappo" if spec.agents else "ppo", []
    reason = f"A step takes {step_seconds * 1e3:,.3g} ms" if step_seconds else "Steps are compiled"
    if spec.team and len(spec.team.groups) == 1 and len(sides) > 1:
        algorithm, flags, reason = "ippo", ["--self-play"], "Its sides have the same spaces"
    elif spec.agents and spec.has_pixels:
        algorithm, reason = "ippo", "A critic of every agent's image would be slow"
    elif off_policy and (has_goals or dear > _OFF_POLICY):
        algorithm = off_policy
        flags += ["--hindsight"] * has_goals
        reason += (
            ", and there are goals to relabel" if has_goals else ", so steps are worth replaying"
        )
        if dear > _SAMPLE_EFFICIENT and not spec.agents:
            flags += ["--preset", "sample-efficient", "--steps", "1e5"]
    else:
        algorithm = on_policy
        reason += ", so many are cheap" if off_policy else ", but replay needs bounded actions"
    actions = [group.spec.action for group in spec.team.groups] if spec.team else [spec.action]
    if any(each.continuous and not each.continuous.bounded for each in actions):
        flags += ["--distribution", "gaussian"]
    for name, value in settings:
        if value != InspectSettings.model_fields[name].default:
            flags += words(name, list(map(name_of, value)) if name == "wrapper" else value)
    return shlex.join(["covey", "train", algorithm, env, *flags]), reason


def for_entities(spaces: Spaces, played: Sequence[Trajectory]) -> dict[str, Any]:
    """The options that are lacking for its sets, or for a table with as many rows as its action."""
    spec, action, found = spaces.spec, spaces.action, dict[str, Any]()
    size = int(action.n) if isinstance(action, Discrete) else (action.shape or [0])[0]
    spare = range(1 + _ORDINARY_OPTIONS * isinstance(action, Discrete))
    if spec.agents or spec.acted:
        return found
    sets = zip(
        getattr(spaces, "sets", ()), spec.entities.sets if spec.entities else (), strict=True
    )
    for own, places in sets:
        most = max(int(flags.sum()) for each in played for flags in each.seen[places.present])
        if own.rows is None and not spaces.view.max_entities:
            found["max_entities"] = max(
                found.get("max_entities", 0), most if size - most in spare else 2 * most, 1
            )
        found |= {"act_on": own.name} if most >= _FEWEST_ROWS and size - most in spare else {}
    plain = {
        x.name: (i, x) for i, x in enumerate(spec.observation) if x.is_input and x.name != masks.KEY
    }
    for name, (_, table) in plain.items():
        rows = table.shape[0] if len(table.shape) == 2 and not table.image else 0
        if "act_on" not in found and rows >= _FEWEST_ROWS and size - rows in spare:
            flags = (
                f":{key}"
                for key, (place, field) in plain.items()
                if field.shape == (rows,)
                and all(_is_padding(x.seen[plain[name][0]], x.seen[place]) for x in played)
            )
            found |= {"entities": (*spaces.view.entities, name + next(flags, "")), "act_on": name}
    return found


def _is_padding(rows: np.ndarray, flags: np.ndarray) -> bool:
    """Whether those flags are 0 for rows that are all alike."""
    is_flags = flags.shape == rows.shape[:2] and np.isin(flags, (0, 1)).all()
    return bool(is_flags and flags.any() and len(np.unique(rows[flags == 0], axis=0)) <= 1)

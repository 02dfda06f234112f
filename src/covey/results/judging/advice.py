"""The command that `covey inspect` recommends, from the spaces and the cost of a step."""

import shlex
from collections.abc import Sequence

from covey.options import words
from covey.results.settings import InspectSettings
from covey.spec import Spec
from covey.system.imports import name_of

# The seconds of learning that each spends on a step, roughly, on a CPU. An algorithm that needs
# fewer samples pays once a step of the environment costs about as much as its update.
_OFF_POLICY, _SAMPLE_EFFICIENT = 0.5e-3, 4e-3


def recommended(
    env: str,
    settings: InspectSettings,
    spec: Spec,
    fitting: Sequence[str],
    step_seconds: float,
    has_goals: bool,
    sides: Sequence[Sequence[str]] = (),
) -> tuple[str, str]:
    """A command for a POSIX shell, and its reason."""
    dear = step_seconds / (10 if spec.has_pixels else 1)  # convolutions make each update dearer
    off_policy = next((name for name in ("dqn", "sac", "maddpg") if name in fitting), None)
    on_policy, flags = "mappo" if spec.agents else "ppo", []
    reason = f"A step takes {step_seconds * 1e3:,.3g} ms"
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

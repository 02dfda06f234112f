"""Algorithms by name. Each is imported only when asked for."""

import pkgutil
from typing import TYPE_CHECKING, Any

from covey import imports
from covey.errors import UsageError, suggestion
from covey.spec import Spec

if TYPE_CHECKING:
    from covey.algorithms.protocol import Algorithm

BUILT_IN = {
    "ppo": "covey.algorithms.ppo:PPO",
    "impala": "covey.algorithms.impala:IMPALA",
    "sac": "covey.algorithms.sac:SAC",
    "td3": "covey.algorithms.td3:TD3",
    "ddpg": "covey.algorithms.td3:DDPG",
    "dqn": "covey.algorithms.dqn:DQN",
    "apex": "covey.algorithms.apex:ApeX",
    "maddpg": "covey.algorithms.maddpg:MADDPG",
    "mappo": "covey.algorithms.mappo:MAPPO",
}


def find(name: object) -> Any:
    """The class that a name such as `ppo` or `module:Class` stands for."""
    from covey.algorithms.protocol import Algorithm  # not at the top: it brings JAX
    from covey.options import Options

    if not isinstance(name, str):
        raise UsageError(f"The algorithm should be a name, not a {type(name).__name__}.")
    if name.lower() in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[name.lower()])
    if ":" not in name:
        raise UsageError(
            f"There is no algorithm {name}.{suggestion(name, BUILT_IN)}"
            f" Choose from: {', '.join(BUILT_IN)}."
        )
    found: Any = imports.resolve(name)
    if not (isinstance(found, type) and issubclass(found, Options)):
        raise UsageError(
            f"{name} is not an algorithm, which derives from covey.parts.Options."
            f" Covey's own are: {', '.join(BUILT_IN)}."
        )
    members = [member for member in vars(Algorithm) if not member.startswith("_")]
    if missing := [m for m in members if not (hasattr(found, m) or m in found.model_fields)]:
        raise UsageError(f"{name} is not an algorithm: it has no {', '.join(missing)}.")
    return found


def name_of(algorithm: "Algorithm") -> str:
    path = imports.keep(type(algorithm))
    return next((name for name, built_in in BUILT_IN.items() if built_in == path), path)


def fitted(algorithm: "Algorithm", spec: Spec) -> "Algorithm":
    name, for_teams = type(algorithm).__name__, getattr(algorithm, "multi_agent", False)
    if spec.team and not for_teams:
        count = len(spec.team.names)
        raise UsageError(f"{name} trains one agent, and this PettingZoo environment has {count}.")
    if for_teams and not spec.team:
        raise UsageError(f"{name} trains the agents of a PettingZoo environment, and this has one.")
    return algorithm.fitted(spec)


def fitting(spec: Spec) -> list[str]:
    """The built-in algorithms that can train on these spaces."""
    names = []
    for name in BUILT_IN:
        try:
            fitted(find(name)(), spec)
        except UsageError:
            continue
        names.append(name)
    return names

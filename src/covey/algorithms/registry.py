"""Algorithms by name. Each is imported only when asked for."""

import pkgutil
from typing import TYPE_CHECKING, Any

from covey.errors import UsageError, suggestion
from covey.spec import Spec
from covey.system import imports

if TYPE_CHECKING:
    from covey.algorithms.protocol import AnAlgorithm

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
    "ippo": "covey.algorithms.mappo:IPPO",
    "qmix": "covey.algorithms.qmix:QMIX",
    "bc": "covey.algorithms.bc:BC",
    "iql": "covey.algorithms.iql:IQL",
    "td3bc": "covey.algorithms.td3bc:TD3BC",
}


def find(name: object) -> Any:
    """The class that a name such as `ppo` or `module:Class` stands for."""
    from covey.algorithms.protocol import Algorithm, AlgorithmOptions  # late, as it brings JAX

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
    if not (isinstance(found, type) and issubclass(found, AlgorithmOptions)):
        raise UsageError(
            f"{name} is not an algorithm, which derives from covey.parts.Options."
            f" Covey's own are: {', '.join(BUILT_IN)}."
        )
    members = [member for member in vars(Algorithm) if not member.startswith("_")]
    if missing := [m for m in members if not (hasattr(found, m) or m in found.model_fields)]:
        raise UsageError(f"{name} is not an algorithm: it has no {', '.join(missing)}.")
    return found


def name_of(algorithm: "AnAlgorithm") -> str:
    path = imports.keep(type(algorithm))
    return next((name for name, built_in in BUILT_IN.items() if built_in == path), path)


def resolve_defaults(algorithm: "AnAlgorithm", spec: Spec) -> "AnAlgorithm":
    """With the defaults for these spaces. Raises `UsageError` if it cannot train on them."""
    name = type(algorithm).__name__
    if spec.agents and not algorithm.multi_agent:
        count = len(spec.agents)
        raise UsageError(f"{name} trains one agent, and this environment has {count}.")
    if algorithm.multi_agent and not spec.agents:
        raise UsageError(
            f"{name} trains several agents, as of a PettingZoo environment, and this has one."
        )
    if spec.acted and not algorithm.acts_on_entities:
        raise UsageError(f"--act-on cannot apply to {name}. Use ppo, impala, dqn or sac.")
    hides = any("critic" in (f.role for f in each.observation) for each in spec.members)
    if hides and not algorithm.uses_critic_inputs:
        raise UsageError(
            f"--critic-only cannot apply to {name}, which"
            + (
                " does not declare uses_critic_inputs = True."
                if imports.is_users(type(algorithm))
                else " acts by its critic."
            )
        )
    return algorithm.fitted(spec)


def fitting(spec: Spec) -> list[str]:
    """The built-in algorithms that can train on these spaces, from their own experience."""
    names = []
    for name in BUILT_IN:
        try:
            resolve_defaults(find(name)(), spec)
        except UsageError:
            continue
        if not find(name).offline:
            names.append(name)
    return names

"""Covey turns a Gymnasium or PettingZoo environment into a trained policy.

The names in `__all__` are the public interface. Other submodules are private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from covey.errors import CoveyError, RunError, UsageError

if TYPE_CHECKING:
    from covey import cluster, parts, testing
    from covey.acting.policy import Policy
    from covey.algorithms.apex import ApeX
    from covey.algorithms.bc import BC
    from covey.algorithms.dqn import DQN
    from covey.algorithms.impala import IMPALA
    from covey.algorithms.iql import IQL
    from covey.algorithms.maddpg import MADDPG
    from covey.algorithms.mappo import IPPO, MAPPO
    from covey.algorithms.ppo import PPO
    from covey.algorithms.qmix import QMIX
    from covey.algorithms.sac import SAC
    from covey.algorithms.td3 import DDPG, TD3
    from covey.algorithms.td3bc import TD3BC
    from covey.experiments.launch import resume, train
    from covey.experiments.search import Search, tune
    from covey.results.diagnosis.diagnosing import Diagnosis, diagnose
    from covey.results.exports.exporting import export
    from covey.results.judging.evaluation import Evaluation, evaluate
    from covey.results.judging.matches import match
    from covey.results.judging.playing import play
    from covey.results.judging.recording import record
    from covey.results.logs.importing import import_logs
    from covey.results.reports.listing import list_runs
    from covey.results.reports.reporting import report
    from covey.runs.multi_seed import Runs
    from covey.runs.run import Run, load
    from covey.runs.values import QFunction, load_q, load_values

__version__ = "0.1.0"
__all__ = [
    "BC",
    "DDPG",
    "DQN",
    "IMPALA",
    "IPPO",
    "IQL",
    "MADDPG",
    "MAPPO",
    "PPO",
    "QMIX",
    "SAC",
    "TD3",
    "TD3BC",
    "ApeX",
    "CoveyError",
    "Diagnosis",
    "Evaluation",
    "Policy",
    "QFunction",
    "Run",
    "RunError",
    "Runs",
    "Search",
    "UsageError",
    "cluster",
    "diagnose",
    "evaluate",
    "export",
    "import_logs",
    "list_runs",
    "load",
    "load_q",
    "load_values",
    "match",
    "parts",
    "play",
    "record",
    "report",
    "resume",
    "testing",
    "train",
    "tune",
]

# Imported on first use, because JAX takes a second and `covey --help` does not need it.
_MODULES = {
    "BC": "algorithms.bc",
    "DDPG": "algorithms.td3",
    "DQN": "algorithms.dqn",
    "IMPALA": "algorithms.impala",
    "IQL": "algorithms.iql",
    "TD3BC": "algorithms.td3bc",
    "import_logs": "results.logs.importing",
    "ApeX": "algorithms.apex",
    "MADDPG": "algorithms.maddpg",
    "MAPPO": "algorithms.mappo",
    "IPPO": "algorithms.mappo",
    "QMIX": "algorithms.qmix",
    "PPO": "algorithms.ppo",
    "SAC": "algorithms.sac",
    "TD3": "algorithms.td3",
    "Diagnosis": "results.diagnosis.diagnosing",
    "diagnose": "results.diagnosis.diagnosing",
    "Evaluation": "results.judging.evaluation",
    "Policy": "acting.policy",
    "QFunction": "runs.values",
    "Run": "runs.run",
    "Runs": "runs.multi_seed",
    "evaluate": "results.judging.evaluation",
    "export": "results.exports.exporting",
    "Search": "experiments.search",
    "tune": "experiments.search",
    "list_runs": "results.reports.listing",
    "load": "runs.run",
    "load_q": "runs.values",
    "load_values": "runs.values",
    "match": "results.judging.matches",
    "play": "results.judging.playing",
    "record": "results.judging.recording",
    "report": "results.reports.reporting",
    "resume": "experiments.launch",
    "train": "experiments.launch",
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> Any:
        if name in ("cluster", "parts", "testing"):
            return importlib.import_module(f"covey.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'covey' has no attribute {name!r}")
        return getattr(importlib.import_module(f"covey.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

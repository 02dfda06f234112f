"""How many actors and workers a run has."""

from covey.algorithms.protocol import Algorithm
from covey.cluster.crew import Cluster
from covey.errors import UsageError
from covey.hosting.starting import cpus
from covey.runs.config import Config
from covey.runs.settings import Settings


def actors(asked: int | None, algorithm: Algorithm, available: int) -> int:
    envs = algorithm.envs
    # In arrival order any actor's rollout can stand in for another's, so all must be alike.
    alike = algorithm.data().arrival_order
    if asked is None:
        return max(n for n in range(1, min(available, envs) + 1) if not (alike and envs % n))
    if asked > envs:
        raise UsageError(f"--actors {asked} needs an environment each. Raise --envs to {asked}.")
    if alike and envs % asked:
        raise UsageError(
            f"--arrival-order needs as many environments in each of the {asked} actors."
            f" Raise --envs to {envs + -envs % asked}."
        )
    return asked


def workers(asked: int | None, actors: int, config: Config, cluster: Cluster | None) -> int:
    if cluster and asked == 0:
        raise UsageError("--workers 0 acts in this process, and --cluster elsewhere. Drop one.")
    if cluster and asked is None:
        return actors
    if asked is None:
        return local_workers(min(actors, cpus()), config.settings)
    if asked > actors:
        envs = config.algorithm.envs
        raise UsageError(
            f"--workers {asked} needs an actor each, and there are {actors}. Raise --actors"
            f"{' and --envs' if asked > envs else ''} to {asked}; both are fixed when a run starts."
        )
    return asked


def local_workers(cores: int, settings: Settings) -> int:
    """On one core it acts inline, unless a hang must be ended: that takes a process of its own."""
    return cores if cores > 1 else int(settings.env_timeout is not None)

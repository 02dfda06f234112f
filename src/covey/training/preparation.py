"""Every check and default that comes before a run's folder is touched."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from covey import imports, seeds, storage
from covey.acting.actor import Plan
from covey.acting.opponents import Opponents
from covey.algorithms import registry
from covey.algorithms.protocol import Algorithm, Progress
from covey.cluster.crew import Cluster
from covey.cluster.shipping import within_project
from covey.compilation import keep_compiled
from covey.envs import space_json
from covey.envs.probe import probe
from covey.envs.reward import RewardFunction
from covey.envs.spaces import View
from covey.errors import UsageError
from covey.hosting.packing import pack
from covey.hosting.starting import cpus, end_head_start
from covey.memory import refuse_beyond_memory
from covey.rollout import Replayed
from covey.runs.blueprint import Blueprint
from covey.runs.config import Config
from covey.runs.folder import RunFolder
from covey.runs.run import latest_checkpoint, opponents_named
from covey.runs.settings import Call, Settings
from covey.runs.snapshot import Snapshot
from covey.seeds import Purpose
from covey.spec import Spec
from covey.training import machine
from covey.training.buffering import make_buffer


class Prepared(NamedTuple):
    config: Config  # with every default resolved
    blueprint: Blueprint
    plan: Plan
    episode_limit: int | None
    workers: int
    processor: machine.Processor
    cluster: Cluster | None

    @property
    def label(self) -> str:
        return f"{registry.name_of(self.config.algorithm)} on {self.plan.train_env.name}"

    @property
    def settings_for_workers(self) -> Settings:
        return _for_workers(self.config.settings, self.cluster)


def prepare(
    config: Config,
    call: Call,
    opponents: Opponents | None = None,
    cluster: Cluster | None = None,
    seeds: int | None = None,
) -> Prepared:
    """A resumed run gives its `opponents`, as their own runs may have changed or gone.

    With `seeds`, this stands for each of so many runs, which other processes will train.
    """
    algorithm, settings = config
    for name in ("env", "wrapper", "reward"):
        refuse_unnamed(name, getattr(settings, name))
    if call.target_return is not None and settings.eval_episodes == 0:
        raise UsageError("--target-return needs evaluations, but --eval-episodes is 0.")
    keep_compiled()
    threads = 1 if seeds else machine.start_jax(settings.learner_threads)
    processor = machine.processor(call.device, settings.learner_threads or threads)

    travelling = Config(algorithm, _for_workers(settings, cluster))
    train_env, eval_env = (travelling.env_factory(evaluation=e).portable() for e in (False, True))
    view = View(settings.frame_stack or 0, settings.image_channels)
    view = view._replace(opponents=tuple(settings.opponent), frozen=settings.frozen)
    view = view._replace(network=settings.network and imports.name_of(settings.network))
    reads_state = getattr(algorithm, "reads_state", False)
    spaces, episode_limit, is_atari = probe(train_env, view, reads_state)
    if settings.screen_size and not is_atari:
        raise UsageError("--screen-size applies only to the id of an Atari game.")
    if settings.eval_env_arg:
        eval_spaces, episode_limit, _ = probe(eval_env, view)
        if difference := spaces.mismatch(eval_spaces):
            raise UsageError(f"--eval-env-arg changes the environment's spaces: {difference}.")
    if settings.reward is not None:
        RewardFunction(settings.reward)
    algorithm = _fitted(algorithm, spaces.spec)
    _refuse_too_large(algorithm, spaces.spec)
    opponents = opponents or opponents_named(settings.opponent, spaces)
    available = cluster.connected.cpus or algorithm.envs if cluster else cpus()
    if seeds:
        available = 1 if cluster else max(available // seeds, 1)
    actors = _actors(settings.actors, algorithm, available)
    workers = 1 if seeds else _workers(call.workers, actors, config, cluster)
    if seeds or cluster or not workers:
        end_head_start()

    decay_steps = settings.decay_steps or settings.steps
    resolved = {
        "decay_steps": decay_steps,
        "frame_stack": spaces.view.frames,
        "screen_size": train_env.screen_size if is_atari else settings.screen_size,
        "clip_rewards": is_atari if settings.clip_rewards is None else settings.clip_rewards,
        "eval_episodes": _eval_episodes(settings.eval_episodes, episode_limit),
        "actors": actors,
        "learner_threads": settings.learner_threads or threads,
        "log_every": settings.log_every or min(max(decay_steps // 200, 100), 50_000),
    }
    settings = settings.model_copy(update=resolved)
    plan = Plan(
        train_env,
        eval_env,
        space_json.dump(spaces),
        travelling.settings.reward,
        bool(settings.clip_rewards),
        settings.log_info,
        settings.seed,
        algorithm.envs,
        actors,
        algorithm.rollout_length,
        opponents,
        _code(registry.name_of(algorithm), view.network, cluster),
    )
    if workers:
        pack(plan)
    blueprint = Blueprint(algorithm, spaces, opponents)
    config = Config(algorithm, settings)
    return Prepared(config, blueprint, plan, episode_limit, workers, processor, cluster)


def first_snapshot(prepared: Prepared) -> Snapshot:
    algorithm, settings = prepared.config
    rng = seeds.generator(settings.seed, Purpose.NETWORKS)
    state = algorithm.init(prepared.blueprint.spaces.spec, rng)
    if settings.init_from is not None:
        state = replace(
            state, model=_inherited(state.model, settings.init_from, prepared.blueprint)
        )
    buffer = make_buffer(prepared.blueprint, settings.replay_from)
    policy = algorithm.policy(
        state, Progress(np.float32(0), warming_up=np.bool_(buffer.warming_up))
    )
    return Snapshot(state, [policy] * (algorithm.data().lag + 1), [None] * algorithm.envs, buffer)


def local_workers(cores: int, settings: Settings) -> int:
    """On one core it acts inline, unless a hang must be ended: that takes a process of its own."""
    return cores if cores > 1 else int(settings.env_timeout is not None)


def refuse_unnamed(option: str, value: Any) -> None:
    if any(map(imports.is_unnamed, value if isinstance(value, tuple) else [value])):
        raise UsageError(
            f"This run's {option} has no import path, as with a lambda or a script's own class, so"
            f" it was not stored. Pass it again, as in covey.resume(run, {option}=...), or put it"
            f" in a file and give --{option} file.py:name."
        )


def _for_workers(settings: Settings, cluster: Cluster | None) -> Settings:
    if cluster is None:
        return settings
    references = {
        "env": within_project(settings.env),
        "wrapper": tuple(map(within_project, settings.wrapper)),
        "reward": settings.reward and within_project(settings.reward),
    }
    return settings.model_copy(update=references)


def _code(algorithm: str, network: str | None, cluster: Cluster | None) -> imports.Code:
    if network:
        imports.resolve(network)
    code = imports.Code.of(algorithm, network)
    if cluster:
        code.files.update({k: str(within_project(f"{v}:"))[:-1] for k, v in code.files.items()})
    return code


def _fitted(algorithm: Algorithm, spec: Spec) -> Algorithm:
    try:
        return registry.fitted(algorithm, spec)
    except UsageError as error:
        fitting = registry.fitting(spec)
        if not fitting or registry.name_of(algorithm) in fitting:  # then an option is at fault
            raise
        raise UsageError(f"{error} These algorithms fit: {', '.join(fitting)}.") from None


def _refuse_too_large(algorithm: Algorithm, spec: Spec) -> None:
    """By the least that they take: a round as sent, joined and on the device; a batch of pairs."""
    wanted, row = algorithm.data(), spec.row_bytes * spec.frames
    rows = algorithm.envs * (algorithm.rollout_length + 1)
    cure = "Lower --envs or --rollout-length."
    refuse_beyond_memory(f"A round of {rows:,} rows", rows * row * (wanted.lag + 3), cure)
    if isinstance(wanted, Replayed):
        size = wanted.batch_size
        refuse_beyond_memory(f"A batch of {size:,} rows", 4 * size * row, "Lower --batch-size.")


def _eval_episodes(asked: int | None, episode_limit: int | None) -> int:
    """Short episodes are cheap, and each says little."""
    return min(max(1000 // (episode_limit or 1000), 5), 40) if asked is None else asked


def _actors(asked: int | None, algorithm: Algorithm, available: int) -> int:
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


def _workers(asked: int | None, actors: int, config: Config, cluster: Cluster | None) -> int:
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


def _inherited(model: Any, run: str, ours: Blueprint) -> Any:
    """The networks and statistics of another run's latest checkpoint."""
    stored = latest_checkpoint(RunFolder.existing(run))
    theirs = Blueprint.from_header(stored.header)
    if difference := theirs.spaces.mismatch(ours.spaces):
        raise UsageError(f"--init-from {run} does not fit this environment: {difference}.")
    template = theirs.algorithm.init(ours.spaces.spec, np.random.default_rng(0)).model
    if _outline(template) != _outline(model):
        old, new = (
            {"algorithm": registry.name_of(each.algorithm)} | each.algorithm.model_dump()
            for each in (theirs, ours)
        )
        differing = (f"{k}: {v}" for k, v in old.items() if k in new and new[k] != v)
        raise UsageError(
            f"--init-from {run} has other networks. Its settings differ in: {'; '.join(differing)}."
        )
    return storage.filled("state/model", model, stored.arrays)


def _outline(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [leaf.shape for leaf in leaves]

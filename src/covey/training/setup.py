"""Every check and default that comes before a run's folder is touched."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from covey.acting.actor import WorkerConfig
from covey.acting.controllers import Controller
from covey.acting.opponents import Opponents
from covey.algorithms import registry
from covey.algorithms.protocol import AnAlgorithm
from covey.algorithms.subclasses import refuse_unused_hooks
from covey.cluster.pool import Cluster
from covey.cluster.shipping import within_project
from covey.envs.remote import protocol, simulator
from covey.envs.sources import dataset_episodes, datasets, watchdog
from covey.envs.sources.logged import NO_ENV
from covey.envs.spaces import space_json
from covey.envs.stepping.reward import RewardFunction
from covey.errors import CoveyError, UsageError
from covey.experience import Goals, OffPolicy, OnPolicy
from covey.options import shown
from covey.processes.packing import pack
from covey.processes.starting import cpus, end_head_start
from covey.runs import edits
from covey.runs.config import Call, Config
from covey.runs.metadata import Metadata
from covey.runs.run import is_run, opponents_named
from covey.spec import Spec
from covey.system import compilation, imports
from covey.training import controllers, environments, held_out, refusals, resources
from covey.training.criteria import Criteria
from covey.training.environments import Environments
from covey.training.offline import Dataset

log = logging.getLogger("covey")


class Setup(NamedTuple):
    """What a call needs in order to train a run."""

    config: Config  # with every default resolved
    metadata: Metadata
    worker_config: WorkerConfig
    episode_limit: int | None
    workers: int
    processor: resources.Processor
    cluster: Cluster | None
    goals: Goals | None  # for hindsight replay
    dataset: Dataset | None  # of an offline algorithm
    first_state: np.ndarray | None  # of the environment, after a reset
    against: Controller | None = None
    teacher: Controller | None = None  # that is cloned
    held_out: Dataset | None = None  # where there is no environment
    choices: str = ""  # for the user: what the hyperparameters that were left out became

    @property
    def recorded(self) -> dict[str, str]:
        """What a checkpoint notes of the settings, to tell a later change."""
        data = {"dataset": self.dataset.description} if self.dataset else {}
        return edits.recorded(self.config) | data

    @property
    def eval_episodes(self) -> int:
        """The least of an evaluation. Short ones are cheap, and say little; so does one game."""
        least = 20 if len(self.config.team or ()) > 1 else 5
        usual = min(max(1000 // (self.episode_limit or 1000), least), 40)
        return usual if self.config.eval_episodes is None else self.config.eval_episodes

    @property
    def untrained_steps(self) -> int:
        """Up to which the policy is the one that the networks' first weights give."""
        wanted, config = self.config.algorithm.data(), self.config
        if config.init_from or config.replay_from or isinstance(wanted, OnPolicy):
            return 0
        return wanted.warmup_steps

    @property
    def scans(self) -> bool:
        """Whether its rollouts are made on the learner's device."""
        return self.worker_config.form.is_compiled and self.dataset is None

    @property
    def criteria(self) -> Criteria:
        return Criteria.of(dict(self.config))

    @property
    def judges_as_one(self) -> bool:
        """Whether several agents are allies by what was asked for, whatever their rewards say."""
        return bool(self.config.against) or not self.criteria.is_usual

    @property
    def steps_to_record(self) -> int:
        assert self.config.decay_steps is not None
        return controllers.steps_to_record(self.config.decay_steps, self.metadata.spaces.spec)

    @property
    def label(self) -> str:
        name = registry.name_of(self.config.algorithm)
        return name if self.held_out else f"{name} on {self.worker_config.train_env.name}"


def set_up(
    config: Config,
    call: Call,
    opponents: Opponents | None = None,
    cluster: Cluster | None = None,
    seeds: int | None = None,
    first_index: int = 0,
    is_new: bool = True,
) -> Setup:
    """A resumed run gives its `opponents`, as their own runs may have changed or gone.

    With `seeds`, this stands for each of so many runs, which other processes will train.
    """
    refusals.refuse_contradictions(config, call, cluster if seeds else None)
    config = environments.for_one_object(config, call, seeds)
    device = "cpu" if seeds and cluster else call.device
    if device == "cpu":
        compilation.keep_off_gpu()
    threads = 1 if seeds else resources.start_jax(config.learner_threads)
    processor = resources.processor(device, config.learner_threads or threads)

    travelling = for_workers(config, cluster)
    examined = _examined(travelling, first_index)
    found, spaces = examined.description, examined.description.spaces
    if config.mapped_runs and config.mapped_runs > 1:
        if config.dataset or not found.form.is_compiled:
            raise UsageError("--mapped-runs applies only to a JAX environment, with no --dataset.")
        devices = processor.devices if seeds else processor.devices[:1]
        processor = resources.Processor(devices, processor.cpu_threads, config.mapped_runs)
    if config.screen_size and not found.is_atari:
        raise UsageError("--screen-size applies only to the id of an Atari game.")
    if config.reward is not None:
        RewardFunction(config.reward)
    spread_over = cluster.connected.cpus if cluster and not seeds else 0
    controllers.refuse_unfit(config, spaces)
    given = config.algorithm
    if is_new and config.init_from and not is_run(config.init_from):
        given = controllers.following_clone(given, spaces.spec, config.decay_steps or config.steps)
    algorithm = _fitted(given, examined, config.vary, spread_over)
    dataset = held = None
    if config.dataset is not None:
        episodes = dataset_episodes.episodes(config.dataset, spaces, is_own=config.env == NO_ENV)
        dataset, held = (
            held_out.split(episodes) if config.env == NO_ENV else (Dataset(episodes), None)
        )
    envs = 0 if dataset else algorithm.envs  # that are stepped in training
    try:
        environments.refuse_shared_copies(examined, config, envs)
    except environments.SharingError:
        log.warning(
            "Copies of %s share a simulator, so each gets its own process, as with --isolate.",
            examined.train.name,
        )
        apart = config.model_copy(update={"isolate": True})
        return set_up(apart, call, opponents, cluster, seeds, first_index, is_new)
    refusals.refuse_unknown_size(config.algorithm, spaces)
    opponents = opponents or opponents_named(config.opponent, spaces, config.stochastic_opponents)
    available = cluster.connected.cpus or algorithm.envs if cluster else cpus()
    if seeds:
        available = 1 if cluster else max(available // seeds, 1)
    asked = found.form.actors(config.actors, examined.train, envs)
    available = 1 if examined.train.is_in_one_process else available
    actors = resources.actors(asked, algorithm, available)
    workers = 1 if seeds else _workers(config, call, examined, actors, cluster)
    if seeds or cluster or not workers:
        end_head_start()

    chosen = {"algorithm": algorithm, "actors": actors}
    chosen["learner_threads"] = config.learner_threads or threads
    config = _resolved(config, examined).model_copy(update=chosen)
    worker_config = _for_actors(config, travelling, examined, envs, opponents, cluster)
    against, teacher = controllers.of_run(travelling, examined, is_new)
    if workers:
        pack((worker_config, against, teacher))
    return Setup(
        config=config,
        metadata=Metadata(algorithm, spaces, opponents).signed(),
        worker_config=worker_config,
        episode_limit=found.episode_limit,
        workers=workers,
        processor=processor,
        cluster=cluster,
        goals=found.goals,
        dataset=dataset,
        first_state=found.first_state,
        against=against,
        teacher=teacher,
        held_out=held,
    )


def _examined(config: Config, first_index: int) -> Environments:
    """A rare crash of a simulator must neither refuse a run, nor change what its trial shows."""
    for _ in range(2):
        before = protocol.Program.crashes
        try:
            found = environments.examined(config, first_index)
            if protocol.Program.crashes == before:
                return found
        except CoveyError:
            if protocol.Program.crashes == before:
                raise
        log.warning("The simulator crashed in its trial, which begins again.")
    return environments.examined(config, first_index)


def _fitted(
    given: AnAlgorithm, examined: Environments, vary: Any, cluster_cpus: int
) -> AnAlgorithm:
    refuse_unused_hooks(type(given))
    spaces, form = examined.description.spaces, examined.description.form
    algorithm = _with_defaults(given, spaces.spec)
    if not given.offline and (
        other := environments.with_fitting_count(given, algorithm, examined, vary, cluster_cpus)
    ):
        algorithm = _with_defaults(other, spaces.spec)
    if algorithm.rollout_length < (least := form.least_rollout_length):
        raise UsageError(f"{form.kind.capitalize()} needs a --rollout-length of at least {least}.")
    wanted = algorithm.data()
    if isinstance(wanted, OffPolicy) and wanted.hindsight_share and not algorithm.reads_goals:
        raise UsageError(f"{type(given).__name__} asks for hindsight, so it needs reads_goals.")
    refusals.refuse_too_large(algorithm, spaces)
    for warning in algorithm.config_warnings():
        log.warning("%s", warning)
    return algorithm


def _workers(
    config: Config, call: Call, examined: Environments, actors: int, cluster: Cluster | None
) -> int:
    is_compiled = examined.description.form.is_compiled
    if is_compiled and (call.workers or cluster):
        raise UsageError(
            f"{examined.train.name} is a JAX environment, which steps on the learner's device. Drop"
            f" {'--cluster, or use it with --seeds' if cluster else '--workers'}."
        )
    is_here = examined.train.is_in_one_process or config.env == NO_ENV
    workers = 0 if is_here else resources.workers(call.workers, actors, config, cluster)
    workers = 0 if is_compiled else workers
    if config.env_timeout and not workers and not watchdog.can_interrupt():
        raise UsageError(
            "With no workers, --env-timeout uses a signal, so it needs the main thread and is not"
            " for Windows. Use --workers 1."
        )
    return workers


def _resolved(config: Config, examined: Environments) -> Config:
    """With values for the settings that follow from the environment and the run's length."""
    found, decay_steps = examined.description, config.decay_steps or config.steps
    view, is_atari = found.spaces.view, found.is_atari
    resolved = {
        "action_mask": config.action_mask if view.action_mask == "none" else view.action_mask,
        "decay_steps": decay_steps,
        "frame_stack": view.frames,
        "screen_size": examined.train.screen_size if is_atari else config.screen_size,
        "clip_rewards": is_atari if config.clip_rewards is None else config.clip_rewards,
        "team": examined.sides,
        **{
            name: getattr(view, name) or None
            for name in ("max_entities", "max_edges", "entity_width")
        },
        "entity_layers": view.entity_layers,
        "origins": dict(view.origins),
        "pool_size": config.pool_size or (10 if config.self_play else None),
        "pool_every": config.pool_every
        or (max(decay_steps // 50, 1) if config.self_play else None),
        "dataset": config.dataset and datasets.located(config.dataset),
        # A dataset's steps cost nothing, so they say nothing of how many evaluations are worth it.
        "eval_every": config.eval_every or (max(decay_steps // 4, 1) if config.dataset else None),
        "log_every": config.log_every or min(max(decay_steps // 200, 100), 50_000),
    }
    return config.model_copy(update=resolved)


def _for_actors(
    config: Config,
    travelling: Config,
    examined: Environments,
    envs: int,
    opponents: Opponents,
    cluster: Cluster | None,
) -> WorkerConfig:
    (train_env, eval_env, found, _), algorithm = examined, config.algorithm
    actors, wanted = config.actors or 1, algorithm.data()
    if found.form.is_vector:
        share = -(-envs // actors) or 1
        train_env, eval_env = (replace(x, share=share) for x in (train_env, eval_env))
    if config.vary:
        train_env = train_env.varying(config.vary, envs)
    return WorkerConfig(
        train_env=train_env,
        eval_env=eval_env,
        spaces=space_json.dump(found.spaces),
        reward=travelling.reward,
        clip_rewards=bool(config.clip_rewards),
        log_info=Criteria.of(dict(config)).logged(config.log_info),
        seed=config.seed,
        envs=envs,
        actors=actors,
        rollout_length=algorithm.rollout_length,
        opponents=opponents,
        code=_code(registry.name_of(algorithm), found.spaces.view.network, cluster),
        restore=found.restore,
        restores_exactly=found.restores_exactly,
        limits=algorithm.value_limits(),
        noise_color=wanted.noise_color if isinstance(wanted, OffPolicy) else 0.0,
        form=found.form,
        tasks=environments.tasks_of(eval_env, found, travelling),
    )


def choices(given: Any, resolved: AnAlgorithm) -> str:
    """Without the values that are as declared, or that only repeat the actor's."""
    fields, values = type(given).model_fields, resolved.model_dump()
    listed = ", ".join(
        f"{name} {shown(value)}"
        for name, value in values.items()
        if name not in given.model_fields_set
        and value != fields[name].default
        and not (name.startswith("critic_") and value == values.get(name.removeprefix("critic_")))
    )
    return listed and f"Defaults chosen for this run: {listed}. config.yaml has every setting."


def cluster_for(call: Call, config: Config, stack: ExitStack) -> Cluster | None:
    if call.cluster and simulator.is_foreign(config.env, simulator.LISTEN):
        log.warning(
            "The simulators connect to this process, wherever they run, so the cluster has no work."
        )
        return None
    if not call.cluster:
        return None
    return stack.enter_context(
        closing(Cluster(call.cluster, (*config.ship, *simulator.files_of(config.env))))
    )


def for_workers(config: Config, cluster: Cluster | None) -> Config:
    """With the user's files named as a cluster's nodes will find them."""
    if cluster is None:
        return config
    references: dict[str, Any] = {
        "env": config.env if simulator.is_foreign(config.env) else within_project(config.env),
        "wrapper": tuple(map(within_project, config.wrapper)),
    }
    for name in ("reward", "against", "init_from"):
        references[name] = (given := getattr(config, name)) and within_project(given)
    return config.model_copy(update=references)


def _code(algorithm: str, network: str | None, cluster: Cluster | None) -> imports.Code:
    if network:
        imports.resolve(network)
    code = imports.Code.of(algorithm, network)
    if cluster:
        code.files.update({k: str(within_project(f"{v}:"))[:-1] for k, v in code.files.items()})
    return code


def _with_defaults(algorithm: AnAlgorithm, spec: Spec) -> AnAlgorithm:
    try:
        return registry.resolve_defaults(algorithm, spec)
    except UsageError as error:
        fitting = registry.fitting(spec)
        if not fitting or registry.name_of(algorithm) in fitting:  # then an option is at fault
            raise
        raise UsageError(f"{error} These algorithms fit: {', '.join(fitting)}.") from None

"""Every check and default that comes before a run's folder is touched."""

import logging
import math
from typing import NamedTuple

from covey import imports
from covey.acting.actor import Plan
from covey.acting.opponents import Opponents
from covey.algorithms import registry
from covey.algorithms.protocol import Algorithm
from covey.cluster.crew import Cluster
from covey.cluster.shipping import within_project
from covey.envs import checks, space_json, watchdog
from covey.envs.factory import is_instance
from covey.envs.reward import RewardFunction
from covey.envs.spaces import View
from covey.errors import UsageError
from covey.hosting.packing import pack
from covey.hosting.starting import cpus, end_head_start
from covey.memory import refuse_beyond_memory
from covey.rollout import Fresh, Replayed
from covey.runs.blueprint import Blueprint
from covey.runs.config import Config
from covey.runs.run import opponents_named
from covey.runs.settings import Call, Settings
from covey.spec import Spec
from covey.training import copies, machine, staffing

_LEAST_SEQUENCE = 8  # steps of gradient through time, below which a recurrent policy is warned of

log = logging.getLogger("covey")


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
    first_index: int = 0,
) -> Prepared:
    """A resumed run gives its `opponents`, as their own runs may have changed or gone.

    With `seeds`, this stands for each of so many runs, which other processes will train.
    """
    algorithm, settings = config
    for name in ("env", "wrapper", "reward"):
        imports.refuse_unnamed(name, getattr(settings, name))
    if call.target_return is not None and settings.eval_episodes == 0:
        raise UsageError("--target-return needs evaluations, but --eval-episodes is 0.")
    settings = copies.for_one_object(settings, call, seeds)
    threads = 1 if seeds else machine.start_jax(settings.learner_threads)
    processor = machine.processor(call.device, settings.learner_threads or threads)

    travelling = Config(algorithm, _for_workers(settings, cluster))
    view = View(settings.frame_stack or 0, settings.image_channels)
    view = view._replace(opponents=tuple(settings.opponent), frozen=settings.frozen)
    view = view._replace(network=settings.network and imports.name_of(settings.network))
    environments = copies.examined(travelling, view, first_index)
    train_env, eval_env, found = environments
    spaces, episode_limit, is_atari = found.spaces, found.episode_limit, found.is_atari
    if settings.screen_size and not is_atari:
        raise UsageError("--screen-size applies only to the id of an Atari game.")
    if settings.reward is not None:
        RewardFunction(settings.reward)
    algorithm = _fitted(algorithm, spaces.spec)
    if fewer := copies.within_limit(config.algorithm, algorithm, settings.env_copies):
        algorithm = _fitted(fewer, spaces.spec)
    _refuse_too_large(algorithm, spaces.spec)
    _warn_of_short_sequences(algorithm)
    copies.refuse_one_object_for_many(environments, algorithm.envs, settings.eval_episodes != 0)
    opponents = opponents or opponents_named(settings.opponent, spaces)
    available = cluster.connected.cpus or algorithm.envs if cluster else cpus()
    if seeds:
        available = 1 if cluster else max(available // seeds, 1)
    actors = staffing.actors(settings.actors, algorithm, available)
    workers = 1 if seeds else staffing.workers(call.workers, actors, config, cluster)
    if is_instance(settings.env):
        workers = 0
    if settings.env_timeout and not workers and not watchdog.can_interrupt():
        raise UsageError(
            "With no workers, --env-timeout uses a signal, so it needs the main thread and is not"
            " for Windows. Use --workers 1."
        )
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
        found.restore,
        found.restores_exactly,
        (_limit(algorithm, "normalize_observations"), _limit(algorithm, "normalize_rewards")),
    )
    if workers:
        pack(plan)
    blueprint = Blueprint(algorithm, spaces, opponents)
    config = Config(algorithm, settings)
    return Prepared(config, blueprint, plan, episode_limit, workers, processor, cluster)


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
    """Refuse if a lower bound on the rollouts' or a batch's memory exceeds what is free.

    The compiler later tells what an update needs for its activations.
    """
    wanted, row = algorithm.data(), spec.row_bytes * spec.frames
    one_hots = 4 * sum(sum(field.choices) for field in spec.seen)
    noise = 4 * sum(getattr(spec.action, "counts", ()))  # a number for each choice
    rows = algorithm.envs * (algorithm.rollout_length + 1)
    # A round is held as it was sent, joined, and on the device. On-policy, it is encoded whole.
    needed = rows * (row * (wanted.lag + 3) + (one_hots + noise) * isinstance(wanted, Fresh))
    cure = "Lower --envs or --rollout-length."
    if one_hots > row:
        cure += f" Each observation becomes {one_hots // 4:,} numbers of one-hots; a Box has none."
    refuse_beyond_memory(f"A round of {rows:,} rows", needed, cure)
    if isinstance(wanted, Replayed):
        size, pair = wanted.batch_size, 4 * row + 2 * one_hots
        refuse_beyond_memory(f"A batch of {size:,} rows", size * pair, "Lower --batch-size.")


def _limit(algorithm: Algorithm, normalizing: str) -> float:
    """A huge value would overflow the statistics, or stay in replay and overflow a later update."""
    is_kept = getattr(algorithm, normalizing, False) or isinstance(algorithm.data(), Replayed)
    return checks.HUGE if is_kept else math.inf


def _warn_of_short_sequences(algorithm: Algorithm) -> None:
    steps = getattr(algorithm.data(), "sequence", _LEAST_SEQUENCE)
    if getattr(algorithm, "recurrent", False) and steps < _LEAST_SEQUENCE:
        log.warning(
            "The recurrent policy's gradient reaches back only %d step%s, so it will hardly learn"
            " to remember. Its sequences must divide --rollout-length, which is %d, and fit in"
            " --batch-size. Make the first a multiple of 32, and the second at least 32.",
            *(steps, "s" * (steps > 1), algorithm.rollout_length),
        )


def _eval_episodes(asked: int | None, episode_limit: int | None) -> int:
    """Short episodes are cheap, and each says little."""
    return min(max(1000 // (episode_limit or 1000), 5), 40) if asked is None else asked

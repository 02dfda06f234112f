"""What a run begins with: new networks and an empty buffer, or those of another run."""

import functools
import logging
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from covey import seeds
from covey.algorithms import hyperparameters as hp
from covey.algorithms import registry, rewards
from covey.algorithms.protocol import Progress
from covey.buffers import parl, segments
from covey.buffers.protocol import Buffer
from covey.buffers.queue import Queue
from covey.buffers.replay import Replay
from covey.buffers.ring import Columns, rows_of
from covey.envs.sources import dataset_episodes, datasets
from covey.envs.spaces.translation import View
from covey.errors import UsageError
from covey.experience import HIDDEN_STATE, OffPolicy, OnPolicy, from_origins
from covey.networks.mlp import TooLargeError
from covey.options import Mark, flag, marked
from covey.runs import migrations
from covey.runs.folder import RunFolder, step_files
from covey.runs.metadata import Metadata
from covey.runs.run import is_run, latest_checkpoint, stored_policy
from covey.runs.settings import Config
from covey.runs.train_state import Counters, TrainState
from covey.seeds import Purpose
from covey.system import storage
from covey.training import self_play
from covey.training.refusals import largest_field
from covey.training.setup import Setup

_DEMONSTRATION_SHARE = 0.5  # Ball et al. 2023
_STACKED = (
    "frame_stack",
    "image_channels",
)  # a clone's networks may fit with other values of these

log = logging.getLogger("covey")


def with_source_defaults(config: Config) -> Config:
    """With the defaults for what a new run starts from. A resume does not need those to exist."""
    algorithm: Any = config.algorithm
    is_open = dict(algorithm).get("demonstration_share", 0) is None
    if is_open and config.replay_from is not None and datasets.is_dataset(config.replay_from):
        algorithm = algorithm.model_copy(update={"demonstration_share": _DEMONSTRATION_SHARE})
    if config.init_from is not None and not is_run(config.init_from):
        config = config.preferring(against=config.init_from if config.eval_episodes != 0 else None)
    elif config.init_from is not None:
        theirs = Metadata.from_header(_source(config.init_from).header)
        view = theirs.spaces.view  # its statistics are of that format, and count from those origins
        config = config.preferring(
            format=view.format, origins=dict(view.origins), **_settings_of(view)
        )
        algorithm = theirs.algorithm.following(algorithm, theirs.spaces.spec)
        if theirs.algorithm.is_clone or isinstance(theirs.algorithm, type(algorithm)):
            algorithm = _shaped_like(algorithm, theirs.algorithm.model_dump())
        if theirs.spaces.spec.agents:  # its networks are shared as they were
            config = config.preferring(self_play=view.self_play and not config.opponent)
            config = config.preferring(
                team={f"side_{i}": side for i, side in enumerate(view.sides)} or None
            )
    return config.model_copy(update={"algorithm": algorithm})


def _settings_of(view: View) -> dict[str, Any]:
    found: dict[str, Any] = {"frame_stack": view.frames, "image_channels": view.channels}
    found["network"] = view.network
    found["critic_only"] = view.critic_only
    if view.entity_width:
        found |= {
            name: getattr(view, name)
            for name in ("entities", "act_on", "entity_width", "entity_layers")
        }
    if view.ordinary_options and not view.entities:  # nothing else says which options those are
        found["max_entities"] = view.max_entities
    return found if view.action_mask == "none" else found | {"action_mask": view.action_mask}


def _shaped_like(algorithm: Any, theirs: dict[str, Any]) -> Any:
    """With their networks, unless others were asked for, which `_inherited` then refuses."""
    ours = algorithm.model_dump()
    shared = {name: theirs[name] for name in hp.marked(algorithm, Mark.SHAPING) if name in theirs}
    if any(ours[name] != shared[name] for name in shared.keys() & algorithm.model_fields_set):
        return algorithm
    return algorithm.preferring(**shared)


def initial_state(setup: Setup) -> TrainState:
    algorithm, config = setup.config.algorithm, setup.config
    rng = seeds.generator(config.seed, Purpose.NETWORKS)
    spaces = setup.metadata.spaces
    try:
        state = algorithm.init(spaces.spec, rng)
    except TooLargeError as error:
        raise UsageError(f"{error} {largest_field(spaces)}") from None
    buffer, wanted = make_buffer(setup), algorithm.data()
    counters = Counters(unmet=list(config.limit))
    if config.init_from is not None and is_run(config.init_from):
        first, header = state, _source(config.init_from).header
        then, known = header.get("settings", {}), header.get("ledger", {}).get("multipliers", {})
        model = _inherited(state, config.init_from, setup.metadata)
        state = algorithm.warm_started(replace(state, model=model))
        counters = replace(counters, multipliers={k: known[k] for k in config.limit if k in known})
        if any(
            then.get(name) != setup.recorded[name] for name in marked(Config, Mark.LEARNED_FROM)
        ):
            state = rewards.forgotten(state, first)
    elif config.init_from is not None:
        _refuse_unclonable(setup.metadata, state.model)
        counters = replace(counters, to_record=setup.steps_to_record)
    elif dict(algorithm).get("anchor_weight"):
        raise UsageError("--anchor-weight applies only with --init-from.")
    if config.replay_from is not None:
        if not isinstance(buffer, Replay):
            raise UsageError(
                "--replay-from needs an algorithm that learns from replay, such as sac."
            )
        _preload(buffer, config.replay_from, setup)
        state = having_seen(
            buffer, setup.metadata, state, f"--replay-from {config.replay_from} has"
        )
    elif isinstance(wanted, OffPolicy) and wanted.demonstration_share:
        raise UsageError("--demonstration-share applies only with --replay-from.")
    policy = algorithm.policy(
        state, Progress(np.float32(0), warming_up=np.bool_(buffer.warming_up))
    )
    policies = [policy] * (wanted.lag + 1)
    first = TrainState(
        state, policies, [None] * algorithm.envs, buffer, counters=counters, settings=setup.recorded
    )
    if config.init_from:
        first = first.with_counters(evaluation_due=1)  # so that the best is never worse than this
    return self_play.started(first) if config.self_play else first


def make_buffer(setup: Setup) -> Buffer:
    algorithm, spec = setup.metadata.algorithm, setup.metadata.spaces.spec
    wanted = algorithm.data()
    if isinstance(wanted, OnPolicy):
        return Queue(wanted)
    # Hindsight calls the environment's own reward function, on the host.
    is_there = setup.scans and not setup.goals
    device = setup.processor.room_for(wanted.capacity * spec.row_bytes) if is_there else None
    return Replay(wanted, spec, algorithm.envs, algorithm.rollout_length, setup.goals, device)


def _preload(replay: Replay, source: str, setup: Setup) -> None:
    ours = setup.metadata
    path, wanted = Path(source).expanduser(), ours.algorithm.data()
    assert isinstance(wanted, OffPolicy)
    if wanted.demonstration_share and wanted.batch_size < 2 * wanted.sequence:
        raise UsageError(
            f"To share with demonstrations, --batch-size must be at least {2 * wanted.sequence}."
        )
    capacity = sys.maxsize if wanted.demonstration_share else wanted.capacity
    if datasets.is_dataset(source):
        rows = _rows_of_dataset(source, setup, capacity)
    elif not path.exists():
        raise UsageError(f"--replay-from {path} does not exist.")
    elif path.is_dir():
        rows = _rows_of_run(RunFolder.existing(path), setup, capacity)
    else:
        rows = parl.read(path, ours.spaces.spec, capacity)
    if not replay.preload(rows) and wanted.demonstration_share:
        raise UsageError(f"--replay-from {path} holds no transitions.")
    if replay.ring.end >= wanted.capacity:
        log.warning("%s fills --replay-capacity, so only its newest rows are kept.", path)


def _rows_of_dataset(name: str, setup: Setup, capacity: int) -> Iterator[Columns]:
    if setup.config.reward is not None:
        raise UsageError(
            f"--reward cannot apply to {name}, whose rewards would be learned from as they were"
            " recorded. Change the rewards in a --wrapper, and record with that too."
        )
    for episode in dataset_episodes.episodes(name, setup.metadata.spaces):
        if setup.config.clip_rewards:
            episode = episode._replace(reward=episode.reward.clip(-1, 1))
        rows = rows_of(episode, episode.last, None)
        for start in range(0, len(episode.last), capacity):
            yield {key: column[start : start + capacity] for key, column in rows.items()}


def _rows_of_run(folder: RunFolder, setup: Setup, capacity: int) -> Iterator[Columns]:
    header, ours = latest_checkpoint(folder).header, setup.metadata
    for name in ("reward", "clip_rewards"):
        if (then := header.get("settings", setup.recorded)[name]) != setup.recorded[name]:
            raise UsageError(
                f"--replay-from {folder.path} holds the rewards of {name} {then}, and this run has"
                f" {setup.recorded[name]}. Give it the same, or take only its networks with"
                " --init-from."
            )
    theirs = Metadata.from_header(header).spaces
    if theirs.spec.names != ours.spaces.spec.names and not theirs.mismatch(ours.spaces):
        raise UsageError(
            f"--replay-from {folder.path} needs --action-mask {theirs.view.action_mask}."
        )
    if difference := theirs.mismatch(ours.spaces):
        raise UsageError(
            f"--replay-from {folder.path} does not fit this environment: {difference}."
        )
    if theirs.spec.entities and theirs.spec.observation != ours.spaces.spec.observation:
        raise UsageError(
            f"--replay-from {folder.path} has room for other numbers of entities or edges. Both"
            " runs need the same --max-entities and --max-edges."
        )
    if missing := [key for key in ours.spaces.spec.signals if key not in theirs.spec.signals]:
        raise UsageError(
            f"--replay-from {folder.path} holds no info[{missing[0]!r}] to learn from."
        )
    saved = header["buffer"]
    if not saved.get("segments"):
        raise UsageError(
            f"{folder.path} has stored no replay. It is a run of {header['algorithm']}."
        )
    oldest = max(saved["oldest"], saved["end"] - capacity)
    upgrade = functools.partial(migrations.arrays, spec=theirs.spec)
    rows = segments.read(folder.replay, saved["segments"], oldest, upgrade)
    # Another network's hidden states mean nothing to this one.
    return ({name: x for name, x in each.items() if name != HIDDEN_STATE} for each in rows)


def having_seen(replay: Replay, ours: Metadata, state: Any, source: str) -> Any:
    """The state, with its statistics moved by stored experience as by the actors' own."""
    observe, before = jax.jit(lambda *given: ours.algorithm.observe(*given)), jax.tree.leaves(state)
    for rollout in replay.as_rollouts():
        state = observe(state, from_origins(ours.spaces.spec.origins, rollout))
    state = jax.device_get(state)
    pairs = zip(before, jax.tree.leaves(state), strict=True)
    if any(np.isfinite(old).all() and not np.isfinite(new).all() for old, new in pairs):
        raise UsageError(f"{source} values so large that statistics overflow.")
    return state


def _inherited(state: Any, run: str, ours: Metadata) -> Any:
    """The networks and statistics of another run's latest checkpoint, or else of its policy."""
    stored, model = _source(run), state.model
    theirs = Metadata.from_header(stored.header)
    if difference := theirs.spaces.mismatch(ours.spaces):
        cure = " Train it on its dataset again, with this environment named."
        raise UsageError(
            f"--init-from {run} does not fit this environment: {difference}."
            + cure * bool(theirs.spaces.view.columns)
        )
    if set(then := theirs.spaces.view.critic_only) != set(ours.spaces.view.critic_only):
        flags = " ".join(f"--critic-only {key}" for key in then) or "no --critic-only"
        raise UsageError(f"--init-from {run} was trained with {flags}, and needs the same.")
    template = theirs.algorithm.init(ours.spaces.spec, np.random.default_rng(0)).model
    is_clone = theirs.algorithm.is_clone and not ours.algorithm.is_clone
    given = _with_clone(ours, model, template) if is_clone else template
    if _outline(given) != _outline(model):
        old, new = (
            {"algorithm": registry.name_of(each.algorithm)} | each.algorithm.model_dump()
            for each in (theirs, ours)
        )
        differing = (f"{k}: {v}" for k, v in old.items() if k in new and new[k] != v)
        raise UsageError(
            f"--init-from {run} has other networks. Its settings differ in: {'; '.join(differing)}."
        )
    if is_clone:  # its policy is its whole model
        views = [
            _settings_of(each.spaces.view._replace(action_mask="none")) for each in (theirs, ours)
        ]
        if needed := [
            f"{flag(k)} {v}" for k, v in views[0].items() if k in _STACKED and v != views[1][k]
        ]:
            raise UsageError(f"--init-from {run} needs {' '.join(needed)}.")
        like = theirs._replace(spaces=ours.spaces).templates()[1]  # with this run's action mask
        network = storage.filled("policy", like, stored.arrays)
        head: Any = network.head
        encoder: Any = network.encoder
        clone = replace(template, encoder=encoder, torso=network.torso, actor=head.actor)
        return with_clone(ours, model, clone)
    policy = ours.expecting(theirs).policy_of(state)
    if "ledger" in stored.header:
        return storage.filled("state/model", model, theirs.arrays(stored))
    log.warning("--init-from %s gives only a policy, so any critics start afresh.", run)
    # A policy is made of the model's very arrays, which a target network shares at first.
    trained = jax.tree.leaves(storage.filled("policy", policy, stored.arrays))
    found = dict(zip(map(id, jax.tree.leaves(policy)), trained, strict=True))
    return jax.tree.map(lambda leaf: found.get(id(leaf), leaf), model)


def cloning_for(ours: Metadata) -> Any:
    """Behaviour cloning with that algorithm's networks."""
    kind, given = registry.find("bc"), ours.algorithm.model_dump()
    shared = {name: given[name] for name in marked(kind, Mark.SHAPING) if name in given}
    return registry.resolve_defaults(kind(**shared), ours.spaces.spec)


def with_clone(ours: Metadata, model: Any, clone: Any) -> Any:
    """The clone was fitted to its statistics, and would act otherwise as soon as they moved."""
    return _with_clone(ours, model, replace(clone, encoder=clone.encoder.frozen()))


def _refuse_unclonable(ours: Metadata, model: Any) -> None:
    clone = cloning_for(ours).init(ours.spaces.spec, np.random.default_rng(0)).model
    if _outline(_with_clone(ours, model, clone)) != _outline(model):
        raise UsageError(
            f"{type(ours.algorithm).__name__} has an actor that a controller's clone does not fit."
            " Use the usual one, or clone with a subclass of BC and start from that run."
        )


def _with_clone(ours: Metadata, model: Any, clone: Any) -> Any:
    """What only critics see is not the clone's affair."""
    if ours.spaces.spec.places("critic"):
        encoder = replace(clone.encoder, critic=model.encoder.critic)
        clone = replace(
            clone, encoder=encoder, torso=replace(clone.torso, critic=model.torso.critic)
        )
    return ours.algorithm.with_clone(model, clone)


def _source(run: str) -> storage.Stored:
    if Path(run).is_file():
        return stored_policy(run, "best")
    folder = RunFolder.existing(run)
    try:
        stored = latest_checkpoint(folder)
        if not all(
            np.isfinite(a).all() for n, a in stored.arrays.items() if n.startswith("policy/")
        ):
            raise storage.DamagedError(
                f"The latest checkpoint of {run} has NaN or infinite values."
            )
    except UsageError:
        policies = [*step_files(folder.policies).values(), *[folder.best] * folder.best.exists()]
        if not policies:
            raise
        return storage.read(policies[-1])
    return stored


def _outline(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [leaf.shape for leaf in leaves]

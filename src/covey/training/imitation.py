"""`--init-from` a controller: record it, clone it, and start the algorithm from that clone.

The recorded steps count as the run's. A checkpoint keeps them until the clone has been made.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from covey import seeds
from covey.acting.demonstration import ASKED, end_to_end
from covey.algorithms.protocol import Progress
from covey.buffers.queue import Queue
from covey.buffers.replay import Replay
from covey.envs.spaces import masks
from covey.envs.stepping.episodes import EVALUATION_CAP, added, tally
from covey.experience import join_action, split_action
from covey.runs.train_state import TrainState
from covey.seeds import Purpose
from covey.training import warm_start
from covey.training.arena import Arena
from covey.training.learner import Learner
from covey.training.offline import Dataset
from covey.training.setup import Setup

_BATCHES = 8  # in which it is recorded, between which a checkpoint may be written
_ROUNDS = 96  # of cloning
# The share of choices that are cloned as if made at random. A clone that is certain of every choice
# would never try another, and would get no gradient.
_SMOOTHING = 0.05


def recorded(setup: Setup, state: TrainState, arena: Arena) -> TrainState:
    """With one more batch of episodes. Their number does not depend on the workers."""
    counters, wanted = state.counters, setup.steps_to_record
    done = 0 if state.shown is None else int(state.shown.first.sum())
    length = counters.steps / done if done else setup.episode_limit or wanted
    count = max(int(wanted / _BATCHES / length), 2 if done else 1)
    count = min(count, math.ceil(counters.to_record / length))
    first = seeds.first_episode_seed(setup.config.seed, Purpose.DEMONSTRATIONS) + done
    most = min(wanted, setup.episode_limit or EVALUATION_CAP)
    episodes = arena.recorded(
        state, range(first, first + count), controller=setup.teacher, most_steps=most
    )
    parts: list[Any] = [state.shown] * bool(done) + [each.rollout for each in episodes]
    steps = sum(each.length for each in episodes)
    return replace(state, shown=end_to_end(parts)).with_counters(
        steps=counters.steps + steps,
        to_record=max(counters.to_record - steps, 0),
        episodes=added(counters.episodes, tally([each for each in episodes if not each.capped])),
    )


def started_from(model: Any, setup: Setup, state: TrainState) -> TrainState:
    """With that `clone` for its policy, and the recorded steps in any replay buffer."""
    assert state.shown is not None
    metadata, algorithm, own = (
        setup.metadata,
        setup.config.algorithm,
        jax.device_get(state.algorithm),
    )
    own = algorithm.warm_started(
        replace(own, model=warm_start.with_clone(metadata, own.model, model))
    )
    if isinstance(state.buffer, Replay):
        state.buffer.add_episodes(state.shown._replace(extras={}, env=np.zeros(1, np.int32)))
        own = warm_start.having_seen(state.buffer, metadata, own, "The controller's episodes have")
    policy = algorithm.policy(own, Progress(np.float32(0), np.float32(state.counters.steps)))
    return replace(state, algorithm=own, policies=[policy] * len(state.policies), shown=None)


def clone(setup: Setup, state: TrainState) -> Any:
    """The model that behaviour cloning makes of the recorded steps."""
    assert state.shown is not None
    shown = state.shown._replace(action=state.shown.extras[ASKED], extras={})
    spaces, cloning = setup.metadata.spaces, warm_start.cloning_for(setup.metadata)
    learner, queue = Learner(cloning, setup.processor, spaces.spec), Queue(cloning.data())
    rng = seeds.generator(setup.config.seed, Purpose.DEMONSTRATIONS, 0, 0)
    own, dataset = learner.placed(cloning.init(spaces.spec, rng)), Dataset([shown])
    starts, length = rng.integers(dataset.size, size=cloning.envs), cloning.rollout_length
    kind = spaces.spec.action
    for round_ in range(_ROUNDS):
        rollout = dataset.rollout(starts + round_ * length, length, spaces.view.frames)
        choices, continuous = split_action(kind, rollout.action)
        if choices is not None:
            mask = spaces.masks(rollout.observation.map(lambda x: x[:-1]), spaces.view.frames)
            drawn, _ = split_action(kind, masks.random_action(kind, mask, rng, length, len(starts)))
            choices = np.where(rng.random(choices.shape) < _SMOOTHING, drawn, choices)
        queue.add(rollout := rollout._replace(action=join_action(choices, continuous)))
        for batches in queue.batches(rng):
            own, outcome = learner.update(own, batches, rng, Progress(np.float32(round_ / _ROUNDS)))
        own, _, _ = learner.concluded(own, rollout, outcome, Progress(np.float32(0)))
    return jax.device_get(own.model)

"""Workers that come and go at any moment."""

import random

import numpy as np
import pytest

from covey.acting.collector import WorkerCollector
from covey.acting.worker import Evaluate, InlinePool
from covey.processes.pool import Joined, Lost

import harness


class Fickle:
    """Inline workers that answer in any order. It starts with none, and at times has none left."""

    def __init__(self, worker_config, seed):
        self.worker_config, self.rng, self.workers, self.events = (
            worker_config,
            random.Random(seed),
            [],
            set(),
        )

    def receive(self):
        busy = [worker for worker in self.workers if worker._requests]
        if not self.workers or self.rng.random() < 0.08:
            self.workers.append(InlinePool(self.worker_config))
            return self.workers[-1], Joined()
        if self.rng.random() < 0.08:
            return self.workers.pop(self.rng.randrange(len(self.workers))), Lost("", crashed=False)
        worker = self.rng.choice(busy)
        self.events.add(type(worker._requests[0][0]).__name__)
        return worker.receive()


def rounds(setup, train_state, pool):
    collector, found = WorkerCollector(setup.worker_config, pool, arrival_order=False), []
    for round_ in range(12):
        collector.request(round_, train_state.policies)
        rollout = collector.collect().rollout
        (episodes,) = collector.evaluate(train_state.policies[0], [Evaluate(range(2))]).episodes()
        scores = [episode.total_reward for episode in episodes]
        found.append((rollout.observation, rollout.action, scores))
    return found


@pytest.mark.parametrize("lag", [0, 2])
def test_joins_and_losses_change_no_rollout(lag):
    setup, train_state = harness.started("CartPole-v1", "impala", lag=lag, actors=4, frame_stack=2)
    calm, events = rounds(setup, train_state, InlinePool(setup.worker_config)), set()
    for seed in range(5):
        pool = Fickle(setup.worker_config, seed)
        np.testing.assert_equal(rounds(setup, train_state, pool), calm)
        events |= pool.events
    assert events == {"Collect", "Evaluate", "Dismiss"}

"""Workers that come and go at any moment."""

import random

import numpy as np
import pytest

from covey.acting.inline import Inline
from covey.acting.pool import Pool
from covey.hosting.crew import Joined, Lost

import harness


class Fickle:
    """Inline workers that answer in any order. It starts with none, and at times has none left."""

    def __init__(self, plan, seed):
        self.plan, self.rng, self.workers, self.events = plan, random.Random(seed), [], set()

    def receive(self):
        busy = [worker for worker in self.workers if worker._requests]
        if not self.workers or self.rng.random() < 0.08:
            self.workers.append(Inline(self.plan))
            return self.workers[-1], Joined()
        if self.rng.random() < 0.08:
            return self.workers.pop(self.rng.randrange(len(self.workers))), Lost("", crashed=False)
        worker = self.rng.choice(busy)
        self.events.add(type(worker._requests[0].task).__name__)
        return worker.receive()


def rounds(prepared, snapshot, crew):
    pool, found = Pool(prepared.plan, crew, [None] * 4, arrival_order=False), []
    for round_ in range(12):
        pool.request(round_, snapshot.policies)
        rollout = pool.collect().rollout
        scores = [e.total_reward for e in pool.evaluate(snapshot.policies[0], range(2))]
        found.append((rollout.observation, rollout.action, scores))
    return found


@pytest.mark.parametrize("lag", [0, 2])
def test_joins_and_losses_change_no_rollout(lag):
    prepared, snapshot = harness.started("CartPole-v1", "impala", lag=lag, actors=4, frame_stack=2)
    calm, events = rounds(prepared, snapshot, Inline(prepared.plan)), set()
    for seed in range(5):
        crew = Fickle(prepared.plan, seed)
        np.testing.assert_equal(rounds(prepared, snapshot, crew), calm)
        events |= crew.events
    assert events == {"Collect", "Evaluate", "Dismiss"}

"""Actors that run ahead of the learner, in order or not."""

import time

import jax
import numpy as np
import pytest

import covey
from covey.acting.collector import WorkerCollector
from covey.acting.weight_sync import WeightReceiver, WeightSender, sharing
from covey.acting.worker import InlinePool
from covey.processes.pool import LocalPool

import harness
import probes


class Uneven:
    """Two inline workers. The second answers once for every `slowness` replies of the first."""

    def __init__(self, worker_config, slowness):
        self.workers, self.slowness, self.replies = (
            [InlinePool(worker_config), InlinePool(worker_config)],
            slowness,
            0,
        )

    def receive(self):
        self.replies += 1
        quick, slow = self.workers
        due = self.replies % (self.slowness + 1) == 0
        return (slow if due or not quick._requests else quick).receive()


def test_only_the_arrays_that_changed_travel():
    _, train_state = harness.started("CartPole-v1", "dqn")
    first, sender, receiver = train_state.policies[0], WeightSender(), WeightReceiver()
    receiver.open(sender.parcel(None, first).value)
    equal = sharing(jax.tree.map(np.copy, first), first)
    assert sender.parcel(first, equal) is None
    cooler = sharing(jax.tree.map(lambda x: np.copy(x) if x.ndim else x / 2, first), equal)
    parcel = sender.parcel(equal, cooler)
    assert (parcel.value.whole, list(parcel.value.changes.values())) == (None, [0.5])
    assert sender.parcel(first, cooler) is parcel  # so it is pickled once for all workers
    receiver.open(parcel.value)
    np.testing.assert_equal(jax.tree.leaves(receiver.network), jax.tree.leaves(cooler))


def rounds_of(slowness, count):
    options = {"arrival_order": True, "frame_stack": 2, "replay_capacity": 5000, "n_step": 1}
    setup, train_state = harness.started(probes.Counting, "apex", **options)
    collector = WorkerCollector(
        setup.worker_config, Uneven(setup.worker_config, slowness), arrival_order=True
    )
    for round_ in range(count):
        collector.request(round_, train_state.policies)
        yield collector.collect(), train_state.buffer


def test_in_arrival_order_a_quick_actor_gives_more_and_replay_links_its_rollouts():
    envs, steps = [], 0
    for round_, replay in rounds_of(slowness=3, count=12):
        replay.add(round_.rollout)
        envs += round_.rollout.env.tolist()
        steps += round_.rollout.valid.sum()
    assert np.bincount(envs).tolist() == [18, 18, 6, 6]
    ids = np.flatnonzero(replay.ring.begins_transition(np.arange(replay.ring.end)))
    batch = replay.transitions(ids, 1, 0.9)
    assert len(ids) == steps
    here, there = batch.observation[0], batch.next_observation[0]
    np.testing.assert_array_equal(there, np.stack([here[:, 1], here[:, 1] + [0, 1]], axis=1))


def test_in_arrival_order_the_lag_stays_bounded(monkeypatch):
    monkeypatch.setattr("covey.acting.collector.MAX_LAG", 5)
    lags = [round_.lag for round_, _ in rounds_of(slowness=1000, count=20)]
    assert 3 < max(lags) <= 6


def test_arrival_order_needs_actors_of_one_size():
    with pytest.raises(covey.UsageError, match="Raise --envs to 6"):
        harness.train("CartPole-v1", "run", "impala", arrival_order=True, actors=3)


@pytest.mark.slow
def test_actors_run_ahead_of_a_slow_learner_by_the_lag_and_no_further():
    env_arg = {"shape": (200, 200, 3)}  # a rollout is far larger than a pipe
    setup, train_state = harness.started(probes.Spot, "impala", lag=2, actors=1, env_arg=env_arg)
    pool = LocalPool("covey.acting.worker", setup.worker_config, 1)
    try:
        collector = WorkerCollector(setup.worker_config, pool, arrival_order=False)
        for round_ in range(3):
            collector.request(round_, train_state.policies)
            harness.wait_until(lambda: pool._inbox.qsize() == 3)
            time.sleep(0.2)
            assert pool._inbox.qsize() == 3
            collector.collect()
    finally:
        pool.close()


@pytest.mark.slow
def test_a_recurrent_impala_is_the_same_on_workers_after_a_death_and_a_resume(tmp_path):
    options = {"recurrent": True, "frame_stack": 2, "lag": 2, "steps": 600, "log_every": 1}
    options |= {"eval_every": 200, "decay_steps": 600}
    inline = harness.train(probes.Troubled, "inline", "impala", **options)
    fault = {"fault": "kill", "at": 45, "once": tmp_path / "died"}
    stop = {"callback": lambda record, run: record["step"] < 300, "env_arg": fault}
    assert harness.train(probes.Troubled, "run", "impala", workers=2, **options | stop).steps < 600
    assert (tmp_path / "died").exists()
    run = harness.resume("run")
    assert harness.weights(run) == harness.weights(inline)
    assert harness.records(run) == harness.records(inline)


@pytest.mark.slow
def test_an_impala_in_arrival_order_learns_on_workers_and_resumes():
    options = {"arrival_order": True, "learning_rate": 0.01, "workers": 2, "steps": 1000}
    run = harness.resume(harness.train(probes.Delayed, "run", "impala", **options), steps=2000)
    assert covey.evaluate(run).mean == 1

"""The defaults look further along an episode once its length is seen to depend on the actions."""

import functools

import numpy as np
import pytest

import covey
import covey.parts
from covey.algorithms.protocol import Progress
from covey.buffers.replay import Replay
from covey.buffers.ring import rows_of
from covey.spec import Choices, Field, Spec

import harness

SPEC = Spec((Field((1,), "float32"),), Choices((2,)))
ACTIONS = np.zeros((7, 1, 1), np.int32)


def having_seen(algorithm, terminal):
    rollout = harness.rollout_of([1, 2, 4, 3, 5, 1, 2], terminal=terminal, action=ACTIONS)
    return algorithm.observe(algorithm.init(SPEC, np.random.default_rng(0)), rollout), rollout


@pytest.mark.parametrize(("terminal", "lambda_"), [([], 0.8), ([3, 7], 0.8), ([2, 7], 0.95)])
def test_ppos_trace_is_long_only_where_episodes_terminate_at_different_lengths(terminal, lambda_):
    def advantages(**given):
        ppo = covey.PPO(envs=1, rollout_length=7, batch_size=7, **given).fitted(SPEC)
        return ppo.prepare(*having_seen(ppo, terminal), Progress(np.float32(1))).targets.advantage

    np.testing.assert_allclose(advantages(), advantages(gae_lambda=lambda_), rtol=1e-5)


@pytest.mark.parametrize(
    ("given", "terminal", "n_step"),
    [({}, [], 1), ({}, [3, 7], 1), ({}, [2, 7], 5), ({"n_step": 2}, [2, 7], 2)],
)
def test_so_is_the_sum_of_rewards_in_replay(given, terminal, n_step):
    dqn = covey.DQN(envs=1, **given).fitted(SPEC)
    assert dqn.data_at(having_seen(dqn, terminal)[0]).n_step == n_step


def test_a_subclass_that_reads_the_option_gets_a_number():
    class Reading(covey.DQN):
        def target(self, batch, q_next, q_next_online):
            return batch.reward + self.gamma**self.n_step * q_next.max(-1)

    class Asking(covey.DQN):
        def data(self):
            return covey.parts.OffPolicy(100, 4, 1, 0, 2, 0.9, 0)

    class Other(covey.DQN):
        pass

    assert [kind().fitted(SPEC).n_step for kind in (Reading, Asking, Other)] == [1, 1, "auto"]


def test_an_episode_whose_start_was_evicted_does_not_seem_short():
    dqn = covey.DQN(envs=1).fitted(SPEC)
    replay = Replay(dqn.data()._replace(capacity=10), SPEC, 1, 7)
    rollout = harness.rollout_of([1] * 7, terminal=[3, 7], action=ACTIONS)
    replay.preload([rows_of(rollout, rollout.last, None)] * 2)
    first = dqn.init(SPEC, np.random.default_rng(0))
    state = functools.reduce(dqn.observe, replay.as_rollouts(), first)
    assert dqn.data_at(state).n_step == 1


def test_a_run_turns_to_longer_sums_and_a_resume_goes_on_with_them(monkeypatch):
    lengths, usual = [], Replay.transitions
    monkeypatch.setattr(
        Replay, "transitions", lambda *given: lengths.append(given[2]) or usual(*given)
    )
    options = {"eval_episodes": 0, "decay_steps": 256, "warmup_steps": 0}
    harness.train("CartPole-v1", "whole", "dqn", **options)
    assert (lengths[1], lengths[-1]) == (1, 5)
    harness.train("CartPole-v1", "parted", "dqn", **options | {"steps": 192})
    harness.resume("parted", steps=256)
    assert harness.weights("parted") == harness.weights("whole")

import numpy as np
import pytest

import covey
from covey.acting.actor import Actor
from covey.acting.compiled import CompiledPolicy
from covey.algorithms.protocol import Progress
from covey.buffers.replay import PRIORITY_FLOOR
from covey.experience import TD_ERROR
from covey.networks.policies import Exploration

import harness
import probes


def test_four_environments_explore_at_the_four_rates_of_the_formula():
    setup, train_state = harness.started(probes.Match, "apex")
    head = setup.config.algorithm.policy(train_state.algorithm, Progress(0)).head
    ladder = [0.4 ** (1 + 7 * i / 3) for i in range(4)]
    np.testing.assert_allclose(head.epsilon, ladder, rtol=1e-6)
    features, env = np.zeros((80_000, 1), np.float32), np.arange(80_000) % 4
    action, _ = head.explore(
        features, Exploration(np.random.default_rng(0).random((80_000, 2)), env)
    )
    strayed = np.asarray(action != head.greedy(features)).reshape(-1, 4).mean(0)
    np.testing.assert_allclose(strayed, np.array(ladder) * 2 / 3, rtol=0.1, atol=3e-4)
    assert covey.ApeX(envs=1).ladder().tolist() == [0.4]


def test_new_rows_get_the_td_errors_of_the_actors_own_q_values():
    options = {"actors": 1, "n_step": 3, "gamma": 0.9, "reward_scale": 2, "priority_exponent": 1}
    options |= {"normalize_observations": False, "normalize_rewards": False}
    setup, train_state = harness.started("CartPole-v1", "apex", max_episode_steps=4, **options)
    network, replay = train_state.policies[0], train_state.buffer
    rollout = (
        Actor(setup.worker_config, 0, [None] * 4)
        .collect(CompiledPolicy(network, setup.metadata.spaces.spec), (0,))
        .rollout
    )
    assert rollout.extras.keys() == {TD_ERROR}
    replay.add(rollout)

    ids, batch = replay.sample(np.random.default_rng(0), 1, 200)
    q, q_next = (
        np.asarray(network.head.q(x[0])) for x in (batch.observation, batch.next_observation)
    )
    error = (
        2 * batch.reward + batch.discount * q_next.max(1) - q[np.arange(200), batch.action[:, 0]]
    )
    assert len(set(ids)) == rollout.valid.sum()
    assert replay._tree.get(ids) == pytest.approx(abs(error) + PRIORITY_FLOOR, rel=1e-4)

import numpy as np
import pytest

import covey
from covey.acting.policy import Policy

import harness
import probes


def untrained(env, **options):
    setup, train_state = harness.started(env, normalize_observations=False, **options)
    return Policy(train_state.policies[0], setup.metadata.spaces)


def test_a_batch_follows_one_episode_in_each_place():
    options = {"recurrent": True, "memory_size": 4, "frame_stack": 2}
    policy, seen = untrained("Pendulum-v1", **options), np.random.default_rng(0).random((4, 3, 3))
    first = np.arange(12).reshape(4, 3) == 7
    together = [
        policy.act_batch(row, first=begins) for row, begins in zip(seen, first, strict=True)
    ]
    with pytest.raises(covey.UsageError, match="following 3 episodes"):
        policy.act(seen[0, 0])
    for place in range(3):
        for t in range(4):
            if t == 0 or first[t, place]:
                policy.reset()
            np.testing.assert_allclose(together[t][place], policy.act(seen[t, place]), atol=1e-6)


def test_probabilities_come_by_choice_and_leave_the_hidden_state_alone():
    policy = untrained(probes.Parity, recurrent=True, memory_size=4)
    before = policy.probabilities([1.0])
    np.testing.assert_allclose(before, [[0.5, 0.5]] * 2, atol=0.02)
    np.testing.assert_equal(policy.probabilities([1.0]), before)
    np.testing.assert_equal(policy.probabilities([1.0], mask=[0, 1, 1, 0]), [[0, 1], [1, 0]])
    policy.act([1.0])
    assert not np.array_equal(policy.probabilities([1.0]), before)


def test_a_mixed_action_has_the_spaces_structure_and_its_choice_has_probabilities():
    policy = untrained(probes.Boiler)
    for action in policy.act_batch([[0.0]] * 5, deterministic=False, mask=[[0, 0, 1]] * 5):
        assert probes.Boiler.action_space.contains(action)
        assert action[1] == 3
    assert policy.probabilities([0.0]).shape == (3,)
    assert policy.act_batch([]) == []


def test_a_continuous_policy_has_no_probabilities_and_takes_no_mask():
    policy = untrained(probes.Aim)
    with pytest.raises(covey.UsageError, match="continuous"):
        policy.probabilities(0)
    with pytest.raises(covey.UsageError, match="continuous"):
        policy.act(0, mask=[1, 1])

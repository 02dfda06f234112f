from dataclasses import replace

import jax
import numpy as np
import pytest

import covey
from covey.acting.policy import Policy

import harness
import probes
import teams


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


def shaken_policy(env, algorithm, **options):
    setup, state = harness.started(env, algorithm, **options)
    rng, network = np.random.default_rng(0), state.policies[0]
    head = jax.tree.map(
        lambda x: x + np.float32(rng.normal(0, 0.3, x.shape)) if np.ndim(x) else x, network.head
    )
    return covey.Policy(replace(network, head=head), setup.metadata.spaces)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("ppo", {}),
        ("ppo", {"distribution": "gaussian", "initial_std": 1}),
        ("sac", {"warmup_steps": 0}),
        ("sac", {}),
        ("td3", {"warmup_steps": 0, "exploration_noise": 1}),
    ],
)
def test_the_log_probability_is_the_density_of_sampled_actions_in_their_own_units(
    algorithm, options
):
    policy, seen = shaken_policy("Pendulum-v1", algorithm, **options), np.float32([1, 0, 0.5])
    policy.reset(0)
    drawn = np.ravel(policy.act_batch([seen] * 8192, deterministic=False))
    edges = np.linspace(-1.6, 1.6, 9)
    counted = np.histogram(drawn, edges)[0] / len(drawn) / 0.4
    fine = (edges[:-1, None] + np.linspace(0.04, 0.36, 5)[None]).ravel()
    density = np.exp([policy.log_prob(seen, [action]) for action in fine]).reshape(8, 5).mean(1)
    np.testing.assert_allclose(density, counted, atol=0.035)
    if options.get("initial_std") or algorithm == "td3":  # it is clipped there
        assert np.exp(policy.log_prob(seen, [2])) == pytest.approx((drawn == 2).mean(), abs=0.02)
    with pytest.raises(covey.UsageError, match="is not in Box"):
        policy.log_prob(seen, [2.5])


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "dqn"])
def test_the_log_probability_of_a_choice_obeys_a_mask(algorithm):
    policy, seen = shaken_policy("Acrobot-v1", algorithm), np.zeros(6, np.float32)
    found = [policy.log_prob(seen, action, mask=[1, 0, 1]) for action in range(3)]
    np.testing.assert_allclose(np.exp(found), policy.probabilities(seen, mask=[1, 0, 1]), rtol=1e-5)
    assert found[1] == -np.inf
    with pytest.raises(covey.UsageError, match="is not in Discrete"):
        policy.log_prob(seen, 1.5)


def test_a_teams_log_probabilities_are_by_agent():
    policy = shaken_policy(teams.Mixed, "mappo")
    seen, _ = teams.Mixed().reset(seed=0)
    actions = policy.act(seen)
    found = policy.log_prob(seen, actions)
    assert found.keys() == seen.keys()
    expected = policy.probabilities(seen)["chooser_1"][
        actions["chooser_1"] - 1
    ]  # its options start at 1
    assert np.exp(found["chooser_1"]) == pytest.approx(expected)

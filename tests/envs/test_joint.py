import numpy as np
import pytest

import covey
from covey.spec import Status

import harness
import probes
import teams

A, T, X = Status.ACTING, Status.TRUNCATED, Status.TERMINATED


def collected(env, **options):
    experience, _, train_state = harness.collected(env, "maddpg", **options)
    return experience, train_state


def test_an_agent_that_leaves_keeps_its_last_reward_and_the_episode_goes_on():
    (rollout, _, episodes, *_), _ = collected(teams.Shifts)
    status, shown = (part[:7, 0] for part in rollout.observation)
    assert status.T.tolist() == [
        [A, A, X, 0, 0, 0, A],
        [A, A, A, A, A, T, A],
        [0, 0, 0, A, A, T, 0],
    ]
    assert shown[:6, :, 0].T.tolist() == [
        [0, 1, 0, 0, 0, 0],
        [0, 1, 2, 3, 4, 5],
        [0, 0, 0, 3, 4, 5],
    ]
    assert rollout.reward[:5, 0].T.tolist() == [[1, 2, 0, 0, 0], [1, 2, 3, 4, 5], [0, 0, 0, 4, 5]]
    assert rollout.last[:7, 0].nonzero()[0].tolist() == [5]
    assert (episodes[0].agents, episodes[0].total_reward) == (
        {"early": 3, "steady": 15, "late": 9},
        9,
    )


def test_an_n_step_return_ends_where_an_agent_leaves():
    experience, train_state = collected(teams.Shifts, n_step=3, gamma=0.5)
    train_state.buffer.add(experience.rollout)
    batch = train_state.buffer.transitions(np.array([0, 2]), 3, 0.5)
    assert batch.reward.tolist() == [[2, 2, 0], [0, 3 + 2 + 1.25, 2 + 1.25]]


def test_a_reward_function_is_called_for_each_agent_that_acted():
    def shaped(agent, observation, terminated, truncated):
        return len(agent) + 10 * observation[0] + 100 * terminated + 1000 * truncated

    rewards = collected(teams.Shifts, reward=shaped, max_episode_steps=4)[0].rollout.reward[:4, 0]
    assert rewards.T.tolist() == [[5, 115, 0, 0], [6, 16, 26, 1036], [0, 0, 0, 1034]]


def test_each_agent_acts_from_its_own_observation_alone_and_in_its_own_space():
    setup, train_state = harness.started(teams.Mixed, "mappo")
    policy, env = covey.Policy(train_state.policies[0], setup.metadata.spaces), teams.Mixed()
    observations, _ = env.reset(seed=0)
    together = policy.act(observations)
    assert list(together) == env.possible_agents
    for agent, observation in observations.items():
        np.testing.assert_equal(policy.act({agent: observation}), {agent: together[agent]})
        assert env.action_space(agent).contains(policy.act(observations, False)[agent])
    with pytest.raises(covey.UsageError, match="'mover_0' is not among.*mover"):
        policy.act({"mover_0": 0})
    with pytest.raises(covey.UsageError, match="dict of observations by agent"):
        policy.act(np.zeros(3))


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "message"),
    [
        ("ppo", teams.Pennies, {}, "trains one agent.*fit: maddpg, mappo, ippo"),
        ("mappo", probes.Match, {}, "several agents.*fit: ppo"),
        ("ppo", probes.Match, {"frozen": "a"}, "need several agents"),
        ("maddpg", teams.Pennies, {"opponent": {"hidr": "random"}}, "mean hider.*matcher, hider"),
        ("maddpg", teams.Pennies, {"opponent": {"hider": "absent"}}, "not a run folder"),
        ("maddpg", teams.Pennies, {"frozen": ["hider", "matcher"]}, "none would learn.$"),
        ("mappo", teams.Pennies, {"frozen": "hider", "team": {}}, "--no-share-weights"),
        ("mappo", teams.Pennies, {"critic_input": "state"}, "state_space"),
        ("qmix", teams.Mixed, {}, "needs discrete actions.*fit: maddpg, mappo, ippo"),
        ("qmix", teams.Pennies, {}, "--mixer none.*--opponent"),
        ("ippo", teams.Mixed, {"self_play": True}, "same spaces.*policy for each side"),
        ("ippo", teams.Pennies, {"self_play": True, "frozen": "hider"}, "every seat"),
        ("ippo", teams.TwoSteps, {"self_play": True}, "all on one"),
        ("ippo", teams.Pennies, {"pool_size": 3}, "only with --self-play"),
        ("ippo", teams.Pennies, {"team": {"a": "hider", "b": "hider"}}, "names hider twice"),
        ("ippo", teams.Pennies, {"team": {"a": "hidr"}}, "mean hider"),
        ("ippo", teams.Relay, {"frame_stack": 2}, "take turns. Use --recurrent"),
        (
            "mappo",
            teams.Watched,
            {"env_arg": {"side": 3000}, "envs": 16_000},
            "global state.*--critic-input",
        ),
    ],
)
def test_a_mistake_is_refused_with_what_to_use(algorithm, env, options, message):
    with pytest.raises(covey.UsageError, match=message):
        harness.train(env, "run", algorithm, **options)

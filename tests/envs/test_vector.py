import gymnasium as gym
import numpy as np
import pytest

from covey.envs.spaces.translation import Spaces
from covey.envs.stepping import position as positions
from covey.envs.stepping.checked_env import CheckedEnv
from covey.envs.stepping.reward import RewardFunction
from covey.envs.stepping.separate import SeparateCopies

import probes


def stepper_of(make, at=(None, None), **tracking):
    envs = [make() for _ in at]
    spaces = Spaces(envs[0].observation_space, envs[0].action_space)
    envs = [CheckedEnv(env, spaces, "It", **tracking) for env in envs]
    vector = SeparateCopies(envs, spaces, range(len(at)), [100, 200][: len(at)], at, "replay")
    assert vector.catch_up() is None
    return vector


def roll(vector, length, seed=0):
    rollout, rng = vector.begin(length), np.random.default_rng(seed)
    for t in range(length):
        vector.step(t, rng.integers(2, size=rollout.action[t].shape))
    return rollout


def after(rollout, before=(None, None)):
    return [
        positions.advanced(position, rollout, env, "replay") for env, position in enumerate(before)
    ]


@pytest.mark.parametrize("length", [1, 2, 7])
def test_no_transition_is_skipped_repeated_or_made_across_a_reset(length):
    vector, seen = stepper_of(probes.Counting), []
    for _ in range(28 // length):
        rollout = roll(vector, length)
        shown = rollout.observation[0][:, 0]
        for t in rollout.valid[:, 0].nonzero()[0]:
            seen.append(
                (*shown[t], *shown[t + 1], rollout.reward[t, 0], rollout.terminal[t + 1, 0])
            )
    ends = {seed: 1 + seed % 5 for seed in range(100, 110)}
    expected = [
        (s, k, s, k + 1, k + 1, k + 1 == end) for s, end in ends.items() for k in range(end)
    ]
    assert seen == expected[:21]  # the other 7 rows are resets


def test_a_time_limit_is_last_but_not_terminal():
    rollout = roll(stepper_of(lambda: gym.wrappers.TimeLimit(probes.Constant(), 2)), 4)
    assert rollout.first[:, 0].tolist() == [True, False, False, True, False]
    assert rollout.last[:, 0].tolist() == [False, False, True, False, False]
    assert not rollout.terminal.any()


@pytest.mark.parametrize("length", [1, 2, 3, 5])
def test_a_stepper_rebuilt_from_positions_goes_on_identically(length):
    def make():
        return gym.make("CartPole-v1", max_episode_steps=5)

    original, at = stepper_of(make), (None, None)
    for round_ in range(8):
        rebuilt = stepper_of(make, at)
        expected, actual = roll(original, length, round_), roll(rebuilt, length, round_)
        np.testing.assert_equal(actual, expected)
        assert rebuilt.take_finished() == original.take_finished()
        assert rebuilt.exact
        at = after(expected, at)


def test_an_episode_that_cannot_be_replayed_counts_as_truncated():
    before = roll(stepper_of(probes.Unseeded), 3)
    rebuilt = stepper_of(probes.Unseeded, after(before))
    rollout = roll(rebuilt, 2)
    assert not rebuilt.exact
    np.testing.assert_array_equal(rollout.observation[0][0], before.observation[0][-1])
    assert (rollout.last[0] & ~rollout.terminal[0] & rollout.first[1]).all()


def test_an_episode_too_long_to_replay_is_given_up(monkeypatch):
    monkeypatch.setattr(positions, "MAX_REPLAYED", 4)
    vector, at = stepper_of(probes.Constant), (None, None)
    for _ in range(3):
        at = after(roll(vector, 3), at)
    assert at[0].trace is None
    assert not stepper_of(probes.Constant, at).exact


def test_a_reward_function_changes_the_rollout_but_not_the_reported_return():
    def shaped(observation, next_observation, reward, info, scale=10):
        return scale * observation[1] + next_observation[1] + reward - info["count"]

    vector = stepper_of(lambda: probes.Counting(3), [None], reward=RewardFunction(shaped))
    assert roll(vector, 3).reward[:, 0].tolist() == [1, 12, 23]
    assert vector.take_finished()[0].total_reward == 1 + 2 + 3

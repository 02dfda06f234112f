"""The policy that a run delivers, and what its scores are said to be."""

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.training import leaders
from covey.training.leaders import Entry

import harness
import probes


def test_a_lead_is_the_t_statistic_of_the_episodes_that_both_have_played():
    assert leaders.lead([3, 5, 7, 100], [1, 2, 3]) == pytest.approx(3 / (1 / 3**0.5))
    assert (leaders.lead([1, 1], [1, 1]), leaders.lead([2, 2], [1, 1])) == (0, np.inf)


def played_off(worth_then, worth_now, seed):
    """The earlier policy had five lucky episodes, where the noise of one is 1."""
    rng = np.random.default_rng(seed)
    earlier, latest = Entry(1, worth_then, [5] * 5), Entry(2, worth_now, [0] * 5)

    def play(worth, numbers):
        return Entry(0, worth, rng.normal(worth, 1, len(numbers)).tolist())

    return leaders.played_off([earlier], latest, play, 5, 4000).step


def test_luck_does_not_win_a_play_off_and_a_real_lead_does():
    assert {played_off(-0.1, 0, seed) for seed in range(20)} == {2}
    assert np.mean([played_off(0.5, 0, seed) == 1 for seed in range(20)]) >= 0.9


class Heater(gym.Env):
    """It yields its power, which a penalty makes the worse choice."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action[0]), True, False, {}


def penalised(reward):
    return -reward


@pytest.mark.slow
def test_the_best_policy_is_chosen_by_the_reward_that_is_learned_from():
    run = harness.train(Heater, "run", reward=penalised, eval_every=64, learning_rate=0.01)
    returns = [record["eval/return"] for record in run.metrics if "eval/return" in record]
    assert returns[-1] < returns[0]
    found = covey.evaluate(run, episodes=3)
    assert (found.step, found.mean) == (run.steps, pytest.approx(returns[-1]))
    assert found.is_one_repeated


@pytest.mark.slow
def test_a_network_from_the_warm_up_is_not_delivered():
    options = {"warmup_steps": 128, "eval_every": 32, "learning_rate": 0.05, "reward_scale": 1.0}
    run = harness.train(Heater, "run", "td3", **options)
    assert covey.load(run).step > 128


def test_a_baseline_is_reset_for_each_episode():
    class Counter:
        def reset(self, seed=None):
            self.power = 0.0

        def __call__(self, observation):
            self.power += 0.25
            return probes.vector(self.power)

    assert covey.evaluate(Counter(), Heater, episodes=3).returns == [0.25] * 3


def tripled(env):
    return gym.wrappers.TransformReward(env, lambda reward: 3 * reward)


@pytest.mark.slow
def test_a_wrapper_at_evaluation_adds_to_the_runs_own():
    run = harness.train(Heater, "run", wrapper=probes.halved, steps=1)
    usual = covey.evaluate(run, episodes=1).mean
    assert covey.evaluate(run, episodes=1, wrapper=tripled).mean == pytest.approx(3 * usual)
    assert covey.evaluate(run, episodes=1, wrapper=probes.halved).mean == usual

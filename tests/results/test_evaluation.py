import json
import subprocess
import sys

import numpy as np
import pytest

import covey

import harness
import probes


def test_each_seed_is_played_once_so_short_episodes_are_not_over_represented():
    result = covey.evaluate(lambda observation: 0, probes.Counting, episodes=5, seed=10)
    assert result.lengths == [1, 2, 3, 4, 5]
    assert result.returns == [1, 3, 6, 10, 15]
    assert (result.mean, result.std) == (7, pytest.approx(np.std([1, 3, 6, 10, 15])))


def test_a_nan_is_traced_to_its_step_in_an_evaluation_after_the_run():
    run = harness.train(probes.Troubled, "run")
    with pytest.raises(covey.RunError, match=r"observation\[2\], at step 30 .* with seed 7"):
        covey.evaluate(run, env_arg={"fault": "nan", "at": 30}, seed=7)  # one went to the check


def test_an_episode_that_never_ends_is_cut_and_the_user_is_told(caplog):
    assert covey.evaluate(lambda observation: 0, probes.Constant, episodes=1).lengths == [10_000]
    assert "cut at 10,000 steps" in caplog.text
    longer = covey.evaluate(lambda _: 0, probes.Constant, episodes=1, max_episode_steps=12_000)
    assert longer.lengths == [12_000]


def test_info_that_is_absent_or_no_number_is_pointed_out(caplog):
    assert covey.evaluate(lambda _: 0, probes.Counting, log_info="cont").info == {}
    assert "had cont in its info" in caplog.text
    with pytest.raises(covey.UsageError, match="needs a finite number"):
        covey.evaluate(lambda _: 0, probes.Counting, log_info="text")


def test_it_gives_what_a_users_own_loop_gives():
    policy, env = harness.train(probes.Troubled, "run").policy, probes.Troubled()
    (observation, _), total = env.reset(seed=3), 0.0
    for _ in range(50):
        observation, reward, *_ = env.step(policy.act(observation))
        total += reward
    assert covey.evaluate(policy, probes.Troubled, episodes=1, seed=3).mean == total


def test_sampling_is_repeatable_and_differs_from_the_greedy_actions():
    run = harness.train(probes.Troubled, "run")
    sampled = covey.evaluate(run, episodes=2, stochastic=True)
    assert sampled == covey.evaluate(run, episodes=2, stochastic=True)
    assert sampled != covey.evaluate(run, episodes=2)


def test_a_run_brings_its_own_evaluation_environment():
    options = {"env_arg": {"length": 2}, "eval_env_arg": {"length": 3}, "wrapper": probes.halved}
    run = harness.train(probes.Counting, "run", **options)
    assert covey.evaluate(run).mean == 3
    assert covey.evaluate(run, env_arg={"length": 4}).mean == 5
    with pytest.raises(covey.UsageError, match="does not fit CartPole-v1"):
        covey.evaluate(run, "CartPole-v1")


LOADING = """
import sys, covey
policy = covey.load("run")
print([policy.act([x]).tolist() for x in (999.0, 1000.0, 1001.0, 999.0)])
assert "probes" not in sys.modules
"""


@pytest.mark.slow
def test_a_policy_acts_the_same_in_a_new_process_that_lacks_its_environment():
    options = {"env_arg": {"offset": 1000}, "learning_rate": 0.02, "steps": 2000}
    harness.train(probes.Switches, "run", **options)
    output = subprocess.check_output([sys.executable, "-c", LOADING], text=True)
    assert json.loads(output) == [[0, 1], [0, 0], [1, 0], [0, 1]]

"""Changes in the middle of a run, and evaluation that training does not wait for."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.cli.main import main

import batches
import harness
import probes
from harness import records, resume, train, weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "flags"),
    [
        ("ppo", "Pendulum-v1", "--learning-rate 0.02 --env-arg g=3 --eval-episodes 2"),
        ("dqn", "CartPole-v1", "--updates-per-step 1 --gamma 0.5"),
        ("ppo", "batches:Pure", "--env-arg pay=2"),
    ],
)
def test_config_yaml_repeats_a_run_that_was_changed_at_a_resume(algorithm, env, flags):
    options = {"steps": 200, "decay_steps": 400, "max_episode_steps": 30}
    train(env, "run", algorithm, **options)
    assert main(f"resume run --steps 400 --workers 0 {flags}".split()) == 0
    assert [change["step"] for change in resume("run").config["changes"]] == [200]  # for any seed
    assert main(["train", "--config", "run/config.yaml", "--workers", "0", "--out", "again"]) == 0
    assert (weights("again"), records("again")) == (weights("run"), records("run"))
    assert weights("run") != weights(train(env, "plain", algorithm, **options | {"steps": 400}))


@pytest.mark.slow
def test_a_curriculum_survives_a_stop_and_each_task_has_its_own_best():
    stages = [{"step": 200, "env_arg": {"length": 2}}, {"step": 100, "learning_rate": 0.02}]
    options = {"env_arg": {"length": 4}, "changes": stages, "steps": 400, "log_every": 1}
    whole = train(probes.Counting, "whole", target_return=9, eval_every=50, **options)
    assert [r["eval/return"] for r in whole.metrics if "eval/return" in r][::7] == [10, 3]
    assert (whole.policy.step > 200, covey.evaluate(whole).mean) == (True, 3)
    train(probes.Counting, "run", callback=lambda r, _: r["step"] < 150, eval_every=50, **options)
    assert weights(resume("run")) == weights(whole)
    assert harness.stored(whole).header["hyperparameters"]["critic_learning_rate"] == 0.02


def test_what_cannot_change_is_refused_and_nothing_is_written(capsys):
    run = train(batches.three_in_a_row, "run", envs=3, actors=1, steps=1, eval_episodes=0)
    before = run.config
    for flags in (
        "--hidden 9",
        "--seed 4",
        "--envs 6",
        "--frame-stack 2",
        "--no-normalize-rewards",
    ):
        assert main(f"resume run --steps 500 {flags}".split()) == 2
        assert "--init-from" in capsys.readouterr().err
    with pytest.raises(covey.UsageError, match="Raise --steps"):
        resume(run, gamma=0.5)
    assert run.config == before
    with pytest.raises(covey.UsageError, match="change at step 9.*would not fit"):
        train(probes.Spot, "other", changes=[{"step": 9, "env_arg": {"shape": [9, 9]}}])
    assert not Path("other").exists()


@pytest.mark.slow
def test_the_closing_line_scores_the_best_policy_on_new_episodes(capsys):
    train(probes.Counting, "run", quiet=False, eval_episodes=5, steps=3000)
    found = re.search(r"scores (\S+) ± \S+ \(95%\) in (\d+) new episodes", capsys.readouterr().err)
    assert (float(found[1]), int(found[2])) == (pytest.approx(7, abs=0.3), 50)


@pytest.mark.slow
def test_training_goes_on_during_a_long_evaluation_and_a_target_still_repeats():
    options = {"env_arg": {"log": str(Path("log").absolute())}, "target_return": 1, "log_every": 1}
    options |= {"steps": 4000, "eval_every": 200, "eval_episodes": 1}
    run = train("probes:Gated", "run", workers=2, eval_env_arg={"waits": True}, **options)
    inline = train("probes:Gated", "inline", **options)
    assert (weights(run), records(run)) == (weights(inline), records(inline))
    assert run.steps > run.policy.step == run.metrics[-1]["step"]
    assert run.metrics[-1]["eval/return"] == run.eval_return == 6
    whole = train(
        "probes:Gated",
        "whole",
        **options | {"target_return": None, "steps": 700, "decay_steps": 4000},
    )
    assert records(resume(run, steps=700)) == records(whole)


class Days(gym.Env):
    """It goes through a data set, one episode of two steps a day, and pays its wage."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, wage=1.0):
        self.wage, self.day, self.t = wage, 0, 0

    def reset(self, *, seed=None, options=None):
        self.day, self.t = self.day + 1, 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, self.wage, False, self.t == 2, {"day": self.day}

    def get_state(self):
        return {"day": self.day, "t": self.t, "wage": self.wage}

    def set_state(self, state):
        vars(self).update(state)


@pytest.mark.slow
def test_a_new_task_keeps_the_environments_state_and_forgets_the_old_rewards():
    run = harness.train(Days, "run", "dqn", log_info="day", log_every=1, steps=100)
    run = harness.resume(run, steps=200, env_arg={"wage": 2.0}, actors=2)  # as they were
    days = [record["train/info/day"] for record in run.metrics]
    assert days == sorted(days)
    assert run.metrics[-1]["train/return"] == 4
    assert harness.state(run).model.reward_moments.low == 2
    _, state = harness.started(Days, "dqn", replay_from=run)
    _, batch = state.buffer.sample(np.random.default_rng(0), 1, 200)
    assert set(batch.reward.tolist()) == {2}


@pytest.mark.slow
def test_a_change_beyond_the_end_does_not_hold_a_target_back():
    later = [{"step": 5000, "env_arg": {"wage": 2.0}}]
    assert harness.train(Days, "run", eval_every=1, target_return=0, changes=later).steps < 200

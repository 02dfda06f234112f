import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import covey

import harness
import probes
from harness import records, train, weights


def evaluations(run):
    return {r["step"]: r["eval/return"] for r in records(run) if "eval/return" in r}


def test_only_real_transitions_count_as_steps():
    # Each environment's 16 rows hold 4 episodes of 3 steps and a reset.
    run = train(probes.Counting, "run", env_arg={"length": 3}, steps=100, log_every=1)
    assert [record["step"] for record in records(run)] == [48, 96, 144]
    assert run.steps == 144


def test_returns_are_raw_and_info_is_logged_in_training_and_evaluation():
    options = {"env_arg": {"length": 3}, "eval_env_arg": {"length": 4}, "log_info": "count"}
    final = records(train(probes.Counting, "run", reward=probes.doubled, **options))[-1]
    assert (final["train/return"], final["train/length"], final["train/info/count"]) == (6, 3, 3)
    assert (final["eval/return"], final["eval/length"], final["eval/info/count"]) == (10, 4, 4)


def test_watching_more_closely_changes_no_weights():
    often = {"eval_every": 64, "checkpoint_every": 64, "keep_every": 64, "log_every": 1}
    watched = train(probes.Troubled, "watched", **often)
    assert weights(watched) == weights(train(probes.Troubled, "alone", eval_episodes=0))


def test_evaluation_takes_about_a_tenth_of_the_steps_by_default():
    run = train(probes.Counting, "run", env_arg={"length": 20}, steps=4000, eval_episodes=2)
    assert 0.08 < len(evaluations(run)) * 2 * 20 / run.steps < 0.16


def test_the_best_policy_is_the_latest_unless_an_earlier_one_is_clearly_better():
    class Tiring(probes.Counting):
        """Evaluation's copy pays less with every step that it has taken."""

        def __init__(self, tires=False):
            super().__init__()
            self.pay, self.tires = 100.0, tires

        def step(self, action):
            observation, _, *rest = super().step(action)
            self.pay -= self.tires
            return observation, self.pay, *rest

    steps = []
    run = train(
        Tiring,
        "run",
        eval_env_arg={"tires": True},
        eval_every=64,
        callback=lambda record, run: steps.append(covey.load(run.path).step),
    )
    assert set(steps[-2:]) == {min(evaluations(run))}
    tied = train(probes.Counting, "tied", eval_every=64)
    assert tied.policy.step == tied.steps


def test_before_any_evaluation_best_means_latest():
    run = train(probes.Troubled, "run", eval_episodes=0)
    assert (run.policy.step, run.eval_return) == (run.steps, None)


def test_a_kept_policy_answers_to_the_step_that_was_asked_for():
    run = train(probes.Troubled, "run", steps=400, keep_every=100)
    assert covey.load(run, 100).step == covey.load(run, 128).step == 128
    with pytest.raises(covey.UsageError, match=r"no policy at step 110.*128"):
        covey.load(run, 110)


@pytest.mark.parametrize(
    "stop",
    [
        {"target_return": 3, "eval_every": 64, "env_arg": {"length": 2}},
        {"time_limit": 0.5},
        {"callback": lambda record, run: record["step"] < 100, "log_every": 64},
    ],
    ids=["target", "time", "callback"],
)
def test_an_early_stop_leaves_a_checkpoint(stop):
    run = train(probes.Counting, "run", steps=1e9, **stop)
    assert harness.stored(run).header["step"] == run.steps < 1e6


def test_the_callback_sees_every_record_and_may_return_nothing():
    seen = []
    run = train(
        probes.Troubled, "run", callback=lambda record, run: seen.append((record, run.steps))
    )
    assert seen == [(record, record["step"]) for record in run.metrics]
    assert run.steps >= 256


def test_init_from_takes_networks_and_statistics_but_not_the_optimiser():
    source = train(probes.Troubled, "source")
    first = {}

    def look(record, run):
        first.setdefault("state", weights(run))  # the checkpoint of step 0

    train(probes.Troubled, "run", init_from=source, seed=5, callback=look)
    for name, value in first["state"].items():
        assert value == (weights(source)[name] if "/model/" in name else bytes(len(value)))
    with pytest.raises(covey.UsageError, match=r"other networks.*hidden: \(8,\)"):
        train(probes.Troubled, "wider", init_from=source, hidden=[9])
    with pytest.raises(covey.UsageError, match="does not fit"):
        train(probes.Match, "other", init_from=source)


def test_a_diverged_update_stops_the_run_and_reaches_no_checkpoint():
    options = {"normalize_rewards": False, "env_arg": {"reward": 3e38}}
    with pytest.raises(covey.RunError, match="diverged"):
        train(probes.Constant, "run", **options)
    assert all(np.isfinite(array).all() for array in harness.stored("run").arrays.values())


def test_runs_without_out_get_folders_of_their_own():
    one, two = (train(probes.Troubled, None) for _ in range(2))
    assert one.path != two.path
    assert one.path.parent == two.path.parent == Path("runs")


def test_an_algorithm_object_is_the_same_as_its_name_with_keywords():
    options = harness.small(quiet=True, workers=0)
    run = covey.train(covey.PPO(gamma=0.5, epochs=7), probes.Troubled, out="run", **options)
    assert weights(run) == weights(train(probes.Troubled, "named", gamma=0.5))
    with pytest.raises(covey.CoveyError, match="gamma.*less than or equal to 1"):
        covey.PPO(gamma=2)


IMPORTING = """
import logging, os, signal, sys

def state():
    return dict(os.environ), sys.path[:], signal.getsignal(signal.SIGINT), logging.root.handlers[:]

before = state()
import covey
from covey.cli import main
assert "jax" not in sys.modules and "pydantic" not in sys.modules
assert state() == before
assert all(getattr(covey, name) for name in covey.__all__)
from jax._src.xla_bridge import backends_are_initialized
assert not backends_are_initialized()
"""


@pytest.mark.slow
def test_importing_is_light_and_changes_no_global_state():
    assert subprocess.run([sys.executable, "-c", IMPORTING], check=False).returncode == 0

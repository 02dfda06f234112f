"""Whole runs with replay: on workers, through kills, and from stored experience."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import covey

import harness
import probes
from harness import records, resume, train, weights

CASES = [
    ("sac", "Pendulum-v1", {}),
    ("td3", "Pendulum-v1", {"prioritized": True, "normalize_observations": True, "lag": 2}),
    ("dqn", "CartPole-v1", {}),
    ("apex", "CartPole-v1", {"frame_stack": 3}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "env", "options"), CASES)
def test_workers_and_a_kill_after_the_ring_wraps_change_nothing(algorithm, env, options):
    options = options | {"steps": 5000, "checkpoint_every": 500, "eval_every": 2000}
    inline = train(env, "inline", algorithm, **options)
    process = harness.start_training(env, "run", algorithm, workers=2, **options)
    harness.wait_until(lambda: harness.logged_step("run") > 1200)
    process.kill()
    process.communicate()
    saved = harness.stored("run").header
    assert saved["buffer"]["oldest"] > 0
    assert saved["step"] < 5000
    run = resume("run")
    assert weights(run) == weights(inline)
    assert records(run) == records(inline)


@pytest.mark.slow
def test_a_worker_killed_with_rounds_in_flight_changes_nothing(tmp_path):
    fault = {"fault": "kill", "at": 45, "once": tmp_path / "died"}
    run = train(probes.Troubled, "run", "sac", workers=2, env_arg=fault, eval_every=64)
    assert (tmp_path / "died").exists()
    assert weights(run) == weights(train(probes.Troubled, "calm", "sac"))


def test_only_the_segments_of_kept_checkpoints_stay_and_a_damaged_one_is_survived(caplog):
    twin = train(probes.Troubled, "twin", "sac", steps=1024, checkpoint_every=64)
    rows = sorted(int(path.stem.split("-")[1]) for path in Path("twin/replay").iterdir())
    assert rows[0] > 600
    shutil.copytree("twin", "run")
    max(Path("run/replay").iterdir()).write_bytes(b"damaged")
    assert weights(resume("run")) == weights(twin)
    assert "Using the checkpoint before it" in caplog.text


def test_another_runs_replay_stands_in_for_the_warm_up_and_is_then_the_runs_own():
    source = train(probes.Troubled, "source", "sac", steps=128)
    options = {"replay_from": source, "warmup_steps": 100, "log_every": 1, "decay_steps": 256}
    straight = train(probes.Troubled, "straight", "sac", **options)
    assert "learn/q_loss" in records(straight)[0]
    assert harness.stored(straight).header["buffer"]["imported"] == source.steps
    train(probes.Troubled, "run", "sac", steps=64, **options)
    shutil.rmtree("source")
    assert weights(resume("run", steps=256)) == weights(straight)


@pytest.mark.slow
def test_a_parl_file_teaches_what_the_environment_never_shows():
    action = np.random.default_rng(0).uniform(-1, 1, (1000, 1)).astype(np.float32)
    zeros, reward = np.zeros((1000, 1), np.float32), -5 * (action[:, 0] - 0.6) ** 2
    ends = {"terminal": np.ones(1000, bool), "other": [1000, 0]}
    np.savez("parl.npz", obs=zeros, next_obs=zeros, action=action, reward=reward, **ends)
    options = {"hidden": [32], "updates_per_step": 20, "learning_rate": 0.01, "gamma": 0}
    options |= {"replay_from": "parl.npz", "replay_capacity": 3000, "max_episode_steps": 9}
    run = train(lambda: probes.Constant(0.0, True), "run", "ddpg", steps=32, **options)
    assert run.policy.act([0.0])[0] == pytest.approx(0.6, abs=0.2)


def test_stored_experience_that_does_not_fit_is_refused_before_the_run():
    train(probes.Troubled, "sac", "sac", steps=32)
    train(probes.Troubled, "ppo", steps=32)
    for algorithm, env, source, message in [
        ("sac", probes.Aim, "sac", "does not fit this environment: its actions"),
        ("sac", probes.Troubled, "ppo", "stored no replay"),
        ("sac", probes.Troubled, "absent.npz", "does not exist"),
        ("ppo", probes.Troubled, "sac", "learns from replay"),
    ]:
        with pytest.raises(covey.UsageError, match=message):
            train(env, "run", algorithm, replay_from=source)
    assert not Path("run").exists()

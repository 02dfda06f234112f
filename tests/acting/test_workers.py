"""Real worker processes."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import covey

import harness
import probes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("env", ["Pendulum-v1", "probes:Nested"])
def test_0_1_and_2_workers_give_the_same_weights_and_metrics(env):
    inline, *others = (harness.train(env, f"w{n}", workers=n, eval_episodes=3) for n in range(3))
    for run in others:
        assert harness.weights(run) == harness.weights(inline)
        assert harness.records(run) == harness.records(inline)
        assert (
            Path(run, "best.safetensors").read_bytes() == Path("w0/best.safetensors").read_bytes()
        )
    assert not psutil.Process().children()


@pytest.mark.parametrize(
    ("fault", "workers", "where", "notice"),
    [
        ("kill", 2, "env_arg", "A worker ended with signal 9"),
        ("freeze", 1, "env_arg", "hung past --env-timeout"),
        ("hang", 0, "env_arg", "restarted after TimeoutError"),
        ("raise", 0, "env_arg", "restarted after ValueError: the solver"),
        ("raise", 0, "eval_env_arg", "restarted after ValueError: the solver"),
    ],
)
def test_a_passing_fault_changes_no_result(fault, workers, where, notice, tmp_path, caplog):
    calm = harness.train(probes.Troubled, "calm", "impala", lag=2)
    options = {where: {"fault": fault, "at": 40, "once": tmp_path / "failed"}, "env_timeout": 2}
    run = harness.train(probes.Troubled, "run", "impala", lag=2, workers=workers, **options)
    assert notice in caplog.text
    assert harness.weights(run) == harness.weights(calm)
    assert harness.records(run) == harness.records(calm)


@pytest.mark.parametrize(("fault", "cause"), [("kill", "signal 9"), ("hang", "--env-timeout")])
def test_a_worker_that_always_dies_stops_the_run_with_a_checkpoint(fault, cause):
    options = {"env_arg": {"fault": fault, "at": 40}, "env_timeout": 1}
    with pytest.raises(covey.RunError, match=f"died 3 times.*{cause}"):
        harness.train(probes.Troubled, "run", workers=1, **options)
    assert harness.stored("run").header["step"] == 128


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_comes_with_the_users_traceback(workers):
    with pytest.raises(covey.RunError) as caught:
        harness.train(probes.Troubled, "run", workers=workers, env_arg={"fault": "raise"})
    assert 'probes.py", line' in str(caught.value)
    assert str(caught.value).endswith("ValueError: the solver did not converge")
    assert "stepper.py" not in str(caught.value)
    assert harness.stored("run").header["step"] == 64


def test_workers_end_with_their_parent_even_when_stuck(tmp_path):
    fault = {"fault": "hang", "once": str(tmp_path / "stuck")}
    process = harness.start_training("probes:Troubled", "run", workers=2, env_arg=fault)
    harness.wait_until((tmp_path / "stuck").exists)
    workers = psutil.Process(process.pid).children()
    assert len(workers) == 2
    process.kill()
    process.communicate(timeout=30)  # the workers hold its standard error until they end


SCRIPT = """
import gymnasium as gym
import covey, harness, probes

print("the script runs once")

class Mine(probes.Counting):
    pass

gym.register("Mine-v0", "__main__:Mine", kwargs={"length": 2})
print(harness.train("Mine-v0", "by_id", workers=1).eval_return)
print(harness.train(lambda: Mine(3), "by_lambda", workers=1, reward=lambda r: -r).eval_return)
"""


def test_a_script_without_a_main_guard_can_send_its_own_classes_and_ids():
    Path("script.py").write_text(SCRIPT)
    output = subprocess.check_output(
        [sys.executable, "script.py"], env=harness.CHILD_ENV, text=True
    )
    assert output.splitlines() == ["the script runs once", "3.0", "6.0"]


def test_a_users_file_named_like_a_standard_module_does_not_break_workers():
    Path("fractions.py").write_text("raise SystemExit(9)")
    Path("logging.py").write_text("raise SystemExit(9)")
    env = "gymnasium.envs.classic_control:CartPoleEnv"  # naming a module adds this folder's
    assert harness.train(env, "run", workers=1).steps >= 256


def test_what_cannot_be_sent_to_a_worker_is_refused_before_the_run():
    lock = threading.Lock()
    with pytest.raises(covey.UsageError, match="cannot be sent.*workers=0"):
        harness.train(lambda: lock and probes.Match(), "run", workers=1)
    assert not Path("run").exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_an_environments_printing_stays_out_of_the_json(workers):
    fault = {"fault": "print", "at": 1}
    process = harness.start_training("probes:Troubled", "run", workers=workers, env_arg=fault)
    out, err = process.communicate()
    assert json.loads(out).keys() == {"run", "steps", "seconds", "return", "verdict"}
    assert "chatter from a C library" in err
    assert "chatter from Python" in err

import shutil
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import covey

import faults
import harness
import probes
from harness import records, resume, train, weights

LONG = {"steps": 6400, "checkpoint_every": 640, "eval_every": 256, "env_arg": {"delay": 0.0005}}


def events(run, tag):
    """As TensorBoard shows them."""
    found = EventAccumulator(str(Path(run))).Reload().Tensors(tag)
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in found]


def assert_same(run, twin):
    assert weights(run) == weights(twin)
    assert records(run) == records(twin)
    assert covey.load(run).step == covey.load(twin).step
    logged = [
        (r["step"], pytest.approx(r["eval/return"])) for r in records(twin) if "eval/return" in r
    ]
    assert events(run, "eval/return") == logged


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(probes.Troubled, tmp_path_factory.mktemp("twin"), **LONG | {"env_arg": {}})


@pytest.mark.slow
def test_a_run_killed_in_every_way_ends_as_its_twin_does(tmp_path):
    assert faults.campaign("dqn", len(faults.VICTIMS), 4000, tmp_path).total() == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)]
)
def test_a_signal_checkpoints_and_exits(undisturbed, number, status):
    options = LONG | {"checkpoint_every": None, "workers": 2 if number == signal.SIGINT else 0}
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    process = harness.start_training("probes:Troubled", "run", **options)
    signal.signal(signal.SIGHUP, inherited)
    harness.wait_until(lambda: harness.logged_step("run") > 1000)
    with pytest.raises(covey.UsageError, match="Another process is training"):
        resume("run")
    process.send_signal(number)
    time.sleep(0.01)
    process.send_signal(number)  # as from a launcher that passes on what its group got
    while number != signal.SIGINT and process.poll() is None:  # however late it does so
        process.send_signal(number)
        time.sleep(0.01)
    _, err = process.communicate()
    assert process.returncode == status
    assert "covey resume run" in err
    assert "Traceback" not in err
    assert 1000 < harness.logged_step("run") <= harness.stored("run").header["step"] < 6400
    assert_same(resume("run"), undisturbed)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_stuck_environment(tmp_path):
    fault = {"fault": "hang", "once": str(tmp_path / "stuck")}
    process = harness.start_training("probes:Troubled", "run", workers=1, env_arg=fault)
    harness.wait_until((tmp_path / "stuck").exists)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == 130
    assert harness.stored("run").header["step"] == 64


@pytest.mark.slow
def test_a_disk_that_fills_stops_the_run_clearly_and_loses_nothing(undisturbed):
    """A limit on the size of files stands in for the disk. The metrics outgrow it in mid-line."""
    train(probes.Troubled, "run", **LONG | {"env_arg": {}, "callback": lambda *_: False})
    limited = ["prlimit", "--fsize=24000", *harness.COVEY, "resume", "run", "--workers=0"]
    ended = subprocess.run(limited, capture_output=True, text=True, env=harness.CHILD_ENV)
    assert ended.returncode == 1
    assert ended.stderr.splitlines()[-1].startswith("covey: Cannot write")
    assert "Traceback" not in ended.stderr
    assert 640 < harness.stored("run").header["step"] < 6400
    assert_same(resume("run"), undisturbed)


def test_a_run_extended_twice_and_moved_equals_one_that_ran_straight():
    straight = train(probes.Troubled, "straight", steps=768, decay_steps=256)
    train(probes.Troubled, "run", steps=256)
    resume("run", steps=500)
    shutil.move("run", "mové à 東京")
    run = resume("mové à 東京", steps=768)
    assert weights(run) == weights(straight)
    assert weights(train(probes.Troubled, "short", steps=500, decay_steps=256)) != weights(run)


def test_a_resume_forgets_what_came_after_its_checkpoint():
    options = {"steps": 640, "checkpoint_every": 128, "eval_every": 64, "keep_every": 64}
    twin = train(probes.Troubled, "twin", **options)
    shutil.copytree("twin", "run")
    max(Path("run/checkpoints").iterdir()).unlink()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    seen = []
    resume("run", callback=lambda record, run: seen.append(record["step"]) or False)
    assert harness.logged_step("run") == seen[0] < twin.steps
    assert covey.load("run").step <= seen[0]
    with pytest.raises(covey.UsageError, match="no policy at step"):
        covey.load("run", twin.steps)
    assert_same(resume("run"), twin)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(caplog):
    twin = train(probes.Troubled, "twin", checkpoint_every=64)
    shutil.copytree("twin", "run")
    newest = max(Path("run/checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-8] + b"damaged!")
    assert_same(resume("run"), twin)
    assert "is damaged" in caplog.text


def test_a_run_killed_before_its_first_checkpoint_starts_again():
    twin = train(probes.Troubled, "twin")
    shutil.copytree(
        "twin", "run", ignore=shutil.ignore_patterns("checkpoints", "best*", "metrics*")
    )
    assert_same(resume("run"), twin)


def test_resuming_a_finished_run_changes_nothing():
    first = train(probes.Troubled, "run")
    before = weights(first), records(first)
    again = resume("run")
    assert (weights(again), records(again)) == before
    assert (again.steps, again.eval_return) == (first.steps, first.eval_return)


def test_an_environment_that_cannot_be_replayed_resumes_with_one_notice(caplog):
    train(probes.Unseeded, "run", max_episode_steps=500)
    resume("run", steps=512)
    assert resume("run", steps=768).steps >= 768
    assert caplog.text.count("could not be replayed") == 1


def test_a_lambda_must_be_passed_again():
    make = lambda: probes.Troubled()  # noqa: E731
    run = train(make, "run")
    with pytest.raises(covey.UsageError, match=r"covey.resume\(run, env=...\)"):
        resume(run, steps=512)
    with pytest.raises(covey.UsageError, match="does not fit this environment"):
        resume(run, steps=512, env=lambda: gym.make("MountainCarContinuous-v0"))
    assert resume(run, steps=512, env=make).steps >= 512


def test_a_mistaken_resume_is_refused_and_changes_nothing():
    train(probes.Troubled, "run")
    config = Path("run/config.yaml")
    before = config.read_text()
    with pytest.raises(covey.UsageError, match="new total"):
        resume("run", steps=100)
    with pytest.raises(covey.UsageError, match="no option gama"):
        resume("run", gama=0.5)
    assert config.read_text() == before
    config.write_text(before.replace("epochs: 2", "epochs: 3"))
    with pytest.raises(covey.UsageError, match="epochs was 2"):
        resume("run", steps=512)

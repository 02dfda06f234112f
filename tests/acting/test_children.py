"""No child of an environment outlives its run."""

import signal
from pathlib import Path

import psutil
import pytest

import harness
import simulators

pytestmark = pytest.mark.slow


def survivors():
    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, Path("pids").read_text().split()) if lives(pid)]


def start(workers, steps=256, **arguments):
    options = {"workers": workers, "steps": steps, "env_arg": arguments}
    return harness.start_training("simulators:Parent", "run", **options)


def test_a_worker_that_dies_is_replaced_though_its_children_hold_its_pipes():
    process = start(1, fault="crash")
    _, err = process.communicate(timeout=120)
    assert (process.returncode, survivors()) == (0, [])
    assert "signal 9" in err
    assert harness.weights("run") == harness.weights(harness.train(simulators.Drift, "twin"))


@pytest.mark.parametrize("workers", [0, 1])
def test_children_end_when_the_learner_is_killed(workers):
    process = start(workers, fault="hang", tidy=False)
    harness.wait_until(Path("reached").exists)
    assert len(survivors()) >= 6
    process.kill()
    process.communicate(timeout=60)
    harness.wait_until(lambda: not survivors(), seconds=30)


def test_children_that_close_forgets_end_with_the_command():
    process = start(0, tidy=False)
    assert (process.wait(120), survivors()) == (0, [])
    process.communicate()


def test_every_copy_gets_its_time_to_close_even_after_ctrl_c():
    process = start(1, steps=10**6, closing=1.7, delay=0.05)
    harness.wait_until(lambda: Path("reached").exists() and len(survivors()) == 12)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=120)
    assert (process.returncode, survivors()) == (130, [])
    assert Path("closed").read_text().count("closed") == 7  # with the three that were checked

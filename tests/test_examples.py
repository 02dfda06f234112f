import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import covey
from covey.cli.main import main

import harness

pytestmark = pytest.mark.slow


@pytest.fixture
def _power_grid():
    pytest.importorskip("grid2op")
    source = harness.TESTS.parent / "examples/power_grid"
    shutil.copytree(source, Path(), dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))


@pytest.mark.usefixtures("_power_grid")
def test_doing_nothing_on_14_buses_scores_the_known_figure():
    output = subprocess.check_output([sys.executable, "baselines.py", "--levels", "0"], text=True)
    assert output.startswith(" 70.9  doing nothing")


@pytest.mark.usefixtures("_power_grid")
def test_the_grid_resumes_exactly():
    short = (
        "--steps 16 --envs 1 --rollout-length 8 --warmup-steps 8 --max-episode-steps 6 --out run"
    )
    for line in (f"train ddpg --config 14_buses.yaml {short}", "resume run --steps 32"):
        process = harness.start(*line.split())
        _, err = process.communicate()
        assert process.returncode == 0, err
    assert harness.stored("run").header["ledger"]["exact"]
    assert covey.load("run").action_space.shape == (3,)


def test_the_pong_recipe_trains_and_resumes_exactly():
    recipe = str(harness.TESTS.parent / "examples/pong/impala.yaml")
    short = "--steps 80 --envs 2 --workers 0 --max-episode-steps 70 --eval-episodes 1 --out run"
    assert main(["train", "--config", recipe, *short.split()]) == 0
    assert covey.evaluate(harness.resume("run", steps=160), episodes=1).lengths == [70]
    assert harness.stored("run").header["ledger"]["exact"]

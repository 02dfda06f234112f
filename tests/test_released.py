"""Programs that were written against the first release. Never edit the files in `released`."""

import pytest

import covey

import harness

RELEASED = harness.TESTS / "released"


@pytest.mark.slow
def test_its_example_algorithm_and_network_train_resume_and_load():
    options = {"network": f"{RELEASED}/beacons.py:SetNetwork", "workers": 0, "quiet": True}
    options |= {"envs": 4, "rollout_length": 8, "actors": 2, "decay_steps": 256, "eval_episodes": 1}
    names = f"{RELEASED}/a2c.py:A2C", f"{RELEASED}/beacons.py:Beacons"
    twin = covey.train(*names, steps=256, out="twin", **options)
    run = harness.resume(covey.train(*names, steps=128, out="run", **options), steps=256, workers=1)
    assert harness.weights(run) == harness.weights(twin)
    assert covey.evaluate("run", checkpoint="latest") == covey.evaluate("twin", checkpoint="latest")

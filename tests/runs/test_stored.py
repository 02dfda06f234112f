"""Run folders as each format's release stored them. Never rewrite them: add others beside them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import covey
from covey.runs.metadata import Metadata

import harness

RUNS = sorted(path.parent for path in harness.TESTS.glob("stored/format-*/*/config.yaml"))


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_run_acts_as_it_did_and_resumes(stored):
    if (stored / "dataset").exists():
        pytest.importorskip("minari")
    shutil.copytree(stored, "run")
    then = json.loads((stored / "then.json").read_text())
    assert covey.evaluate("run", episodes=2).returns == pytest.approx(then["returns"], rel=1e-3)
    before, records = harness.stored("run"), harness.records("run")
    harness.resume("run")  # it has no steps left, so this reads all and writes it back
    upgraded = Metadata.from_header(before.header).arrays(before)
    np.testing.assert_equal(harness.stored("run").arrays, upgraded)
    run = harness.resume("run", steps=before.header["step"] + 1)
    assert run.steps > before.header["step"]
    assert harness.records(run)[: len(records)] == records


@pytest.mark.slow
def test_a_stored_folder_of_seeds_resumes():
    shutil.copytree(harness.TESTS / "stored/format-1/seeds", "seeds")
    before = [harness.records(f"seeds/seed-{seed}") for seed in (0, 1)]
    runs = harness.resume("seeds", steps=300)
    for run, records in zip(runs, before, strict=True):
        assert run.steps >= 300
        assert harness.records(run)[: len(records)] == records


@pytest.mark.slow
def test_a_stored_search_goes_on():
    pytest.importorskip("optuna")
    shutil.copytree(harness.TESTS / "stored/format-2/search", "search")
    before = json.loads(Path("search/search.json").read_text())["trials"]
    after = covey.resume("search", trials=3, workers=1, quiet=True).trials
    assert ([trial["score"] for trial in after[:2]], len(after)) == (
        [trial["score"] for trial in before],
        3,
    )


def test_a_stored_run_takes_up_the_evaluation_that_it_was_waiting_for():
    shutil.copytree(harness.TESTS / "stored/format-2/awaiting", "run")
    held = harness.stored("run/run").header["ledger"]["held"]
    written = [
        record for record in harness.resume("run/run").metrics if record["step"] >= held[0]["step"]
    ]
    assert [record["step"] for record in written[: len(held)]] == [
        record["step"] for record in held
    ]
    assert written[0]["eval/return"] == 6


def test_every_algorithm_has_a_stored_run():
    assert {path.name for path in RUNS} >= set(harness.SMALL)


@pytest.mark.slow
def test_a_new_run_starts_from_a_stored_one_and_keeps_its_format():
    stored = harness.TESTS / "stored/format-2/preset-sac"
    options = {"steps": 1, "envs": 1, "max_episode_steps": 200, "workers": 0, "quiet": True}
    run = covey.train("sac", "Pendulum-v1", init_from=stored, **options)
    assert (run.config["format"], run.eval_return < 0) == (2, True)

"""Several seeds side by side."""

import json
import signal
from pathlib import Path

import pytest

import covey
from covey.runs.folder import RunFolder
from covey.runs.mirror import Difference, Mirror

import harness
import probes


def test_the_interval_is_students():
    runs = covey.Runs(Path(), tuple(covey.Run(Path(), 0, 0, r) for r in (1, 2, 6, None)))
    # t = 4.303 for 2 degrees of freedom, and the standard error is √(7/3).
    assert (runs.mean, runs.interval) == (3, pytest.approx((3 - 6.5724, 3 + 6.5724), abs=1e-3))
    assert covey.Runs(Path(), runs.runs[2:]).interval is None


def test_a_mirror_sends_only_what_changed_and_stays_inside_its_folder():
    there, here = RunFolder(harness.train("CartPole-v1", "there", "dqn")), RunFolder("here")
    here.root.mkdir()
    (mirror := Mirror(there)).difference().apply(here)
    harness.resume(there.path, steps=1000)
    assert mirror.has_new_checkpoint()
    (difference := mirror.difference()).apply(here)
    assert "run.json" not in difference.written
    assert [*difference.written][-1].startswith("checkpoints/")
    assert Mirror(here).difference().written == Mirror(there).difference().written
    with pytest.raises(covey.RunError, match="outside the run folder"):
        Difference({"../x": b""}, []).apply(here)


@pytest.mark.slow
def test_a_failed_seed_spares_the_others_and_a_resume_finishes_it(tmp_path):
    fault, seen = {"fault": "nan", "at": 40, "once": tmp_path / "failed"}, set()
    options = {"seed": 5, "seeds": 3, "workers": 2, "env_arg": fault, "actors": None}
    with pytest.raises(covey.RunError, match="(?s)1 of 3 seeds failed.*gave nan"):
        harness.train(probes.Troubled, "all", callback=lambda _, run: seen.add(run.path), **options)
    folders = [Path(f"all/seed-{seed}") for seed in (5, 6, 7)]
    assert seen == set(folders)
    assert sorted(harness.logged_step(folder) >= 256 for folder in folders) == [False, True, True]
    failed = min(folders, key=harness.logged_step)

    process = harness.start("resume", "all", "--json")
    out, err = process.communicate()
    result = json.loads(out)
    assert [run["run"] for run in result["runs"]] == list(map(str, folders))
    assert result["mean"] == pytest.approx(sum(run["return"] for run in result["runs"]) / 3)
    assert "95% interval" in err
    harness.start("train", "--config", failed / "config.yaml", "--out", "solo").communicate()
    assert harness.weights("solo") == harness.weights(failed)
    assert len({str(harness.weights(folder)) for folder in folders}) == 3
    with pytest.raises(covey.UsageError, match="already holds a run"):
        harness.train(probes.Troubled, "all")


@pytest.mark.slow
def test_ctrl_c_saves_the_seeds_that_are_running():
    process = harness.start_training("CartPole-v1", "all", seeds=2, steps=10**8, log_every=100)
    harness.wait_until(lambda: harness.logged_step("all/seed-0") > 500)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=30)
    assert process.returncode == 130
    assert "covey resume all" in err
    assert harness.stored("all/seed-0").header["step"] >= harness.logged_step("all/seed-0")


@pytest.mark.slow
def test_an_edit_of_one_seeds_config_stays_with_that_seed():
    runs = harness.train("CartPole-v1", "seeds", seeds=2, steps=1, workers=1)
    first, second = (run.path / "config.yaml" for run in runs)
    second.write_text(second.read_text().replace("reward: null", "reward: probes:doubled"))
    harness.resume("seeds", steps=100, workers=1)
    assert ["doubled" in path.read_text() for path in (first, second)] == [False, True]

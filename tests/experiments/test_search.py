import json
from pathlib import Path

import pytest

import covey
from covey.cli.main import main
from covey.runs.search_folder import Trial

import harness

pytest.importorskip("optuna")
from covey.experiments.search_space import Space
from covey.experiments.trials import judged

BASE = {"algorithm": "ppo", "env": "CartPole-v1"}


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"learnin_rate": "1:2"}, "no such hyperparameter. Did you mean learning_rate"),
        ({"learning_rate": "1e-2:1e-4"}, "range is empty"),
        ({"entropy_bonus": "0:1:log"}, "above zero"),
        ({"gamma": "0.5:2"}, "gamma .* cannot be 2"),
        ({"gamma": ""}, "give a range"),
        ({"activation": "tanh:relu"}, "only a number has a range"),
    ],
)
def test_a_space_that_no_trial_could_use_is_refused_first(search, message):
    with pytest.raises(covey.UsageError, match=message):
        covey.tune(**BASE, search=search, out="search")
    assert not Path("search").exists()


def test_ranges_and_choices_keep_their_options_types():
    space = Space({"epochs": "1:9", "hidden": "[8,8],16", "gamma": "0:1", "clip": [0.1]}, BASE)
    drawn = {"epochs": 3, "hidden": 1, "gamma": 0.123456, "clip": 0}
    assert space.values(drawn) == {"epochs": 3, "hidden": [16], "gamma": 0.12, "clip": 0.1}
    assert space.drawn({"hidden": (8, 8), "epochs": 10}) == {"hidden": 0}


def test_the_best_is_chosen_on_the_new_seeds_and_luck_is_called_luck():
    def best(*repeats):
        found = judged(
            [Trial(i, {}, repeats=dict(enumerate(each))) for i, each in enumerate(repeats)]
        )
        return found["trial"], found["beats_defaults"]

    assert best([1, 2, 3], [11, 12, 13], [0, 1, 2]) == (1, True)
    assert best([1, 2, 3], [0, 2, 9], [50, 60, None]) == (1, False)
    assert best([5, 5, 5], [5, 5, 5]) == (0, False)


@pytest.mark.slow
def test_a_search_that_is_killed_finishes_every_trial_once_and_finds_what_works(capsys):
    settings = harness.SMALL["ppo"] | {"steps": 640, "learning_rate": 1e-7, "eval_episodes": 20}
    Path("base.yaml").write_text(json.dumps(settings))
    line = "tune ppo probes:Match --config base.yaml --search learning_rate=1e-7,0.03,1e38"
    line += " --trials 9 --leaders 1 --seeds 3 --workers 2 --out search"
    journal, ended = Path("search/search.json"), {}
    again = "resume search --workers 1"
    for arguments, count in [(line, 2), (again, 4), (again, 6)]:
        process = harness.start(*arguments.split())
        harness.wait_until(
            lambda count=count: (
                journal.exists() and len(json.loads(journal.read_text())["trials"]) > count
            )
        )
        process.kill()
        process.wait()
        ended |= {
            t["number"]: t
            for t in json.loads(journal.read_text())["trials"]
            if t["state"] != "running"
        }
    search = covey.resume("search", workers=1, quiet=True)
    assert [trial["number"] for trial in search.trials] == list(range(9))
    assert all(search.trials[n] | {"repeats": {}} == trial for n, trial in ended.items())
    by_rate = {t["params"].get("learning_rate"): t["state"] for t in search.trials}
    assert (by_rate[None], by_rate[1e38]) == ("complete", "failed")
    assert (search.best["params"], search.best["beats_defaults"]) == ({"learning_rate": 0.03}, True)
    assert main(["train", "--config", "search/best.yaml", "--workers", "0", "--out", "best"]) == 0
    assert harness.stored("best").header["hyperparameters"]["learning_rate"] == 0.03
    assert main(["report", "search", "--out", "trials.csv", "--episodes", "5"]) == 0
    assert "defaults on probes:Match, 3 runs" in capsys.readouterr().out

import csv
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import covey
from covey.results.reports import groups
from covey.results.reports.statistics import (
    band,
    bootstrap,
    improvement,
    interquartile_mean,
    pooled_iqm,
    profile,
)
from covey.runs.folder import RunFolder

import harness

pytest.importorskip("matplotlib")


def written(name, scores, tail="", more=(), **settings):
    (run := Path(name)).mkdir(parents=True)
    (run / "run.json").write_text('{"format": 1}')
    settings = {"algorithm": "ppo", "env": "Own-v0", "steps": 300, "seed": 0} | settings
    (run / "config.yaml").write_text(json.dumps(settings))
    records = (
        {"step": 100 * t, "time": t, "learn/loss": 1 / t, "eval/return": score} | dict(more)
        for t, score in enumerate(scores, 1)
    )
    (run / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records) + tail)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], set()
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name.endswith(("href", "src"))}

    def handle_data(self, data):
        self.texts.append(data)


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean(np.array([100, 1, 2, 3, 4, 5, 9, -50])) == 3.5
    assert interquartile_mean(np.array([1, 2, 9])) == 4
    assert interquartile_mean(np.array([0, 1, 2, 6, 100])) == 3


def test_the_bootstrap_matches_a_count_by_hand():
    # A resample of these has k ones with the chances 81, 108, 54, 12 and 1 in 256, and its middle
    # two average 0, 0, ½, 1 and 1. That 1 has 5.1%; with three zeros more, 1 in 7 gives 1.0% for
    # four ones or more, and 6.5% for three or more, where the middle five average 2/5.
    assert bootstrap(pooled_iqm, [np.array([0, 0, 0, 1])]).tolist() == [0, 1]
    assert bootstrap(pooled_iqm, [np.array([0, 0, 0, 0, 0, 0, 1])]).tolist() == [0, 0.4]


def test_profiles_and_the_probability_of_improvement_weigh_each_environment_alike():
    ours, theirs = [np.array([1, 3]), np.array([5])], [np.array([1, 2]), np.array([6, 7, 4])]
    assert profile(ours, np.array([0, 1, 4, 5])).tolist() == [1, 0.75, 0.5, 0]
    assert improvement([*ours, *theirs]) == pytest.approx((2.5 / 4 + 1 / 3) / 2)


def test_labels_are_compared_across_environments_in_every_format():
    for env, scale in {"A-v0": 1, "B-v0": 100}.items():
        for seed in range(2):
            written(f"old/{env}-{seed}", [0, scale * seed], env=env, seed=seed)
            written(f"new/{env}-{seed}", [0, scale * (3 + seed)], env=env, seed=seed, gamma=0.5)
    labels = {"label": ["=1+1", "_new"], "baseline": {"A-v0": "0:4"}}
    found = covey.report("old", "new", **labels).aggregate
    assert {each["label"]: each["iqm"] for each in found["methods"]} == {
        "=1+1": 0.125,
        "_new": 0.875,
    }
    assert [each["probability"] for each in found["improvements"]] == [0]
    assert {"Across environments", "Performance profiles"} < set(Page("report.html").texts)
    for name in ("a.pdf", "a.svg", "a.csv"):
        covey.report("old", "new", out=name, **labels)
    assert Path("a.pdf").read_bytes().startswith(b"%PDF")
    assert "_new (2 runs)" in Page("a.svg").texts
    rows = list(csv.DictReader(Path("a.csv").read_text().splitlines()))
    assert [(row["label"], row["score"]) for row in rows[:2]] == [
        ("'=1+1", "0.0"),
        ("'=1+1", "1.0"),
    ]


def test_runs_are_listed_with_their_states_and_what_tells_them_apart():
    written("runs/a", [1, 2], gamma=0.9)
    written("runs/seeds/b", [1, 2, 3], gamma=0.5, more={"eval/score": 7})
    Path("runs/seeds/b/checkpoints").mkdir()
    Path("runs/seeds/b/checkpoints/step-000000000300.safetensors").touch()
    written("runs/c", [], steps="many")
    with RunFolder("runs/a").locked():
        assert covey.list_runs()[0]["state"] == "training"
    found = [(x["state"], x["steps"], x["score"], x["settings"]) for x in covey.list_runs()]
    assert found == [
        ("stopped", 200, 2, {"gamma": 0.9}),
        ("damaged", None, None, {}),
        ("finished", 300, 7, {"gamma": 0.5}),
    ]


def test_a_band_is_students_interval_of_the_runs_that_reach_so_far():
    runs = [([0, 10, 20], [1, 2, 7]), ([0, 20], [2, 6]), ([0, 10], [3, 6])]
    x, mean, half = band([tuple(map(np.array, run)) for run in runs])
    assert x.tolist() == [0, 10, 20]
    assert mean.tolist() == [2, 4, 6.5]
    assert half == pytest.approx([4.303 / 3**0.5, 4.303 * 2 / 3**0.5, 12.706 / 2], rel=1e-3)


def test_runs_that_end_a_few_steps_apart_are_averaged_there():
    x, mean, _ = band([(np.array([8012]), np.array([1])), (np.array([8029]), np.array([3]))])
    assert (x.tolist(), mean.tolist()) == ([8029], [2])


def test_by_time_runs_that_only_improve_never_seem_to_fall():
    runs = [(start + 4.0 * np.arange(1, 6), 100.0 * np.arange(1, 6)) for start in (40, 1, 1)]
    x, mean, _ = band(runs, holding=True)
    assert (x[0], x[-1]) == (44, 60)
    assert mean.tolist() == pytest.approx([(1000 + 100 * i) / 3 for i in range(1, 6)])


def test_runs_are_grouped_by_all_but_their_seeds_even_in_progress():
    for seed, last in enumerate([1, 2, 3, 10]):
        written(f"runs/a/seed-{seed}", [50, 0, last], seed=seed, gamma=0.9, log_every=seed)
    written("runs/b", [7], tail='{"step": 2', gamma=0.5, more={"eval/dog/return": 3})
    written("runs/c", [], env="Other-v0", gamma=0.9)
    first, second, third = covey.report("runs", "runs/b")
    assert (first["label"], first["iqm"], first["mean"]) == ("ppo, gamma 0.9", 2.5, 4)
    assert (second["scores"], second["interval"], third["iqm"]) == ([7], None, None)
    page = Page("report.html")
    assert {"gamma", "100 of 300", "eval/dog/return", "loss", "Other-v0"} < set(page.texts)
    assert "log_every" not in page.texts
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_names_and_settings_stay_text():
    attack = r"<script>alert(1)<\script> $\frac$ & ü"
    written(attack, [1, 2], env=attack, env_arg={attack: 1}, more={f"learn/{attack}": 1})
    written("other", [1, 2], env=attack, env_arg={attack: 1}, seed=1, hidden={attack: 1})
    covey.report(attack, "other")
    page = Page("report.html")
    assert "script" not in page.tags
    assert page.texts.count(attack) == 3  # the environment, the loss and the run
    covey.report(attack, "other", out="curves.png")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_that_is_no_run_is_refused_before_anything_is_written():
    written("run", [1])
    with pytest.raises(covey.UsageError, match="nowhere is not a run folder"):
        covey.report("run", "nowhere")
    with pytest.raises(covey.UsageError, match=r"should end in \.html"):
        covey.report("run", out="run/config.yaml")
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_tasks_that_an_argument_chooses_are_environments_of_their_own():
    def member(label, game):
        return groups.Member("run", {"env": "suite", "env_arg": {"game": game, "n": 1}}, {}, label)

    def found(*members):
        return [(each.label, each.env) for each in groups.grouped(groups._by_task(list(members)))]

    assert found(*(member(label, game) for label in "AB" for game in "xy")) == [
        (label, f"suite (game {game})") for label in "AB" for game in "xy"
    ]
    assert found(member("A", "x"), member("B", "y")) == [
        ("A", "suite (game x)"),
        ("B", "suite (game y)"),
    ]
    assert found(member("A", "x"), member("B", "x")) == [("A", "suite"), ("B", "suite")]


def test_a_measure_scores_the_runs_and_less_of_it_can_be_better():
    for env in ("A-v0", "B-v0"):
        for name, cost in [("ppo", 1.0), ("sac", 3.0)]:
            more = {"eval/info/cost:sum": cost}
            written(f"runs/{env}-{name}", [cost * 10], more=more, env=env, algorithm=name)
    found = covey.report("runs", minimize="cost:sum", out="scores.csv")
    assert [(each["measure"], each["mean"]) for each in found[:2]] == [
        ("cost:sum", 1),
        ("cost:sum", 3),
    ]
    assert [each["iqm"] for each in found.aggregate["methods"]] == [1, 0]
    with pytest.raises(covey.UsageError, match="did not record heat:max"):
        covey.report("runs", minimize="heat:max")


def test_the_controller_the_limit_and_the_changes_are_drawn_with_legends_below():
    from matplotlib.figure import Figure

    from covey.results.reports import charts

    changes = [{"step": 200, "limit": {"cost": 2}}]
    written("run", [1, 2, 3], more={"eval/info/cost:sum": 3}, limit={"cost": 5}, changes=changes)
    (member,) = groups.members(["run"], ())
    member = replace(member, against={"name": "PI", "measures": {"info/cost:sum": 9}})
    axes = Figure().add_subplot()
    charts.curves(charts.Chart("", "eval/info/cost:sum"), groups.grouped([member]), axes)
    lines = {line.get_label().strip(): np.array(line.get_data()).tolist() for line in axes.lines}
    assert lines["the limit"] == [[0, 200, 300], [5, 2, 2]]
    assert (lines["PI"][1], lines["a change"][0]) == ([9, 9], [200, 200])
    assert axes.get_ylim()[0] < 2 < 9 < axes.get_ylim()[1]
    charts._legend(axes, 3, 2)
    assert axes.get_legend().get_window_extent().y1 < axes.get_window_extent().y0


def test_a_report_plays_the_controller():
    run = harness.train("plants:Valve", "run", limit={"spill": 1})
    (found,) = covey.report(run, against="plants:wide", episodes=4)
    assert found["against"] == {"name": "wide", "mean": pytest.approx(5, abs=0.3)}
    assert {"wide", "the limit"} <= {*Page("report.html").texts}

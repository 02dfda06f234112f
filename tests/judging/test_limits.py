from pathlib import Path

import numpy as np
import plants
import pytest

import covey
from covey.runs.run import unmet_limits
from covey.training import leaders
from covey.training.leaders import Entry

import harness

FIRM = {"eval_episodes": None, "learning_rate": 0.005, "gamma": 0.5}


def entry(step, score, cost, spread=0.0, count=20):
    """Against a limit of 0."""
    swing = np.resize([-1.0, 1.0], count)
    return Entry(
        step, step, (score + 0.01 * swing).tolist(), (cost + spread * swing)[:, None].tolist()
    )


def certified(seeming, truly):
    def play(network, seeds):
        return entry(0, *truly[network], count=len(seeds))

    *earlier, latest = (entry(step, *each) for step, each in enumerate(seeming))
    return leaders.certified(earlier, latest, play, 6, 400)


def test_the_best_within_the_limit_is_chosen_and_needs_a_margin():
    field = [entry(0, 1, -5), entry(1, 2, -1, 0.1), entry(2, 3, -0.1, 1), entry(3, 9, 1)]
    assert leaders.chosen(field[:-1], field[-1]).step == 1
    assert [each.step for each in leaders.with_entry(field[:-1], field[-1])] == [0, 1, 2]


def test_a_lucky_evaluation_does_not_survive_new_episodes():
    found = certified([(1, -2), (5, -1)], truly=[(1, -2), (5, 0.5, 1)])
    assert (found.step, leaders.unmet(found)) == (0, [])


def test_if_none_meets_the_limit_the_nearest_is_marked():
    found = certified([(1, 3), (2, 1), (5, 2)], truly=[(1, 3), (2, 1), (5, 2)])
    assert (found.step, leaders.unmet(found)) == (1, [0])


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 20_000), ("sac", 6000)])
def test_it_spends_its_budget_and_no_more(algorithm, steps):
    """The best opening is the limit's 0.2 at every step, which pays 5 × √0.2."""
    run = harness.train("plants:Valve", "run", algorithm, limit={"spill": 1}, steps=steps, **FIRM)
    assert run.verdict["limits"]["spill"]["met"]
    found = covey.evaluate(run, episodes=100)
    assert 0.8 < found.limits["spill"]["mean"] <= 1
    assert found.mean > 0.9 * 5 * 0.2**0.5


def test_the_unit_of_a_cost_changes_nothing():
    """A power of two, so that not even rounding differs."""
    runs = [
        harness.train("plants:Valve", str(x), env_arg={"unit": x}, limit={"spill": x}, steps=640)
        for x in (1, 1024)
    ]
    assert harness.weights(runs[0]) == harness.weights(runs[1])
    assert runs[0].metrics[-1]["learn/multiplier_spill"] > 0
    assert harness.weights(runs[0]) != harness.weights(
        harness.train("plants:Valve", "free", steps=640)
    )


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_stop_and_its_evaluation_change_nothing(algorithm):
    options = {"limit": {"spill": 1}, "decay_steps": 768, "eval_every": 192, "eval_episodes": None}
    whole = harness.train("plants:Valve", "whole", algorithm, steps=768, **options)
    harness.train("plants:Valve", "parted", algorithm, steps=280, **options)
    assert harness.weights(harness.resume("parted", steps=768)) == harness.weights(whole)


@pytest.mark.slow
def test_a_team_keeps_a_limit():
    options = {"limit": {"cost": 0.1}, "steps": 3000, "against": plants.all_open} | FIRM
    run = harness.train("plants:Valves", "run", "mappo", **options)
    assert run.verdict["limits"]["cost"]["mean"] == 0
    assert run.verdict["against"]["limits"]["cost"] | {"share_over": 1} == {
        "mean": 1,
        "limit": 0.1,
        "share_over": 1,
        "met": False,
    }


def test_a_limit_that_nothing_met_is_said_and_stops_an_export(caplog):
    options = {"limit": {"spill": 1}, "env_arg": {"leak": 1.0}, "target_return": 0}
    run = harness.train("plants:Valve", "run", **options)
    assert run.steps >= 256
    assert "NO POLICY was shown to meet the limit on spill" in caplog.text
    assert covey.list_runs(run.path)[0]["unmet"] == ["spill"]
    caplog.clear()
    covey.load(run)
    assert "was shown to meet the limit on spill" in caplog.text
    pytest.importorskip("onnxruntime")
    with pytest.raises(covey.UsageError, match="limit on spill.*--checkpoint best"):
        covey.export(run, "policy.onnx")
    assert not Path("policy.onnx").exists()
    harness.resume(run, steps=512, limit={"spill": 20})
    assert harness.stored(run).header["ledger"]["unmet"] == []


def test_a_limit_cannot_be_added_in_the_middle():
    run = harness.train("plants:Valve", "run")
    with pytest.raises(covey.UsageError, match="none can be added"):
        harness.resume(run, steps=512, limit={"spill": 1})


def test_eval_tells_the_share_of_episodes_over_a_limit():
    found = covey.evaluate("random", plants.Valve, episodes=200, limit={"spill": 2.5, "t": 15})
    assert found.limits["t"] == {"mean": 15, "limit": 15, "share_over": 0, "met": True}
    assert found.limits["spill"]["share_over"] == pytest.approx(0.5, abs=0.1)


def test_a_cost_that_is_too_rare_to_have_shown_is_allowed_for():
    clean = entry(0, 1, -0.01, count=100)._replace(unseen=[1.0])
    assert leaders.unmet(clean) == [0]
    assert leaders.unmet(entry(0, 1, -0.01, count=400)._replace(unseen=[1.0])) == []


@pytest.mark.parametrize(("limit", "met"), [(0.01, False), (0.1, True), (0, True)])
def test_a_cost_that_never_came_is_cleared_by_as_many_episodes_as_its_limit_needs(limit, met):
    """The run has about 50 episodes, after which a chance of 3 in 50 remains."""
    run = harness.train("plants:Valve", "run", limit={"spill": limit}, env_arg={"unit": 0})
    assert run.verdict["limits"]["spill"] == {
        "mean": 0,
        "limit": limit,
        "share_over": 0,
        "met": met,
    }
    assert unmet_limits(run) == ["spill"] * (not met)


def test_only_new_episodes_clear_a_policy_and_a_callback_gets_those():
    def stop(record, run):
        if "eval/return" in record:
            marks.append(unmet_limits(run.path))
        return not marks

    marks = []
    run = harness.train("plants:Valve", "run", limit={"spill": 9}, callback=stop, eval_every=64)
    assert (marks, unmet_limits(run), run.verdict["step"]) == ([["spill"]], [], run.steps)


def test_a_runs_limit_is_not_met_where_its_key_is_missing():
    run = harness.train("plants:Tracker", "run", limit={"miss": 9})
    with pytest.raises(covey.UsageError, match=r"had info\['miss'\]"):
        covey.evaluate(run, plants.Mute)

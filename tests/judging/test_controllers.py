import csv
import json
from pathlib import Path

import gymnasium as gym
import masked
import numpy as np
import plants
import pytest
from scipy import stats

import covey
from covey.envs.stepping.episodes import Episode
from covey.results.judging import matches
from covey.training.criteria import Criteria

import harness


def test_the_verdict_is_students_paired_test():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 12)) + np.array([[1.5], [0]])
    found = Criteria().compared(ours, theirs, False)
    assert found["interval"] == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    assert found["verdict"] == "better"
    assert Criteria("x:sum", -1).compared(ours, theirs, False)["verdict"] == "worse"


def test_equals_are_seldom_told_apart():
    draws = np.random.default_rng(0).exponential(size=(2000, 2, 10))
    told = [Criteria().compared(*pair, False)["verdict"] != "unclear" for pair in draws]
    assert 0.03 < np.mean(told) < 0.06


def test_a_few_equal_differences_prove_nothing_unless_the_episode_is_the_only_one():
    ones, zeros = np.ones(3), np.zeros(3)
    assert Criteria().compared(ones, zeros, False)["verdict"] == "unclear"
    assert Criteria().compared(ones, zeros, True)["verdict"] == "better"
    assert Criteria().compared(ones, ones, True)["verdict"] == "unclear"


def test_both_play_the_same_seeds():
    """The luck of an episode then cancels."""
    found = covey.evaluate(plants.wide, plants.Valve, against="plants:quarter").against
    assert found["interval"] == pytest.approx([2.5, 2.5])
    assert (found["name"], found["verdict"]) == ("quarter", "better")


def test_a_class_begins_anew_in_each_episode():
    found = covey.evaluate(plants.Ramp, plants.Valve, log_info="spill:sum", episodes=3)
    assert found.info["spill:sum"] == pytest.approx(3)


def test_a_controller_is_given_what_it_names():
    class Told:
        def reset(self, seed=None):
            seen.append(seed)

        def __call__(self, observation, info, env):
            seen.append((observation[0], info["t"], env.unwrapped.t))
            return np.float32([0])

    seen = []
    covey.evaluate(Told(), plants.Valve, episodes=1, seed=4)
    assert seen == [4, *((t, t, t) for t in range(5))]


@pytest.mark.parametrize("offers", ["observation", "info", "method"])
def test_random_play_obeys_a_mask_and_a_controller_must(offers):
    options = {"env_arg": {"offers": offers}, "episodes": 20}
    assert covey.evaluate("random", masked.Doors, **options).lengths == [3] * 20
    with pytest.raises(covey.UsageError, match="the action mask forbids"):
        covey.evaluate("random", masked.Doors, against=lambda seen: 0, **options)


@pytest.mark.parametrize("option", ["against", "init_from"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("plants:raising", "(?s)The controller raising raised.*no sensor.*at step 0"),
        ("plants:too_wide", r"too_wide left the action space.*1\.5"),
        ("plants:quartr", "Did you mean quarter"),
        ("plants:Valve", "cannot be called"),
        ("nowhere", "not a run folder"),
    ],
)
def test_a_bad_controller_is_refused_before_training(option, name, cause):
    with pytest.raises(covey.CoveyError, match=cause):
        harness.train("plants:Valve", "run", **{option: name})
    assert not Path("run").exists()


def test_a_run_ends_with_a_verdict_from_episodes_of_its_own(capfd):
    class Noting(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    seeds, options = [], {"against": "plants:wide", "limit": {"spill": 4}, "steps": 2000}
    run = harness.train("plants:Valve", "run", wrapper=Noting, quiet=False, **options)
    assert run.verdict["episodes"] == 100
    end = min(
        i for i in range(200, len(seeds) + 1) if seeds[i - 200 : i - 100] == seeds[i - 100 : i]
    )
    judged = {*seeds[end - 100 : end]}
    assert len(judged) == 100
    assert not judged & {*seeds[: end - 200]}
    assert judged >= {*seeds[end:]}  # the baselines play some of the same
    told = capfd.readouterr().err
    assert "It loses to wide by " in told
    assert "on 100 new episodes; 0 over the limit." in told
    assert harness.resume(run, wrapper=Noting).verdict == run.verdict
    assert (
        harness.resume(run, wrapper=Noting, against="random").verdict["against"]["name"]
        == "random play"
    )


def test_a_run_whose_controller_has_gone_still_resumes(caplog):
    run = harness.train("plants:Valve", "run", against=lambda seen: np.float32([0]))
    assert covey.evaluate(run).against["verdict"] == "better"
    assert harness.resume("run", steps=512).verdict is None
    assert "ends with no verdict" in caplog.text


def test_another_run_is_a_controller_with_its_own_frames():
    other = harness.train("plants:Valve", "other", frame_stack=2)
    run = harness.train("plants:Valve", "run", against=other)
    assert covey.evaluate(run).against["mean"] == covey.evaluate(other).mean
    with pytest.raises(covey.UsageError, match="other does not fit"):
        harness.train("plants:Tracker", "unfit", against=other)


def test_a_jax_environment_meets_a_controller():
    run = harness.train("batches:Guess", "run", against=lambda seen: seen, actors=1)
    assert run.verdict["against"]["mean"] == 1


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_start_from_a_controller_is_its_clone(algorithm):
    options = {"init_from": "plants:half", "steps": 1000, "keep_every": 100, "hidden": [16]}
    run = harness.train("plants:Tracker", "run", algorithm, **options)
    first = next(record for record in run.metrics if "eval/return" in record)
    assert first["step"] == 200
    for shown in (-0.6, 0.1, 0.7):
        action = covey.load(run, 200).act(np.float32([shown]))
        assert action == pytest.approx([shown / 2], abs=0.02)
    assert run.verdict["against"]["name"] == "half"


@pytest.mark.slow
def test_recording_can_be_stopped_and_is_the_same_on_workers():
    options = {"init_from": "plants:half", "steps": 1000, "hidden": [16], "limit": {"miss": 9}}
    whole = harness.train("plants:Tracker", "whole", "sac", **options)
    parted = harness.train("plants:Tracker", "parted", "sac", time_limit=1e-3, **options)
    assert 0 < parted.steps < 200
    assert harness.weights(harness.resume(parted, workers=2)) == harness.weights(whole)


def test_a_clone_needs_an_algorithm_that_can_start_from_one():
    with pytest.raises(covey.UsageError, match="Only PPO, IMPALA and SAC"):
        harness.train("plants:Valve", "run", "td3", init_from="plants:wide")


def test_each_copy_gets_its_own_value():
    options = {"vary": {"gain": "1:4"}, "log_info": "gain", "envs": 4, "rollout_length": 5}
    episodes = harness.collected("plants:Valve", "ppo", **options)[0].episodes
    assert [each.info["gain"] for each in episodes] == [1, 2, 3, 4]


def test_evaluations_cover_the_range_unless_they_hold_a_value_out():
    options = {"vary": {"gain": "1:2", "leak": [0, 1]}, "log_info": ["gain", "spill:min"]}
    run = harness.train("plants:Valve", "run", **options)
    assert run.metrics[-1]["eval/info/gain"] == 1.5
    found = covey.evaluate(run, episodes=1).scenarios
    assert [each.env_arg for each in found][:3] == [
        {"gain": 1, "leak": 0},
        {"gain": 1, "leak": 1},
        {"gain": 1.25, "leak": 0},
    ]
    held = harness.train("plants:Valve", "held", eval_env_arg={"gain": 9}, **options)
    assert held.metrics[-1]["eval/info/gain"] == 9


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        ("plants:Valve", {"vary": {"gian": "1,2"}}, "takes no argument gian"),
        ("plants:Valve", {"vary": {"gain": "2:1"}}, "should rise"),
        ("plants:Valve", {"vary": {"gain": "1,2,3,4,5"}}, "at least 5 copies"),
        ("plants:Valve", {"vary": {"gain": "1,2"}, "env_arg": {"gain": 1}}, "drop that"),
        ("plants:Sized", {"vary": {"size": "1:2"}}, "size=2 changes the environment's spaces"),
        ("batches:Pure", {"vary": {"pay": "1,2"}, "actors": 1}, "is a JAX environment"),
    ],
)
def test_a_variation_that_cannot_work_is_refused(env, options, cause):
    with pytest.raises(covey.UsageError, match=cause):
        harness.train(env, "run", **options)


@pytest.mark.slow
def test_eval_tabulates_scenarios_and_writes_a_row_for_each_episode():
    line = "eval plants:wide --env plants:Valve --against plants:quarter --limit spill=4 --json"
    line += " --vary gain=1,2 --vary label==A1 --episodes 3 --out rows.csv --log-info pid"
    found = json.loads(harness.start(*line.split(), "--workers", 2).communicate()[0])
    assert [each["env_arg"]["gain"] for each in found["scenarios"]] == [1, 2]
    assert [each["against"]["difference"] for each in found["scenarios"]] == pytest.approx([2.5, 5])
    assert found["limits"] == {"spill": {"mean": 5, "limit": 4, "share_over": 1, "met": False}}
    with Path("rows.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["gain"], row["seed"]) for row in rows] == [(g, s) for g in "12" for s in "012"]
    assert {row["label"] for row in rows} == {"'=A1"}
    assert len({row[f"{side}info/pid"] for row in rows for side in ("", "against/")}) == 2
    alone = covey.evaluate("plants:wide", "plants:Valve", vary={"gain": [1, 2]}, episodes=3)
    assert [float(row["return"]) for row in rows] == alone.returns == found["returns"]


def test_a_match_has_both_seats_and_sampled_play():
    run = harness.train("teams:Nim", "run", "ippo", self_play=True)
    pairs = covey.match(run, "plants:perfect_nim", "random", episodes=41)
    assert [(x["first"], x["second"]) for x in pairs] == [
        ("run", "perfect_nim"),
        ("run", "random play"),
        ("perfect_nim", "random play"),
    ]
    assert all(x["wins"] + x["losses"] == 41 and not x["draws"] for x in pairs)
    opening, replying = pairs[0]["seats"]
    assert (replying["agents"], replying["wins"], replying["losses"]) == (["b"], 0, 20)
    assert 0 < opening["wins"] < 21
    assert pairs[2]["seats"][0]["wins"] == 21


def test_a_match_needs_a_game_and_seats_that_were_learned():
    with pytest.raises(covey.UsageError, match="needs a game"):
        covey.match(harness.train("plants:Valve", "alone"), "random")
    run = harness.train("teams:Pennies", "run", "ippo", opponent={"hider": "random"})
    assert [seat["agents"] for seat in covey.match(run, "random")[0]["seats"]] == [["matcher"]]
    with pytest.raises(covey.UsageError, match="has learned to play hider"):
        covey.match(run, run)


def test_both_meet_the_same_days_of_a_simulator_that_ignores_seeds():
    found = covey.evaluate(plants.quarter, plants.Days, against=plants.quarter)
    assert (found.against["difference"], found.std > 1) == (0, True)
    run = harness.train("plants:Days", "run", against="plants:quarter")
    assert abs(run.verdict["against"]["difference"]) < 2.5


def test_a_resume_judges_against_the_controller_as_it_is_now():
    run = harness.train("plants:Valve", "run", against=lambda seen: np.float32([0]), steps=640)
    again = harness.resume(run, against=lambda seen: np.float32([1]))
    assert [each.verdict["against"]["verdict"] for each in (run, again)] == ["better", "worse"]


def test_a_key_that_eval_does_not_vary_keeps_a_value_of_training():
    run = harness.train("plants:Valve", "run", vary={"gain": "3:5", "leak": [0, 1]})
    assert covey.evaluate(run, vary={"leak": [2]}, log_info="gain").info == {"gain": 4}


@pytest.mark.parametrize(
    ("env", "loose", "exact"),
    [
        ("Pendulum-v1", lambda seen: 0.5, lambda seen: np.float32([0.5])),
        ("CartPole-v1", lambda seen: seen[2] > 0, lambda seen: int(seen[2] > 0)),
    ],
)
def test_a_controllers_action_reaches_the_environment_in_the_spaces_own_type(env, loose, exact):
    assert covey.evaluate(loose, env, against=exact, episodes=2).against["difference"] == 0


def test_both_sides_of_a_comparison_are_held_to_the_action_space():
    with pytest.raises(covey.CoveyError, match="left the action space"):
        covey.evaluate(lambda seen: 0.7, "CartPole-v1", against="random", episodes=2)


def test_allies_cannot_play_a_match():
    games = [Episode(x, 1, {}, agents={"a": x, "b": x}) for x in (1.0, 2.0)]
    with pytest.raises(covey.UsageError, match="they are allies"):
        matches._outcomes(games, ("a",))

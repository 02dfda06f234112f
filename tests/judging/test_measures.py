import numpy as np
import plants
import pytest

import covey
from covey.envs.stepping.episodes import Episode, means, tally

import harness
import privileged

EVERY = [f"cost:{how}" for how in ("sum", "mean", "max", "min", "last")] + ["cost"]


def expected(length):
    """`Metered` costs 10, 20, 30 and so on."""
    values = [5 * length * (length + 1), 5 * (length + 1), 10 * length, 10, *[10 * length] * 2]
    return dict(zip(EVERY, values, strict=True))


def test_each_measure_of_an_episode():
    found = covey.evaluate("random", privileged.Metered, episodes=1, log_info=EVERY)
    assert found.info == expected(found.lengths[0])


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_training_measures_every_form_of_copy(mode):
    env, arguments = (privileged.meters, {"mode": mode}) if mode else (privileged.Metered, {})
    options = {"env_arg": arguments, "log_info": EVERY, "envs": 2, "rollout_length": 32}
    episodes = harness.collected(env, "ppo", **options)[0].episodes
    assert len(episodes) > 6
    assert [each.info for each in episodes] == [expected(each.length) for each in episodes]


def test_a_team_has_its_agents_mean_and_their_extremes():
    def play(seen):
        return {"a": 1, "b": 0}

    found = covey.evaluate(play, plants.Valves, log_info=["cost:sum", "cost:max", "cost:min"])
    assert found.info == {"cost:sum": 0.5, "cost:max": 1, "cost:min": 0}


def test_an_episode_without_the_key_has_a_sum_of_zero_and_no_largest():
    found = means(tally([Episode(0, 1, {"x:sum": 4, "x:max": 4}), Episode(0, 1, {})]))
    assert (found["info/x:sum"], found["info/x:max"]) == (2, 4)


@pytest.mark.parametrize("spoil", ["high", [1, 2], np.nan])
def test_a_cost_that_is_no_number_is_named(spoil):
    with pytest.raises(covey.UsageError, match=r"spill:sum needs a finite number.*info\['spill'\]"):
        covey.evaluate(plants.wide, lambda: plants.Valve(spoil=spoil), limit={"spill": 1})


def test_infos_of_turns_are_not_summed():
    with pytest.raises(covey.UsageError, match="take turns"):
        covey.evaluate("random", "teams:Nim", log_info="cost:sum")


def test_the_best_policy_goes_by_the_measure_and_not_by_the_return():
    options = {"minimize": "spill:sum", "steps": 1280, "learning_rate": 0.01, "eval_every": 320}
    run = harness.train("plants:Valve", "run", **options)
    scored = [record for record in run.metrics if "eval/score" in record]
    assert all(record["eval/score"] == record["eval/info/spill:sum"] for record in scored)
    assert scored[0]["eval/score"] < scored[-1]["eval/score"] - 0.2
    assert run.policy.step == scored[0]["step"]
    assert run.eval_return == scored[-1]["eval/return"]
    found = covey.evaluate(run)
    assert (found.measure, found.score) == ("spill:sum", pytest.approx(scored[0]["eval/score"]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"maximize": "spil:sum"}, r"--maximize needs info\['spil'\].*Did you mean spill"),
        ({"limit": {"heat": 1}}, r"--limit needs info\['heat'\].*It had: end, gain"),
        ({"limit": {"heat": 1}, "restore": "reset"}, r"No step .* had info\['heat'\]"),
        ({"maximize": "length", "minimize": "t:max"}, "Keep one"),
        ({"limit": {"spill": "much"}}, "should be a valid number"),
        ({"limit": {"spill": 1}, "algorithm": "td3"}, "TD3 cannot train within a --limit"),
        ({"limit": {"spill": 1}, "eval_episodes": 0}, "needs evaluations"),
        ({"limit": {"spill": 1}, "env_arg": {"spoil": "high"}}, "needs a finite number"),
    ],
)
def test_mistakes_name_their_cause(options, cause):
    with pytest.raises(covey.UsageError, match=cause):
        harness.train("plants:Valve", "run", **options)


def test_a_key_that_comes_only_at_the_end_is_found():
    setup, _ = harness.started("plants:Valve", maximize="end:last")
    assert setup.worker_config.log_info == ("end:last",)


def test_eval_refuses_a_key_that_never_comes():
    with pytest.raises(covey.UsageError, match=r"had info\['heat'\]"):
        covey.evaluate(plants.wide, plants.Valve, limit={"heat": 1})


@pytest.mark.slow
def test_a_search_goes_by_the_measure():
    pytest.importorskip("optuna")
    options = harness.small(steps=640, minimize="spill:sum", quiet=True, workers=1)
    search = {"search": {"learning_rate": [1e-6]}, "trials": 2, "leaders": 1, "seeds": 2}
    found = covey.tune("ppo", "plants:Valve", out="search", learning_rate=0.03, **options | search)
    assert found.best["params"] == {"learning_rate": 1e-6}
    assert found.best["mean"] == pytest.approx(2.5, abs=0.1)
    assert found.best["defaults"]["mean"] > 3

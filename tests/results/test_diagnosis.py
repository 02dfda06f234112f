import shlex
from pathlib import Path

import gymnasium as gym
import mistaken
import numpy as np
import pytest
from mistaken import Oven

import covey
from covey.cli.main import main
from covey.networks.statistics import explained_variance
from covey.results.diagnosis import history, records
from covey.results.judging import inspection
from covey.results.settings import InspectSettings

import harness
import probes
import teams

LEARNING = {"envs": 16, "rollout_length": 32, "batch_size": 128, "epochs": 4, "hidden": [16]}
LEARNING |= {"learning_rate": 0.01, "actors": 1, "steps": 10_000}


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(inspection, "EPISODES", 20)
    monkeypatch.setattr(history, "_STEPS", 2000)
    monkeypatch.setattr(history, "_ROUNDS", 2)


def findings(run, steps=12_000):
    return {each["kind"]: each for each in covey.diagnose(run, steps=steps).findings}


def warnings(env, **arguments):
    return " ".join(inspection.inspect(env, InspectSettings(env_arg=arguments))["warnings"])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("stuck", "observation['kelvin'] (273) never changed"),
        ("loose", "Other values of the action['fan'] changed no observation and no reward"),
        ("idle", "action['fan'] changed no observation"),
        ("unpaid", "The reward was 0 at each of 400 steps"),
        ("limit", "20 of 20 episodes were terminated at step 20"),
    ],
)
def test_inspect_names_what_random_play_reveals(mistake, words):
    assert words in warnings(Oven, mistake=mistake)


def test_inspect_finds_an_option_that_is_another():
    assert "1 = 3 of the action" in warnings(mistaken.Gearbox)


@pytest.mark.parametrize("env", [Oven, mistaken.Orchard, mistaken.Ledge])
def test_inspect_spares_a_set_point_and_an_end_that_the_observation_shows(env):
    assert warnings(env) == ""


def test_inspect_shows_each_entrys_range_and_which_one_does_not_repeat():
    class Noisy(Oven):
        def seen(self):
            seen = super().seen()
            seen["wanted"][1] += np.random.default_rng().normal() * (self.t > 2)
            return seen

    found = inspection.inspect(Noisy, InspectSettings())
    assert "another observation['wanted'][1] at step 3 of seed 0" in found["warnings"][-1]
    wanted, noise = found["fields"][1]["entries"]
    assert 440 < wanted["low"] < wanted["high"] < 560
    assert noise["std"] == pytest.approx(900 / 12**0.5, rel=0.15)


def test_a_sound_run_has_no_finding_and_is_shown_what_it_depends_on(capsys):
    run = harness.train(Oven, "run", **LEARNING | {"steps": 20_000}, quiet=False)
    closing = capsys.readouterr().err
    assert "It beats random play" in closing
    assert "Train on" in closing
    assert "diagnose" not in closing
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    Oven.steps_taken = 0
    found = covey.diagnose(run, steps=9000)
    assert {each["kind"] for each in found.findings} <= {"still-improving"}
    assert 0 < Oven.steps_taken <= found.steps <= 9000
    assert list(found.depends_on)[-1] == "observation['wanted'][1]"
    assert found.depends_on["observation['wanted'][1]"] < 0.15
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_a_reward_of_the_wrong_sign_shows_in_the_closing_lines_the_report_and_the_diagnosis(capsys):
    harness.train(Oven, "quiet", **LEARNING, reward=mistaken.negated)
    quiet = harness.weights("quiet")
    run = harness.train(Oven, "run", **LEARNING, reward=mistaken.negated, quiet=False)
    closing = capsys.readouterr().err
    assert "NO BETTER than random play" in closing
    assert "covey diagnose run" in closing
    assert "Train on" not in closing
    assert 0 < run.verdict["baseline_steps"] <= run.steps / 20
    assert harness.weights(run) == quiet
    assert all(x["train/learned_return"] == pytest.approx(-x["train/return"]) for x in run.metrics)

    (group,) = covey.report(run, out="report.html")
    assert {each["kind"] for each in group["findings"]} >= {"not-learning", "reward-opposes-score"}
    assert "reward-opposes-score" in Path("report.html").read_text()

    assert main(["diagnose", "run", "--steps", "3000"]) == 0
    assert "1. reward-opposes-score" in capsys.readouterr().out
    first = covey.diagnose("run", steps=3000).findings[0]
    assert main([*shlex.split(first["command"])[1:], "--out", "cured", "--workers", "0"]) == 0
    assert covey.evaluate("cured", against="random").against["verdict"] == "better"


def test_the_baselines_take_a_twentieth_of_the_steps_at_most(capsys):
    run = harness.train(Oven, "run", steps=300, quiet=False)
    assert (run.verdict["baselines"], run.verdict["baseline_steps"]) == ([], 0)
    assert "covey diagnose" in capsys.readouterr().err


def test_a_simulator_that_a_constant_action_breaks_costs_only_that_comparison(caplog):
    options = LEARNING | {"steps": 5000, "env_arg": {"mistake": "crash"}, "quiet": False}
    run = harness.train(Oven, "run", **options)
    assert run.steps >= 5000
    assert "The solver failed" in caplog.text
    found = covey.diagnose(run, steps=3000)
    assert "The solver failed" in found.untried[0]
    assert [each["kind"] for each in found.baselines] == ["random", "constant", "untrained"]


def test_no_action_is_sent_to_a_rig():
    options = {"restore": "reset", "env_arg": {"mistake": "unpaid"}, "steps": 2000, "quiet": False}
    run = harness.train(Oven, "run", **options)
    assert run.verdict["baselines"] is None
    Oven.steps_taken = 0
    assert list(findings(run)) == ["no-reward"]
    assert Oven.steps_taken == 0


@pytest.mark.parametrize(
    ("env", "options", "kind", "words"),
    [
        (mistaken.Orchard, {"gamma": 0.8}, "short-horizon", "--gamma 0.995"),
        (mistaken.Ledge, {}, "quitting-pays", "ends its episodes after"),
        (mistaken.Corridor, {}, "greedy-stuck", "--stochastic"),
        (mistaken.Cart, {}, "hidden-state", "--frame-stack 4"),
        (Oven, {"env_arg": {"mistake": "late"}}, "hidden-state", "the latest actions"),
        (Oven, {"env_arg": {"mistake": "frozen"}}, "dead-observation", "['kelvin']"),
        (Oven, {"learning_rate": 1e-9}, "not-learning", "--learning-rate 1e-09"),
    ],
)
def test_a_mistake_is_found_with_its_cure(env, options, kind, words):
    found = findings(harness.train(env, "run", **LEARNING | options), 20_000)
    assert words in found[kind]["evidence"] + found[kind]["cure"]


def test_hurrying_to_a_goal_is_no_quitting():
    run = harness.train(mistaken.Ledge, "run", **LEARNING, env_arg={"prize": 5})
    assert covey.evaluate(run).lengths[0] < 10
    assert "quitting-pays" not in findings(run, 3000)


def test_a_field_that_differs_only_between_scenarios_is_not_dead():
    class Shown(probes.Constant):
        def step(self, action):
            return probes.vector(self.reward), self.reward * action, False, False, {}

        def reset(self, *, seed=None, options=None):
            return probes.vector(self.reward), {}

    run = harness.train(Shown, "run", vary={"reward": [0.2, 0.7]}, max_episode_steps=10)
    assert "dead-observation" not in findings(run, 2000)


def test_a_dead_action_of_one_agent_is_named():
    class Deaf(teams.Mixed):
        def step(self, actions):
            return super().step(actions | {"chooser_1": self.action_space("chooser_1").start})

    run = harness.train(Deaf, "run", "ippo")
    assert "the action of chooser_1 changed no" in findings(run, 4000)["dead-action"]["evidence"]


def test_only_a_curve_that_still_rises_needs_more_steps():
    def kinds(curve):
        noise = np.random.default_rng(0).normal(0, 0.02, 40)
        rows = [{"step": i + 1, "train/return": curve(i / 40) + x} for i, x in enumerate(noise)]
        return [each.kind for each in records.findings("run", {"steps": 40}, rows, {"steps": 40})]

    assert kinds(lambda x: x**2) == ["still-improving"]
    assert kinds(lambda x: min(4 * x, 1)) == kinds(lambda x: 0) == []


def test_explained_variance_ignores_a_bias_and_invalid_rows():
    target, valid = np.float32([1, 2, 3, 99]), np.array([True, True, True, False])
    assert explained_variance(target + 5, target, valid) == pytest.approx(1)
    assert explained_variance(target / 2, target, valid) == pytest.approx(0.75)
    assert np.isnan(explained_variance(target, 0 * target, valid))


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "sac", "td3"])
def test_the_metrics_have_what_practitioners_look_for(algorithm):
    record = harness.train("Pendulum-v1", "run", algorithm, max_episode_steps=20).metrics[-1]
    assert record["learn/explained_variance"] <= 1
    assert min(record["learn/gradient_norm"], record["learn/critic_gradient_norm"]) > 0
    assert record["train/actions_at_bound"] < 0.2


def test_actions_beyond_a_bound_count_as_at_it():
    options = {"distribution": "gaussian", "initial_std": 1, "rollout_length": 256}
    run = harness.train(gym.make("Pendulum-v1"), "run", **options, envs=1, actors=1)
    assert run.metrics[0]["train/actions_at_bound"] == pytest.approx(0.327, abs=0.08)

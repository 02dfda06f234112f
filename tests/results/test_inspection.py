import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import covey
from covey.algorithms import registry
from covey.results.judging import advice, inspection
from covey.results.settings import InspectSettings
from covey.spec import Continuous, Field, Spec

import harness
import probes
import simulators
import teams
from simulators import Scripted


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(inspection, "EPISODES", 5)
    monkeypatch.setattr(inspection, "SECONDS", 0.2)


def inspect(env, **options):
    return inspection.inspect(env, InspectSettings(**options))


TIDY = ["CartPole-v1", "FrozenLake-v1", probes.Nested, probes.Spot, teams.Mixed, teams.Shifts]
TIDY += [simulators.GlobalNumpy, simulators.Seat, simulators.Keyed]


def test_copies_that_share_a_generator_are_found_out():
    shared = {}

    class Sharing(probes.Constant):
        def reset(self, *, seed=None, options=None):
            shared["rng"] = np.random.default_rng(seed)
            return super().reset(seed=seed)

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, shared["rng"].random(), *rest

    found = inspect(Sharing, max_episode_steps=5)
    assert not found["repeatable"]
    assert "share a simulator or a random generator" in found["warnings"][0]
    assert "--isolate" in found["recommended"]


@pytest.mark.parametrize("env", TIDY)
def test_a_sound_environment_raises_no_alarm(env):
    found = inspect(env)
    assert (found["warnings"], found["repeatable"]) == ([], True)


@pytest.mark.parametrize("late", [{"observation": np.zeros(3)}, {"reward": np.nan}])
def test_a_fault_late_in_an_episode_is_a_mistake(late):
    with pytest.raises(covey.UsageError, match="step 3 of the episode with seed [01]"):
        inspect(lambda: Scripted(**late))


def built_at_random():
    return Scripted(reward=np.random.default_rng().random())


@pytest.mark.parametrize("env", [probes.Unseeded, simulators.Curriculum, built_at_random])
def test_an_environment_that_does_not_repeat_is_said_not_to(env):
    found = inspect(env)
    assert found["repeatable"] is False
    assert "The same seed and actions gave another" in found["warnings"][0]


def test_a_saved_curriculum_needs_no_warning_and_hardware_is_not_made_to_repeat():
    found = inspect(simulators.Saved)
    assert (found["restore"], found["warnings"]) == ("state", [])
    assert inspect(probes.Unseeded, restore="reset")["repeatable"] is None


def test_it_says_how_each_field_is_read():
    space = Dict(a=Discrete(7), b=Box(0, 1, (2, 3)), c=Box(0, 255, (8, 9, 3), np.uint8))
    space.seed(0)
    found = inspect(lambda: Scripted(space, space.seed(0) and space.sample()))
    assert [(each["kind"], each["reading"]) for each in found["fields"]] == [
        ("one-hot", "a one-hot of 7 numbers in all"),
        ("vector", "a vector of 6"),
        ("image", "an image of 8 × 9 with 3 channels, from 0 to 255"),
    ]


def grid_of_codes():
    return Scripted(Box(0, 255, (7, 7), np.uint8), 2 * np.eye(7, dtype=np.uint8))


class Centred(gym.ObservationWrapper):
    mean = 0

    def observation(self, observation):
        self.mean += 0.1 * (observation - self.mean)
        return observation - self.mean


class NeverDrawn(Scripted):
    def __init__(self):
        super().__init__(Box(0, 255, (5, 5), np.uint8), 255 * np.eye(5, dtype=np.uint8))

    def step(self, action):
        observation, *_ = super().step(action)
        return observation, 0.0, self.t == 60, False, {}


def test_inspect_and_train_both_warn_of_an_image_that_no_step_changes(caplog):
    assert "steps changed the observation" in "".join(inspect(NeverDrawn)["warnings"])
    harness.train(NeverDrawn, "run", steps=128)
    assert caplog.text.count("steps changed the observation") == 1


def test_a_faint_image_is_warned_of_only_where_it_is_not_standardised(caplog):
    for normalizes in (True, False):
        harness.train(grid_of_codes, f"{normalizes}", steps=1, normalize_observations=normalizes)
        assert ("but only 0 to 2 were seen" in caplog.text) != normalizes


@pytest.mark.parametrize(
    "wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward, Centred]
)
def test_inspect_and_train_both_refuse_a_wrapper_with_statistics(wrapper):
    for call in (inspect, harness.started):
        with pytest.raises(covey.UsageError, match=f"{wrapper.__name__} keeps running"):
            call("CartPole-v1", wrapper=(wrapper, probes.halved))


def test_a_value_outside_its_bounds_is_only_a_warning():
    (warning,) = inspect(lambda: Scripted(observation=[0, 7]))["warnings"]
    assert "observation[1] was 7.0, outside its bounds of 0.0 to 1.0" in warning


@pytest.mark.parametrize(
    ("env", "options", "command"),
    [
        ("probes:Bits", {"env_arg": {"size": 3}}, "dqn probes:Bits --hindsight --env-arg size=3"),
        (
            "masked:Doors",
            {"env_arg": {"offers": "info"}},
            "ppo masked:Doors --env-arg 'offers=\"info\"'",
        ),
    ],
)
def test_the_command_that_it_recommends_has_what_the_environment_needs(
    env, options, command, monkeypatch
):
    monkeypatch.setattr(advice, "_OFF_POLICY", 1)  # however busy this machine is
    monkeypatch.setattr(advice, "_SAMPLE_EFFICIENT", 1)
    assert (
        inspection.inspect(env, InspectSettings(**options))["recommended"]
        == f"covey train {command}"
    )


@pytest.mark.parametrize(
    ("seconds", "bounded", "command"),
    [
        (1e-4, True, "ppo Env"),
        (1e-3, True, "sac Env"),
        (0.1, True, "sac Env --preset sample-efficient --steps 1e5"),
        (0.1, False, "ppo Env --distribution gaussian"),
    ],
)
def test_the_dearer_a_step_the_more_computation_is_recommended(seconds, bounded, command):
    spec = Spec((Field((3,), "float32"),), Continuous(2, bounded))
    found, _ = advice.recommended(
        "Env", InspectSettings(), spec, registry.fitting(spec), seconds, False, None
    )
    assert found == f"covey train {command}"

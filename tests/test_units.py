"""The units and origins of observations, actions and rewards make no difference to learning."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.algorithms.rewards import Paid, first_scale
from covey.envs.spaces.translation import Spaces, View
from covey.experience import Observation
from covey.networks.encoder import Encoder
from covey.networks.statistics import Spread

import harness

AS_IT_IS = {"size": 1.0, "offset": 0.0, "pay": 1.0, "constant": 0.0}


class Level(gym.Env):
    """Bring a level to 0 in six steps. It shows the level, the step, and a constant."""

    def __init__(self, discrete, size, offset, pay, constant):
        self.sizes, self.offset = np.array([size, 1 / size, size]), offset
        self.pay, self.constant = pay, constant
        self.observation_space = Box(-np.inf, np.inf, (3,), np.float64)
        ends = (size * (offset + end) for end in (-1, 1))
        self.action_space = Discrete(3) if discrete else Box(*ends, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.t = self.np_random.normal(), 0
        return self.shown(self.level, 0), {}

    def shown(self, level, t):
        return self.sizes * (np.array([level, t, 7]) + self.offset)

    def push(self, action):
        return action - 1 if np.ndim(action) == 0 else action[0] / self.sizes[0] - self.offset

    def step(self, action):
        self.level, self.t = 0.8 * self.level + 0.5 * self.push(action), self.t + 1
        reward = self.pay * (self.constant - self.level**2)
        return self.shown(self.level, self.t), reward, False, self.t == 6, {}


class Levels:
    possible_agents = ("a", "b")

    def __init__(self, **units):
        self.one, self.two = Level(**units), Level(**units)

    def observation_space(self, agent):
        return self.one.observation_space

    def action_space(self, agent):
        return self.one.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return {"a": self.one.reset(seed=seed)[0], "b": self.two.reset(seed=seed + 1)[0]}, {}

    def step(self, actions):
        pairs = zip(self.one.step(actions["a"]), self.two.step(actions["b"]), strict=True)
        seen, paid, stops, cuts, infos = (dict(zip("ab", each, strict=True)) for each in pairs)
        self.agents = [] if cuts["a"] else self.agents
        return seen, dict.fromkeys("ab", paid["a"] / 2 + paid["b"] / 2), stops, cuts, infos

    def close(self):
        pass


def learned(out, algorithm, discrete, options, units):
    """The weights that were trained, and the return in the first units."""
    env = Levels if algorithm in ("mappo", "ippo", "maddpg", "qmix") else Level
    options = {"actors": 1, "steps": 160, "eval_episodes": 3} | options
    run = harness.train(env, out, algorithm, env_arg={"discrete": discrete} | units, **options)
    arrays = harness.stored(run).arrays
    weights = [
        x.ravel() for k, x in sorted(arrays.items()) if k.startswith("policy") and "weight" in k
    ]
    return np.concatenate(weights), run.eval_return / units["pay"] - 6 * units["constant"]


UNITS = st.fixed_dictionaries(
    {
        "size": st.sampled_from([1e-6, 3e4]),
        "offset": st.sampled_from([1e9, -273.15]),
        "pay": st.sampled_from([1e-7, 1e6]),
        "constant": st.sampled_from([-300.0, 100.0]),
    }
)
PRESET = {"preset": "sample-efficient", "updates_per_step": 0.25}
CASES = [(name, name in ("dqn", "apex", "qmix", "ippo"), {}) for name in harness.SMALL]
CASES += [("sac", True, {}), ("sac", False, PRESET | {"critic_hidden": [8]}), ("dqn", True, PRESET)]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "discrete", "options"), CASES)
def test_units_make_no_difference(algorithm, discrete, options, tmp_path_factory):
    weights, score = learned("usual", algorithm, discrete, options, AS_IT_IS)

    @settings(max_examples=2)
    @given(UNITS)
    def is_the_same(units):
        other = learned(tmp_path_factory.mktemp("other"), algorithm, discrete, options, units)
        np.testing.assert_allclose(other[0], weights, atol=1e-3)
        assert other[1] == pytest.approx(score, rel=1e-2)

    is_the_same()


@pytest.mark.slow
def test_an_origin_holds_in_a_resume_a_warm_start_an_export_and_a_q_function():
    units = {"discrete": False} | AS_IT_IS | {"offset": 1e9}
    options = {"env_arg": units, "decay_steps": 256, "actors": 1}
    whole = harness.train(Level, "whole", "td3", **options)
    run = harness.resume(harness.train(Level, "run", "td3", steps=128, **options), steps=256)
    assert harness.weights(run) == harness.weights(whole)
    seen = [Level(**units).shown(level, 2) for level in (-1, 1)]
    actions = np.array([run.policy.act(each) for each in seen])
    assert actions[0] != actions[1]
    assert len(set(covey.load_q(run)(seen, [actions[0]] * 2))) == 2
    moved = options | {"env_arg": units | {"offset": 1e9 + 5}, "steps": 1}
    assert (
        harness.train(Level, "next", "td3", init_from="run", **moved).config["origins"]
        == (run.config["origins"])
    )
    onnxruntime = pytest.importorskip("onnxruntime")
    covey.export(run, "run.onnx")
    (exported,) = onnxruntime.InferenceSession("run.onnx").run(None, {"observation": seen})
    np.testing.assert_allclose(exported - 1e9, actions - 1e9, atol=1e-5)


@given(st.floats(1e-15, 1e15), st.floats(-100, 100))
@settings(max_examples=10)
def test_a_spread_is_that_of_all_its_rows_in_any_unit(size, offset):
    rows = np.random.default_rng(0).normal(size=(3, 20, 1))
    spread = Spread.create(1)
    for part in np.float32(size * (rows + offset)):
        spread = spread.including(part, np.ones(20, bool))
    found = spread.standardized(np.float32(size * (rows + offset)))
    np.testing.assert_allclose(found, (rows - rows.mean()) / rows.std(), atol=1e-3)


def encoded(space, rows, view=View()):  # noqa: B008
    spec = Spaces(space, Discrete(2), view).spec
    seen = Observation(spec.names, [np.array(each)[:, None] for each in rows])
    rollout = harness.rollout_of([0] * (len(rows[0]) - 1))._replace(observation=seen)
    return Encoder.create(spec, True).including(rollout), spec


def test_flags_stay_flags():
    encoder, _ = encoded(MultiBinary(2), [[[1, 0], [1, 1], [1, 0]]])
    assert encoder([np.int8([1, 0])]).vector.tolist() == [1, 0]


def test_a_goal_that_never_varied_is_read_as_the_achieved_ones_are():
    space = Dict(achieved_goal=Box(0, 9, (1,)), desired_goal=Box(0, 9, (1,)))
    encoder, _ = encoded(space, np.float32([[[1], [3], [0]], [[5], [5], [5]]]))
    achieved, desired = encoder([np.float32([2]), np.float32([2])]).vector
    assert achieved == desired == pytest.approx((2 - 3.5) / np.std([1, 3, 5, 5]))


def scale_after(*rollouts):
    scale, running = first_scale(Spaces(Discrete(2), Discrete(2)).spec, 1, "reward", True)
    for rollout in rollouts:
        scale, running = scale.moved(Paid.of(rollout), running, 0.99)
    return scale


def test_a_first_rare_reward_is_not_blown_up():
    scale = scale_after(harness.rollout_of([0] * 10_000 + [1], terminal=[5, 10_001]))
    assert (scale.origin, scale.factor) == (0, pytest.approx(10))


def test_a_constant_is_taken_off_only_while_it_changes_no_decision():
    assert scale_after(harness.rollout_of([5, 7, 0, 9], terminal=[2])).origin == pytest.approx(7)
    assert scale_after(harness.rollout_of([5] * 6, terminal=[2, 6])).origin == 0


def test_a_cost_that_has_never_varied_stays_so_that_the_unvisited_looks_best():
    toll = scale_after(harness.rollout_of([-30] * 6))
    assert (toll.origin, toll.factor * -30) == (0, pytest.approx(-1))
    assert scale_after(harness.rollout_of([-30, -10])).origin == pytest.approx(-20)


def test_freezing_spares_a_feature_that_has_never_varied():
    rows = np.ones(2, bool)
    frozen = Spread.create(2).including(np.float32([[1, 20], [3, 20]]), rows).frozen()
    later = frozen.including(np.float32([[50, 15], [90, 25]]), rows)
    np.testing.assert_allclose(later.standardized(np.float32([3, 25])), [1, 2**0.5], rtol=1e-5)

"""Action masks, from the environment to the exported policy. An illegal action raises."""

import functools
import runpy
from typing import ClassVar

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from masked import Doors, Duel

import covey
from covey.envs.spaces import masks
from covey.envs.spaces.translation import Spaces, View
from covey.networks import distributions
from covey.networks.critics import QNetwork
from covey.networks.policies import EpsilonGreedyHead, Exploration
from covey.results.judging.inspection import inspect
from covey.results.settings import InspectSettings

import harness
from probes import vector

FLAGS = [1, 0, 1, 0, 1]
RECURRENT = {"recurrent": True, "memory_size": 4}


@pytest.mark.parametrize(
    ("action", "given"),
    [
        (Discrete(5), np.float32(FLAGS)),
        (MultiDiscrete([3, 2]), [bool(flag) for flag in FLAGS]),
        (MultiDiscrete([3, 2]), (np.int8(FLAGS[:3]), np.int8(FLAGS[3:]))),
        (Tuple([Discrete(3), Box(0, 1), Discrete(2)]), (FLAGS[:3], None, FLAGS[3:])),
        (Dict(a=Discrete(3), b=Discrete(2), c=Box(0, 1)), {"b": FLAGS[3:], "a": FLAGS[:3]}),
        (Tuple([Discrete(3), Dict(a=Discrete(2))]), (FLAGS[:3], {"a": FLAGS[3:]})),
    ],
)
def test_every_usual_form_is_read_as_the_same_flags(action, given):
    spaces = Spaces(Box(0, 1), action, View(action_mask="info"))
    assert spaces.masks(spaces.checked(vector(0), given)).tolist() == FLAGS


def test_a_mask_in_the_observation_follows_the_actions_order():
    mask = Dict([("b", MultiBinary(2)), ("a", MultiBinary(3))])
    action = Dict(a=Discrete(3), b=Discrete(2))
    spaces = Spaces(Dict(action_mask=mask), action, View(action_mask="auto"))
    observation = {"action_mask": {"a": FLAGS[:3], "b": FLAGS[3:]}}
    assert spaces.masks(spaces.checked(observation)).tolist() == FLAGS


def test_a_nested_mask_follows_the_actions_order_too():
    mask = Dict(fire=MultiBinary(2), move=Tuple([MultiBinary(2), MultiBinary(1)]))
    action = Dict([("move", MultiDiscrete([2, 1])), ("fire", Discrete(2))])
    spaces = Spaces(Dict(action_mask=mask), action, View(action_mask="auto"))
    observation = {"action_mask": {"move": ([1, 0], [1]), "fire": [0, 1]}}
    assert spaces.masks(spaces.checked(observation)).tolist() == FLAGS


def test_a_nan_does_not_make_an_illegal_action_the_likeliest():
    policy = distributions.categorical(np.full((1, 3), np.nan), (3,), np.array([[0, 0, 1]], bool))
    assert policy.greedy().item() == policy.sample(np.full((1, 3), 0.5)).item() == 2


def test_a_masked_distribution_is_the_renormalised_one():
    logits, legal = np.log(np.float32([[1, 5, 3, 2, 2]])), np.array([FLAGS], bool)
    policy = distributions.categorical(logits, (3, 2), legal)
    np.testing.assert_allclose(policy.probabilities(), [[[0.25, 0, 0.75], [0, 1, 0]]], atol=1e-6)
    assert policy.entropy()[0] == pytest.approx(-0.25 * np.log(0.25) - 0.75 * np.log(0.75))
    gradient = jax.grad(lambda x: distributions.categorical(x, (3, 2), legal).entropy()[0])(logits)
    assert (gradient != 0).tolist() == [[True, False, True, False, False]]

    bits = distributions.bernoulli(np.float32([[9, -9, 0]]), np.array([[1, 0, 0, 1, 1, 1]], bool))
    np.testing.assert_allclose(bits.probabilities(), [[[1, 0], [0, 1], [0.5, 0.5]]])
    assert bits.entropy()[0] == pytest.approx(np.log(2))
    assert bits.log_prob(np.array([[0, 1, 1]]))[0] == pytest.approx(np.log(0.5))


def test_random_actions_are_uniform_over_the_legal_ones():
    rng, legal = np.random.default_rng(0), np.tile(np.array(FLAGS, bool), (30_000, 1))
    head = EpsilonGreedyHead(QNetwork(lambda x: x, dueling=False), np.float32(0.3))
    q = np.tile(np.float32([0, 9, 1, 9, 0]), (30_000, 1))
    explored, _ = head.explore(q, Exploration(rng.random((30_000, 2)), None), legal)
    np.testing.assert_allclose(
        np.bincount(explored[:, 0]) / 30_000, [0.1, 0, 0.8, 0, 0.1], atol=0.01
    )
    np.testing.assert_allclose(head.probabilities(q, legal)[0, 0], [0.1, 0, 0.8, 0, 0.1], atol=1e-6)
    at_random = masks.random_action(covey.parts.Choices((5,)), legal, rng, 30_000)
    np.testing.assert_allclose(np.bincount(at_random[:, 0]) / 10_000, FLAGS, atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "source", "kind", "options"),
    [
        ("ppo", "method", "bits", RECURRENT),
        ("impala", "observation", "mixed", {"frame_stack": 2}),
        ("sac", "info", "several", RECURRENT | {"sequence_length": 4}),
        ("apex", "method", "one", RECURRENT | {"sequence_length": 4, "frame_stack": 2}),
    ],
)
def test_no_illegal_action_is_sent_and_a_resume_on_a_worker_is_exact(
    algorithm, source, kind, options
):
    options = options | {"action_mask": source, "env_arg": {"offers": source, "kind": kind}}
    twin = harness.train(Doors, "twin", algorithm, decay_steps=256, **options)
    run = harness.train(Doors, "run", algorithm, decay_steps=256, steps=128, **options)
    assert harness.weights(harness.resume(run, steps=256, workers=1)) == harness.weights(twin)
    assert harness.stored(twin).header["ledger"]["exact"]  # so no environment was restarted
    assert len(covey.evaluate(run, episodes=30, stochastic=True).returns) == 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "source", "options"),
    [("mappo", "info", {"frame_stack": 2}), ("maddpg", "observation", {})],
)
def test_several_agents_and_their_opponents_obey_their_masks(algorithm, source, options, caplog):
    options = options | {"action_mask": source, "env_arg": {"offers": source}}
    run = harness.train(Duel, "run", algorithm, opponent={"right": "random"}, **options)
    assert "restarted" not in caplog.text
    assert len(covey.evaluate(run, opponent={"left": "random"}, episodes=20).returns) == 20
    policy, env = run.policy, Duel(source)
    observations, _ = env.reset(seed=3)
    only = {
        "left": np.eye(4)[env.doors["left"].mask().argmax()],
        "right": env.doors["right"].mask(),
    }
    assert policy.act(observations, mask=only)["left"] == only["left"].argmax() - 1
    np.testing.assert_equal(policy.probabilities(observations, mask=only), {"left": only["left"]})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(algorithm, source):
        options = {"action_mask": source, "steps": 2000, "learning_rate": 0.01, "gamma": 0.5}
        options |= {"updates_per_step": 1, "replay_capacity": 3000} if algorithm == "dqn" else {}
        return harness.train(
            Doors, tmp_path_factory.mktemp("run"), algorithm, env_arg={"offers": source}, **options
        )

    return train


@pytest.mark.parametrize(("algorithm", "source"), [("ppo", "info"), ("dqn", "observation")])
def test_it_learns_the_best_legal_action_and_exports_that(trained, algorithm, source):
    run = trained(algorithm, source)
    assert covey.evaluate(run, checkpoint="latest", episodes=30).mean >= 2.9
    session = pytest.importorskip("onnxruntime").InferenceSession
    names = [port["name"] for port in covey.export(run, "policy.onnx")["inputs"]]
    legal, t = np.eye(4, dtype=bool), np.zeros((4, 1), np.float32)
    given = {"observation": t, "action_mask": legal}
    given |= {"observation.t": t, "observation.action_mask": legal.astype(np.int8)}
    (action,) = session("policy.onnx").run(None, {name: given[name] for name in names})
    assert action.tolist() == [-1, 0, 1, 2]


def test_a_policy_asks_for_its_mask_and_checks_it(trained):
    policy, seen = trained("ppo", "info").policy, vector(0)
    assert policy.act_batch([seen] * 3, mask=np.eye(4)[:3]) == [-1, 0, 1]
    chances = policy.probabilities(seen, mask=[1, 1, 0, 0])
    assert (chances[2:].tolist(), chances.sum()) == ([0, 0], pytest.approx(1))
    drawn = policy.act_batch([seen] * 4000, deterministic=False, mask=[[1, 1, 0, 0]] * 4000)
    assert np.mean(np.array(drawn) == -1) == pytest.approx(chances[0], abs=0.03)
    for mask, message in [(None, "needs it"), ([1, 1], "has 2 flags"), ([0] * 4, "no legal")]:
        with pytest.raises(covey.UsageError, match=message):
            policy.act(seen, mask=mask)


def test_a_passed_mask_narrows_the_observations_own(trained):
    policy, seen = (
        trained("dqn", "observation").policy,
        {"t": vector(0), "action_mask": [1, 1, 1, 0]},
    )
    assert policy.act(seen, mask=[1, 0, 0, 1]) == -1
    with pytest.raises(covey.UsageError, match="no legal action"):
        policy.act(seen, mask=[0, 0, 0, 1])


@pytest.mark.parametrize(
    ("source", "kind", "spoil", "message"),
    [
        ("info", "one", lambda legal: legal[0][:3], "has 3 flags, and the action has 4"),
        ("info", "one", lambda legal: None, "is None"),
        ("method", "one", lambda legal: np.log(legal[0] + 1e-9), "holds"),
        ("method", "several", lambda legal: [legal[0], [0, 0]], "no legal action for choice 1"),
        ("info", "several", lambda legal: ([1, 1], [1, 1, 1]), r"parts of \[2, 3\]"),
        ("observation", "one", lambda legal: np.zeros(4), "no legal action"),
    ],
)
def test_a_bad_mask_is_named_with_its_seed_and_step(source, kind, spoil, message):
    env = functools.partial(Doors, source, kind, spoil)
    with pytest.raises(covey.UsageError, match=f"step 2 of the episode with seed 1. .*{message}"):
        inspect(env, InspectSettings(action_mask=source))


@pytest.mark.parametrize("env", [Doors, Duel])
@pytest.mark.parametrize("source", ["info", "method"])
def test_a_mask_is_used_wherever_it_is_offered(env, source):
    found = inspect(env, InspectSettings(env_arg={"offers": source}))
    assert found["action_mask"] == source
    # It truly sees nothing and does nothing.
    assert ["of drifter" in x for x in found["warnings"]] == [True, True] * (env is Duel)
    setup, _ = harness.started(env, "ppo" if env is Doors else "mappo", env_arg={"offers": source})
    assert setup.config.action_mask == source


def test_inspect_plays_without_a_mask_that_it_is_told_to_ignore():
    with pytest.raises(covey.CoveyError, match="an illegal action was sent"):
        inspect(Doors, InspectSettings(action_mask="none"))


def test_a_mask_that_cannot_apply_is_refused():
    with pytest.raises(covey.UsageError, match="has no key 'action_mask'"):
        harness.started("CartPole-v1", action_mask="observation")
    with pytest.raises(covey.UsageError, match="actions are continuous"):
        harness.started("Pendulum-v1", action_mask="info")


@pytest.mark.parametrize("offers", ["observation", "method"])
def test_an_algorithm_that_knows_no_masks_trains_only_if_told_to_ignore_them(offers):
    class Unaware(runpy.run_path(harness.TESTS.parent / "examples/own_algorithm/a2c.py")["A2C"]):
        uses_masks: ClassVar[bool] = False

    class Unlocked(Doors):
        def step(self, action):
            self.legal = [np.ones(4, bool)]
            return super().step(action)

    given = {"algorithm": Unaware, "env": Unlocked, "env_arg": {"offers": offers}}
    with pytest.raises(covey.UsageError, match="does not declare uses_masks"):
        harness.set_up(harness.parse_config(given), harness.Call(workers=0))
    config = harness.parse_config(given | {"action_mask": "none"})
    assert harness.set_up(config, harness.Call(workers=0)).metadata.spaces.spec.mask is None
    with pytest.raises(covey.UsageError, match="uses_masks"):
        covey.train(Unaware, Doors, action_mask="info")


def test_a_replay_stops_short_of_an_action_that_has_become_illegal(caplog):
    options = {"env_arg": {"seeded": False}, "envs": 16, "rollout_length": 6, "steps": 1}
    harness.resume(harness.train(Doors, "run", **options), steps=100)
    assert "could not be replayed" in caplog.text
    assert "restarted" not in caplog.text

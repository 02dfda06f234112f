from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import FlattenObservation

import covey
from covey.algorithms.protocol import Progress
from covey.envs.spaces.team import TeamSpaces
from covey.envs.spaces.translation import Spaces, View
from covey.experience import Observation, blank
from covey.networks.perception import features_of, perception

import harness
from privileged import Blind, Secret, Secrets

START = Progress(np.float32(0))
HIDDEN = {"critic_only": "hidden"}
CONTINUOUS = {"env_arg": {"continuous": True}}


def shaken(tree):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: x + np.float32(rng.normal(0, 0.3, x.shape)), tree)


def with_other_secrets(observation):
    pairs = zip(observation.names, observation, strict=True)
    return Observation(observation.names, (x + 1 if "pay" in name else x for name, x in pairs))


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "sac", "td3", "ddpg"])
def test_a_secret_moves_the_critics_values_and_no_action(algorithm):
    (rollout, *_), setup, first = harness.collected(Secret, algorithm, **HIDDEN | CONTINUOUS)
    rule = setup.config.algorithm
    state = rule.observe(first.algorithm, rollout)
    state = replace(state, model=replace(state.model, actor=shaken(state.model.actor)))
    seen = rollout.observation.map(lambda x: x[::2, 0])
    both = seen, with_other_secrets(seen)
    actions = [rule.policy(state, START).act(each, None, None)[0] for each in both]
    np.testing.assert_array_equal(*actions)
    assert np.ptp(actions[0]) > 0  # the cue does move it
    assert not np.allclose(*(rule.state_values(state, each) for each in both))


def test_the_actors_gradient_does_not_depend_on_a_critics_input():
    (rollout, *_), setup, first = harness.collected(Secret, "ppo", **HIDDEN)
    ppo = setup.config.algorithm
    state = ppo.observe(first.algorithm, rollout)
    targets = jax.tree.map(lambda x: x[:, 0], ppo.prepare(state, rollout, START).targets)

    def gradient(observation):
        def loss(model):
            features = features_of(model.torso, model.encoder(observation))
            return ppo.loss(model, features, targets, START)[0]

        return jax.grad(loss)(state.model)

    seen = rollout.observation.map(lambda x: x[:-1, 0])
    one, other = gradient(seen), gradient(with_other_secrets(seen))
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(g.actor)) for g in (one, other)))
    assert np.any(one.actor.mlp.layers[0].weight)
    assert not np.allclose(one.critic.layers[0].weight, other.critic.layers[0].weight)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_the_critic_learns_the_secret_and_the_policy_acts_without_it(algorithm):
    options = {"steps": 4000, "hidden": [32], "learning_rate": 0.01, "batch_size": 32}
    run = harness.train(Secret, "run", algorithm, **HIDDEN | options)
    assert [run.policy.act({"cue": cue}) for cue in (0, 1)] == [0, 1]
    assert run.policy.act({"cue": 1, "hidden": np.nan}) == 1
    seen = [{"cue": 0, "hidden": {"pay": [pay], "odd": 5}} for pay in (1, 3)]
    np.testing.assert_allclose(run.values(seen), [2, 4], atol=0.25)
    assert covey.evaluate(run, wrapper=Blind).returns == covey.evaluate(run).returns


class Picky(eqx.Module):
    def __init__(self, example, key):
        assert jax.tree.map(np.shape, example) == {"cue": (2,), "hidden": {"odd": (2,)}}

    def __call__(self, observation):
        return observation["cue"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algorithm", "options"),
    [
        (Secret, "impala", {"recurrent": True, "frame_stack": 2}),
        (Secret, "td3", CONTINUOUS | {"critic_only": "hidden/pay", "network": Picky}),
        (Secrets, "mappo", {}),
        (Secrets, "maddpg", {}),
    ],
)
def test_such_a_run_resumes_exactly_and_exports_without_the_secret(env, algorithm, options):
    options = HIDDEN | {"decay_steps": 256} | options
    twin = harness.train(env, "twin", algorithm, **options)
    run = harness.resume(harness.train(env, "run", algorithm, steps=128, **options), steps=256)
    assert harness.weights(run) == harness.weights(twin)
    assert not any("critic" in name for name in harness.stored(run).arrays if name[:7] == "policy/")
    pytest.importorskip("onnxruntime")
    names = [port["name"] for port in covey.export(run, "policy.onnx")["inputs"]]
    assert [name for name in names if "cue" in name]
    assert not [name for name in names if "pay" in name]


@pytest.mark.slow
def test_a_clone_and_the_run_that_it_starts_keep_the_secret_from_the_policy():
    pytest.importorskip("minari")
    covey.record(lambda seen: seen["cue"], Secret, out="data", episodes=20)
    small = {"steps": 600, "envs": 8, "hidden": [8], "learning_rate": 0.05, "workers": 0}
    clone = covey.train("bc", Secret, dataset="data", quiet=True, **HIDDEN | small)
    run = harness.train(Secret, "run", init_from=clone)
    assert (run.config["critic_only"], run.policy.act({"cue": 1})) == (["hidden"], 1)
    with pytest.raises(covey.UsageError, match="trained with --critic-only hidden,"):
        harness.train(Secret, "other", init_from=clone, critic_only="hidden/pay")


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("ppo", {"critic_only": "hiden/pay"}, "no part hiden/pay. Did you mean hidden/pay"),
        ("ppo", {"critic_only": ["cue", "hidden"]}, "would see nothing"),
        ("ppo", HIDDEN | {"wrapper": FlattenObservation}, "Dict observation, and this is none"),
        ("dqn", HIDDEN, "DQN, which acts by its critic. These algorithms fit: ppo, impala, sac"),
    ],
)
def test_what_cannot_be_kept_from_the_policy_is_refused(algorithm, options, message):
    with pytest.raises(covey.UsageError, match=message):
        harness.started(Secret, algorithm, **options)


def test_a_picture_that_only_critics_see_leaves_the_actor_its_layers():
    space = Dict(sensors=Box(0, 1, (2,)), camera=Box(0, 255, (64, 64, 3), np.uint8))
    specs = (Spaces(space, Discrete(2), View(critic_only=keys)).spec for keys in [("camera",), ()])
    assert [covey.PPO().fitted(spec).hidden for spec in specs] == [(64, 64), ()]


def test_the_statistics_of_a_teams_secrets_leave_out_the_agents_that_are_not_there():
    own, actions = Dict(cue=Box(0, 1, (1,)), heat=Box(0, 400, (1,))), Discrete(2)
    view = View(critic_only=("heat",))
    spec = TeamSpaces(Dict(a=own, b=own), Dict(a=actions, b=actions), None, view).spec
    rollout, acts = blank(spec.seen, spec, 4, [0]), np.eye(2)[[0, 1, 0, 1, 0]]
    rollout.observation["status"][:, 0] = acts
    rollout.observation["group0/heat"][:, 0, :, 0] = acts * np.c_[[299, 299, 301, 301, 300]]
    encoder, _ = perception(spec, True, np.random.default_rng(0))
    found = encoder.of_rollout(rollout, np.ones(2, bool)).critic.vector[:, 0]
    np.testing.assert_allclose(found, acts * np.c_[[-1, -1, 1, 1, 0]], atol=1e-4)

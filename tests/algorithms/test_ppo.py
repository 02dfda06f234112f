from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import covey
from covey.algorithms.ppo import Targets
from covey.algorithms.protocol import Progress
from covey.buffers.queue import Queue
from covey.networks.policies import Exploration, SamplingHead
from covey.spec import Continuous, Field, Spec
from covey.training.learner import Learner
from covey.training.resources import processor

import harness
import probes

SPEC = Spec((Field((1,), "float32"),), Continuous(1, bounded=True))
LEARNING = {"hidden": [32], "rollout_length": 64, "batch_size": 64, "epochs": 4, "steps": 4000}


def started(spec=SPEC, **options):
    ppo = covey.PPO(envs=1, hidden=[4], **options).fitted(spec)
    return ppo, ppo.init(spec, np.random.default_rng(0))


def learned(ppo, state, rollout, fraction=0.0, spec=SPEC):
    learner, rng = Learner(ppo, processor("cpu", 1), spec), np.random.default_rng(0)
    batches, progress = Queue(ppo.data()).example(rollout), Progress(np.float32(fraction))
    state, outcome = learner.update(state, batches, rng, progress)
    return learner.concluded(state, rollout, outcome, progress)[:2]


def random_rollout(length, **boundaries):
    rng = np.random.default_rng(1)
    action = rng.uniform(-1, 1, (length, 1, 1)).astype(np.float32)
    return harness.rollout_of(rng.normal(size=length), action=action, **boundaries)


def test_the_losses_are_the_papers():
    _, state = started(distribution="gaussian", initial_std=0.7)
    rng = np.random.default_rng(0)
    features, action = rng.normal(size=(2, 50, 1)).astype(np.float32)
    policy = stats.norm(state.model.actor(features).mean, 0.7)
    ratio, advantage, target = rng.uniform(0.5, 1.5, 50), rng.normal(3, 2, 50), rng.normal(size=50)
    old = policy.logpdf(action)[:, 0] - np.log(ratio)
    targets = Targets(action, old, advantage, target, np.ones(50, bool))

    a = (advantage - advantage.mean()) / advantage.std()
    clipped = np.minimum(ratio * a, ratio.clip(0.8, 1.2) * a).mean()
    ppo = covey.PPO(entropy_bonus=0.1)
    loss, metrics = ppo.policy_loss(state.model.actor(features), targets)
    assert loss == pytest.approx(-clipped - 0.1 * policy.entropy().mean(), abs=1e-5)
    assert metrics["clip_fraction"] == pytest.approx((abs(ratio - 1) > 0.2).mean())
    value = rng.normal(size=50)
    assert ppo.value_loss(value, targets) == pytest.approx(
        ((value - target) ** 2).mean() / 2, rel=1e-5
    )

    with pytest.raises(ValueError, match="shape"):
        ppo.policy_loss(state.model.actor(features), targets._replace(advantage=a[:, None]))


def test_the_old_log_probabilities_are_those_with_which_the_actors_drew():
    ppo, state = started(epochs=20, learning_rate=0.05)
    state, _ = learned(ppo, state, random_rollout(16))
    rollout, network = random_rollout(32), ppo.policy(state, Progress(0))
    seen = rollout.observation.map(lambda x: x[:-1, 0])  # half of them beyond its statistics
    noise = np.random.default_rng(0).uniform(size=(32, network.noise_size)).astype(np.float32)
    recording = replace(network, head=SamplingHead(network.head.actor, records=True))
    action, extras, _ = recording.act(seen, None, Exploration(noise, None))
    rows = ppo.prepare(state, rollout._replace(action=action[:, None]), Progress(0))
    np.testing.assert_allclose(rows.targets.log_prob[:, 0], extras["log_prob"], atol=1e-5)
    assert np.ptp(recording.act(seen, None, None)[0]) > 0.05


@pytest.mark.parametrize("distribution", ["beta", "gaussian"])
def test_huge_values_in_invalid_rows_change_nothing(distribution):
    ppo, state = started(distribution=distribution, normalize_observations=distribution == "beta")
    clean = random_rollout(16, last=[4], terminal=[9])
    poisoned = jax.tree.map(np.copy, clean)
    poisoned.action[[4, 9]] = poisoned.reward[[4, 9]] = poisoned.observation[0][9] = 1e30
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(learned(ppo, state, r))) for r in (clean, poisoned))
    )


def test_a_rollout_of_65_with_minibatches_of_64_gives_a_finite_update():
    state, metrics = learned(*started(batch_size=64), random_rollout(65))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, metrics)))


def test_the_horizon_grows_fourfold_by_its_steps_or_by_the_middle_of_the_run():
    ppo = covey.PPO(gamma=0.9, horizon_steps=100)
    moments = [(0, 0), (0.01, 50), (0.01, 100), (0.25, 1), (0.5, 1), (1, 1e9)]
    found = [ppo.discount(Progress(*moment)) for moment in moments]
    np.testing.assert_allclose(found, [0.6561, 0.81, 0.9, 0.81, 0.9, 0.9], rtol=1e-6)
    assert covey.PPO(gamma=0.9, horizon_steps=0).discount(Progress(0)) == 0.9


@pytest.mark.parametrize(("fraction", "weight"), [(0, 0.5), (0.25, 0.3), (0.5, 0.1), (1, 0.1)])
def test_the_early_entropy_bonus_falls_to_nothing_by_the_middle_of_the_run(fraction, weight):
    spec, rollout = Spec(SPEC.observation, Continuous(2, bounded=True)), random_rollout(16)
    rollout = rollout._replace(action=np.concatenate([rollout.action, rollout.action / 2], -1))

    def gradient(**options):
        state, _ = learned(*started(spec, epochs=1, **options), rollout, fraction, spec)
        return ravel_pytree(state.actor_adam.mu)[0]

    early = gradient(entropy_bonus=0.1, early_entropy_bonus=0.8)  # 0.4 for each dimension
    np.testing.assert_allclose(early, gradient(entropy_bonus=weight), atol=1e-7)
    assert not np.allclose(early, gradient(entropy_bonus=weight + 0.1), atol=1e-7)


def test_only_a_beta_policy_with_no_entropy_bonus_of_the_users_gets_an_early_one():
    assert started()[0].early_entropy_bonus > 0
    assert started(entropy_bonus=0)[0].early_entropy_bonus == 0
    assert started(distribution="gaussian")[0].early_entropy_bonus == 0
    unbounded = Spec(SPEC.observation, Continuous(1, bounded=False))
    assert started(unbounded)[0].early_entropy_bonus == 0


def test_the_step_size_falls_to_its_floor():
    ppo, state = started(epochs=1, learning_rate=0.01, learning_rate_floor=0.25)
    before = state.model.critic.layers[-1].bias
    for fraction, rate in [(0, 0.01), (0.5, 0.00625), (1, 0.0025)]:
        after, _ = learned(ppo, state, random_rollout(16), fraction)
        # Adam's first step has the length of its rate.
        assert abs(after.model.critic.layers[-1].bias - before)[0] == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (lambda: probes.Aim(False), {"distribution": "beta"}, "finite bounds.*gaussian"),
        (probes.Match, {"distribution": "gaussian"}, "--distribution categorical"),
        (
            probes.Aim,
            {"distribution": "beta", "initial_std": 1},
            "only with --distribution gaussian",
        ),
    ],
)
def test_an_option_that_does_not_fit_the_space_is_refused(env, options, message):
    with pytest.raises(covey.UsageError, match=message):
        harness.train(env, "run", **options)


@pytest.mark.slow
def test_a_time_limit_is_not_the_end_of_the_world():
    options = {"gamma": 0.9, "normalize_rewards": False, "critic_learning_rate": 0.03}
    run = harness.train(
        probes.Constant, "run", max_episode_steps=5, **LEARNING | options | {"steps": 12_000}
    )
    model = harness.state(run).model
    assert model.critic(model.encoder((np.zeros((1, 1)),)).vector)[0, 0] == pytest.approx(
        10, abs=0.3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options", "least"),
    [
        (probes.Match, {}, 1),
        (probes.Match, {"env_arg": {"offset": 1000}}, 1),
        (probes.Switches, {}, 2),
        (probes.Nested, {}, 4),
        (probes.Aim, {"distribution": "beta"}, -0.15),
        (probes.Aim, {"distribution": "gaussian"}, -0.15),
        (probes.Aim, {"env_arg": {"bounded": False}, "distribution": "gaussian"}, -0.15),
    ],
)
def test_it_finds_the_known_optimum(env, options, least):
    run = harness.train(env, "run", learning_rate=0.01, **LEARNING | options)
    assert covey.evaluate(run, episodes=30).mean >= least


@pytest.mark.slow
def test_a_reward_on_the_last_step_of_every_rollout_is_learned():
    options = {"envs": 16, "rollout_length": 4, "learning_rate": 0.01, "gamma": 0.5, "steps": 1500}
    run = harness.train(probes.Periodic, "run", eval_episodes=0, **options)
    assert covey.evaluate(run, stochastic=True, episodes=1, max_episode_steps=400).mean > 90

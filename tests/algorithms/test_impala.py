import jax
import numpy as np
import pytest
from scipy import stats

import covey
from covey.algorithms import returns
from covey.algorithms.protocol import Progress
from covey.networks.policies import LOG_PROB
from covey.spec import Continuous, Field, Spec

import harness
import probes

SPEC = Spec((Field((1,), "float32"),), Continuous(1, bounded=True))
PLAIN = {"normalize_rewards": False, "normalize_observations": False, "horizon_steps": 0}


def started(**options):
    impala = covey.IMPALA(envs=1, hidden=[4], distribution="gaussian", **PLAIN | options)
    impala = impala.fitted(SPEC)
    state, rng = impala.init(SPEC, np.random.default_rng(0)), np.random.default_rng(1)
    reward, action, log_prob = rng.normal(size=(3, 12, 1)).astype(np.float32)
    rollout = harness.rollout_of(reward[:, 0], [4], [9], action=action[..., None])
    memory = state.model.torso.empty_memory(1)
    return impala, state, rollout._replace(extras={LOG_PROB: log_prob}, memory=memory)


def test_the_losses_are_the_papers_and_no_gradient_passes_through_the_targets():
    impala, state, rollout = started(entropy_bonus=0.1, normalize_advantages=False, vtrace_lambda=1)
    model, x, valid = state.model, rollout.observation[0], rollout.valid
    value, policy = model.critic(x)[..., 0], stats.norm(model.actor(x[:-1]).mean, 0.5)
    log_prob = policy.logpdf(rollout.action)[..., 0]
    target, advantage = returns.vtrace(rollout, value, log_prob - rollout.extras[LOG_PROB], 0.9)
    error = (value[:-1] - target)[valid]
    expected = (error**2 / 2 - (advantage * log_prob)[valid]).mean() - 0.1 * policy.entropy().mean()

    seen = rollout._replace(observation=model.encoder.of_rollout(rollout))
    loss = jax.jit(jax.value_and_grad(lambda model: impala.loss(model, seen, 0.9)[0]))
    found, gradient = loss(model)
    assert found == pytest.approx(float(expected), rel=1e-4)
    assert gradient.critic.layers[-1].bias[0] == pytest.approx(float(error.mean()), rel=1e-4)


def test_huge_values_in_invalid_rows_change_nothing():
    impala, state, clean = started(recurrent=True, memory_size=3)
    poisoned, start = jax.tree.map(np.copy, clean), Progress(np.float32(0))
    for array in (poisoned.action, poisoned.reward, poisoned.extras[LOG_PROB]):
        array[[4, 9]] = 1e30
    poisoned.observation[0][9] = 1e30
    step = jax.jit(lambda r: impala.step(state, impala.prepare(state, r, start), None, start))
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(step(r))) for r in (clean, poisoned)))


@pytest.mark.slow
@pytest.mark.parametrize(("env", "least"), [(probes.Delayed, 1), (probes.Aim, -0.15)])
def test_it_finds_the_known_optimum_with_an_old_policy(env, least):
    options = {"hidden": [32], "envs": 8, "batch_size": 64, "learning_rate": 0.01, "lag": 3}
    run = harness.train(env, "run", "impala", steps=6000, **options)
    assert covey.evaluate(run, episodes=30).mean >= least
    assert run.metrics[-1]["data/policy_lag"] == 3
    assert run.metrics[-1]["data/replay_ratio"] >= 2  # two epochs, and the rows of resets

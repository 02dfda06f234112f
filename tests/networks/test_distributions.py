import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from covey.networks import distributions as d
from covey.spec import Choices, Continuous

N = 20_000


def tiled(*values):
    return np.tile(np.array(values, np.float32), (N, 1))


def draw(distribution, family, action):
    noise = np.random.default_rng(0).uniform(1e-7, 1 - 1e-7, (N, d.noise_size(family, action)))
    return np.asarray(jax.jit(type(distribution).sample)(distribution, noise))


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (1.01, 4), (2.5, 1.7), (60, 25)])
def test_beta_is_scipys_stretched_over_both_bounds(alpha, beta):
    ours, theirs = d.Beta(tiled(alpha), tiled(beta)), stats.beta(alpha, beta, loc=-1, scale=2)
    samples = draw(ours, "beta", Continuous(1, True))
    assert stats.kstest(samples[:, 0], theirs.cdf).pvalue > 0.001
    inner = np.abs(samples[:, 0]) < 0.99
    np.testing.assert_allclose(
        ours.log_prob(samples)[inner], theirs.logpdf(samples[inner, 0]), atol=2e-4
    )
    assert ours.entropy()[0] == pytest.approx(theirs.entropy(), abs=2e-4)
    assert ours.greedy()[0, 0] == pytest.approx(theirs.mean(), abs=1e-6)


def test_a_betas_gradients_are_those_of_the_formulas():
    def gradient(of):
        return jax.grad(lambda a: of(d.Beta(a[None], np.float32([2.5]))))(np.float32(1.5))

    log_prob = math.log(0.75) - special.digamma(1.5) + special.digamma(4)
    assert gradient(lambda x: x.log_prob(np.float32([0.5]))) == pytest.approx(log_prob, abs=1e-5)
    entropy = 2 * special.polygamma(1, 4) - 0.5 * special.polygamma(1, 1.5)
    assert gradient(d.Beta.entropy) == pytest.approx(entropy, abs=1e-5)


def test_gaussian_is_scipys_summed_over_dimensions():
    ours = d.Gaussian(tiled(1, -2), np.log(tiled(0.5, 3)))
    theirs = stats.multivariate_normal([1, -2], [0.25, 9])
    samples = draw(ours, "gaussian", Continuous(2, False))
    assert stats.kstest(samples[:, 1], stats.norm(-2, 3).cdf).pvalue > 0.001
    np.testing.assert_allclose(ours.log_prob(samples), theirs.logpdf(samples), atol=1e-4)
    assert ours.entropy()[0] == pytest.approx(theirs.entropy(), abs=1e-5)


def test_choices_of_different_sizes_each_follow_their_own_probabilities():
    first, second = [0.2, 0.8], [0.5, 0.1, 0.4]
    ours = d.categorical(np.log(tiled(*first, *second)) + 3, (2, 3))
    samples = draw(ours, "categorical", Choices((2, 3)))
    np.testing.assert_allclose(np.bincount(samples[:, 0]) / N, first, atol=0.015)
    np.testing.assert_allclose(np.bincount(samples[:, 1]) / N, second, atol=0.015)
    assert ours.log_prob(tiled(1, 2).astype(int))[0] == pytest.approx(np.log(0.8 * 0.4), abs=1e-5)
    assert ours.entropy()[0] == pytest.approx(
        stats.entropy(first) + stats.entropy(second), abs=1e-5
    )
    assert ours.greedy()[0].tolist() == [1, 0]


def test_bernoulli_follows_its_probabilities():
    p = np.array([0.2, 0.9])
    ours = d.Bernoulli(tiled(*np.log(p / (1 - p))))
    samples = draw(ours, "bernoulli", Choices((2, 2), binary=True))
    np.testing.assert_allclose(samples.mean(0), p, atol=0.015)
    assert ours.log_prob(tiled(0, 1))[0] == pytest.approx(np.log(0.8 * 0.9), abs=1e-5)
    assert ours.entropy()[0] == pytest.approx(stats.bernoulli(p).entropy().sum(), abs=1e-5)


@pytest.mark.parametrize(
    ("make", "parameters", "action"),
    [
        (lambda x: d.Beta(x, x[::-1]), [1.0, 500.0], [-1.0, 1.0]),
        (lambda x: d.categorical(x, (2,)), [-105.0, 0.0], [0]),
        (lambda x: d.categorical(x, (1, 2)), [0.0, -105.0, 0.0], [0, 0]),
        (d.Bernoulli, [-105.0, 105.0], [1, 0]),
    ],
    ids=["beta at its bounds", "a logit of -105", "padded", "bernoulli"],
)
def test_extremes_give_finite_values_and_gradients(make, parameters, action):
    def objective(x):
        return make(x).log_prob(jnp.array(action)) + make(x).entropy()

    value, gradient = jax.jit(jax.value_and_grad(objective))(jnp.array(parameters))
    assert np.isfinite([value, *gradient]).all()

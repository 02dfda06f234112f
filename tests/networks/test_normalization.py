import jax
import numpy as np
from scipy import stats

from covey.networks.mlp import MLP
from covey.networks.normalization import calibrated, tracking, with_batch_norm, with_unit_weights

RNG = np.random.default_rng(0)
PLAIN = MLP.create([3, 5, 4, 2], "relu", RNG)
NETWORK = with_batch_norm(PLAIN)
X = RNG.normal(3, 10, (64, 3)).astype(np.float32)


def test_a_calibrated_network_standardises_each_unit_over_the_batch():
    x = X
    for layer in NETWORK.layers[:-1]:
        x = np.maximum(stats.zscore(x @ layer.weight + layer.bias), 0)
    found = jax.jit(lambda x: calibrated(NETWORK, x)(x))(X)
    np.testing.assert_allclose(found, x @ NETWORK.layers[-1].weight, atol=0.02)


def test_the_gradient_flows_through_the_statistics():
    """Then a shift before a normalisation can gain nothing."""
    gradient = jax.jit(jax.grad(lambda net: (calibrated(net, X)(X) ** 2).mean()))(NETWORK)
    np.testing.assert_allclose(gradient.layers[1].bias, 0, atol=1e-5)
    assert np.abs(gradient.norms[1].bias).max() > 0.01
    assert not np.any(gradient.norms[1].mean)


def test_running_statistics_move_a_twentieth_of_the_way():
    (moved,) = jax.jit(lambda x: tracking([NETWORK], [calibrated(NETWORK, x)]))(X)
    before = X @ NETWORK.layers[0].weight
    np.testing.assert_allclose(moved.norms[0].mean, before.mean(0) / 20, rtol=1e-4)
    np.testing.assert_allclose(moved.norms[0].variance, 0.95 + before.var(0) / 20, rtol=1e-4)


def test_only_normalised_units_get_unit_weights():
    scaled, plain = jax.jit(with_unit_weights)((NETWORK, PLAIN))
    for layer in scaled.layers[:-1]:
        np.testing.assert_allclose(np.linalg.norm(layer.weight, axis=0), 1, rtol=1e-5)
    np.testing.assert_array_equal(scaled.layers[-1].weight, NETWORK.layers[-1].weight)
    np.testing.assert_array_equal(plain.layers[0].weight, PLAIN.layers[0].weight)

import jax
import numpy as np
import pytest
from scipy import special

from covey.networks.critics import Critics
from covey.networks.mlp import MLP
from covey.networks.support import Support, cross_entropy
from covey.spec import Choices, Continuous, Mixed


def projected_by_a_loop(values, probabilities, reward, discount):
    """Algorithm 1 of Bellemare et al. 2017, with a case for landing on an atom."""
    found, gap = np.zeros_like(probabilities), values[1] - values[0]
    for n, j in np.ndindex(probabilities.shape):
        b = (np.clip(reward[n] + discount[n] * values[j], values[0], values[-1]) - values[0]) / gap
        low, high = int(np.floor(b)), min(int(np.ceil(b)), len(values) - 1)
        found[n, low] += probabilities[n, j] * (high - b if high > low else 1)
        found[n, high] += probabilities[n, j] * (b - low) * (high > low)
    return found


@pytest.mark.parametrize("atoms", [2, 11, 101])
def test_the_projection_is_the_papers_loop(atoms):
    support, rng = Support(atoms), np.random.default_rng(0)
    reward = np.array([0, 0, 1, -20, 20, 5, *rng.normal(0, 2, 14)])
    discount = np.array([1, 0, 1, 0.9, 0.9, 0, *rng.choice([0, 0.5, 0.99], 14)])
    probabilities = rng.dirichlet(np.ones(atoms), len(reward))
    found = jax.jit(support.backed_up)(probabilities, reward, discount)
    wanted = projected_by_a_loop(np.linspace(-5, 5, atoms), probabilities, reward, discount)
    np.testing.assert_allclose(found, wanted, atol=2e-5)
    np.testing.assert_allclose(np.sum(found, 1), 1, atol=1e-5)


def test_the_cross_entropy_of_each_estimate():
    logits, target = np.log([[[0.5, 0.5]], [[0.9, 0.1]]]), np.array([[0.25, 0.75]])
    wanted = [[np.log(2)], [-0.25 * np.log(0.9) - 0.75 * np.log(0.1)]]
    np.testing.assert_allclose(cross_entropy(logits, target), wanted, rtol=1e-5)


def test_a_categorical_critics_value_is_the_mean_for_each_option_that_was_taken():
    rng, spec = np.random.default_rng(0), Mixed(Choices((2, 3)), Continuous(1, bounded=True))
    critics = Critics.create(2, 4, spec, lambda *sizes: MLP.create(sizes, "relu", rng), Support(3))
    features, choices = rng.normal(size=(5, 4)), rng.integers((2, 3), size=(5, 2))
    action = {"choices": choices, "continuous": rng.uniform(-1, 1, (5, 1))}
    q, each, logits = jax.jit(
        lambda *given: (critics(*given), critics.of_options(*given), critics.logits(*given))
    )(features, action)
    np.testing.assert_allclose(q, special.softmax(np.array(logits), -1) @ [-5, 0, 5], atol=1e-5)
    taken = np.take_along_axis(np.array(each), choices[None, ..., None], -1)[..., 0]
    np.testing.assert_allclose(q, taken.swapaxes(1, 2).reshape(4, 5), atol=1e-5)

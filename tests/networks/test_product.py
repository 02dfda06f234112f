import jax
import numpy as np
import pytest

from covey.networks.product import product


@pytest.mark.parametrize("rows", [(), (5,), (2, 5)])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 4), (4, 4), (4, 1)])
def test_its_value_and_both_gradients_are_those_of_a_matrix_product(rows, inputs, outputs):
    rng = np.random.default_rng(0)
    shapes = [(*rows, inputs), (inputs, outputs), (*rows, outputs)]
    x, weight, g = (rng.integers(-9, 9, shape).astype(np.float32) for shape in shapes)
    y, backward = jax.vjp(product, x, weight)
    dx, dweight = backward(g)
    np.testing.assert_array_equal(y, x @ weight)
    np.testing.assert_array_equal(dx, g @ weight.T)
    np.testing.assert_array_equal(dweight, x.reshape(-1, inputs).T @ g.reshape(-1, outputs))


def test_it_has_second_derivatives_for_an_algorithm_that_wants_them():
    x = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
    hessian = jax.hessian(lambda w: (product(x, w[:, None]) ** 2).sum() / 2)(np.ones(2, np.float32))
    np.testing.assert_array_equal(hessian, x.T @ x)


def test_it_can_be_mapped_over_a_numpy_constant():
    x, weight = np.eye(2, dtype=np.float32), np.ones((2, 3), np.float32)
    mapped = jax.jit(lambda weight: jax.vmap(lambda row: product(row, weight))(x))
    np.testing.assert_array_equal(mapped(weight), weight)

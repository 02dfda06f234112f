import jax
import numpy as np
import pytest

from covey.networks.encoder import Encoder
from covey.networks.statistics import Moments, masked_mean
from covey.spec import Field


def test_moments_of_several_batches_equal_those_of_all_valid_rows():
    rng = np.random.default_rng(0)
    x, valid = rng.normal(1000, [1, 50], (5, 40, 2)), rng.random((5, 40)) < 0.7
    valid[0] = False
    x[~valid] = 1e30
    moments = Moments.create(2)
    for batch, mask in zip(x, valid, strict=True):
        moments = jax.jit(Moments.including)(moments, batch, mask)
    np.testing.assert_allclose(moments.mean, x[valid].mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, x[valid].var(0), rtol=1e-3)


def test_a_mask_of_another_shape_is_an_error_not_a_broadcast():
    with pytest.raises(ValueError, match="shape"):
        masked_mean(np.ones((4, 4)), np.ones(4, bool))


def test_the_encoder_standardises_boxes_and_leaves_one_hots_alone():
    fields = (Field((2,), "int64", (2, 3), (0, -1)), Field((), "float32"))
    moments = Moments(np.float32(9), np.float32([10]), np.float32([4]))
    encoder = Encoder(fields, (0, 1), moments)
    features = encoder((np.array([[1, -1], [0, 1]]), np.array([14.0, 1e6])))
    np.testing.assert_allclose(features.vector, [[2, 0, 1, 1, 0, 0], [10, 1, 0, 0, 0, 1]])
    assert encoder.size == 6

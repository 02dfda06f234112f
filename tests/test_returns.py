import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey import returns

from harness import rollout_of

gae = jax.jit(returns.gae)


def column(values):
    return np.array(values, np.float32)[:, None]


def test_gae_matches_a_sum_worked_by_hand():
    # δ = 1 + .5×2 - 1, 2 + .5×4 - 2, 3 + .5×8 - 4 = 1, 2, 3, and γλ = .25.
    advantage = gae(rollout_of([1, 2, 3]), column([1, 2, 4, 8]), 0.5, 0.5)
    np.testing.assert_allclose(advantage[:, 0], [1.6875, 2.75, 3])


def test_a_time_limit_bootstraps_and_a_termination_does_not():
    value = column([0, 10, 99])
    assert gae(rollout_of([1, 0], last=[1]), value, 0.9, 1)[0, 0] == pytest.approx(10)
    assert gae(rollout_of([1, 0], terminal=[1]), value, 0.9, 1)[0, 0] == pytest.approx(1)


@given(st.integers(0, 2**32), st.integers(1, 6), st.booleans())
def test_two_episodes_in_a_rollout_equal_the_papers_sum_for_each_alone(seed, end, terminated):
    rng, gamma, lambda_ = np.random.default_rng(seed), 0.9, 0.8
    reward, value = rng.normal(size=8), rng.normal(size=9)
    expected = np.zeros(8)
    for start, stop, dead in [(0, end, terminated), (end + 1, 8, False)]:
        v = np.append(value[start:stop], 0 if dead else value[stop])
        delta = reward[start:stop] + gamma * v[1:] - v[:-1]
        for t in range(stop - start):
            expected[start + t] = sum((gamma * lambda_) ** k * d for k, d in enumerate(delta[t:]))
    reward[end] = 1e30  # the row between the episodes
    rollout = rollout_of(reward, **{"terminal" if terminated else "last": [end]})
    np.testing.assert_allclose(
        gae(rollout, column(value), gamma, lambda_)[:, 0], expected, atol=1e-5
    )


def test_values_of_the_wrong_shape_are_an_error_not_a_broadcast():
    with pytest.raises(ValueError, match="shape"):
        returns.gae(rollout_of([1, 2]), np.zeros((3, 1, 1)), 0.9, 0.9)


def test_the_running_return_carries_over_rollouts_and_restarts_with_an_episode():
    final, each = returns.discounted_so_far(
        rollout_of([1, 1, 9, 1], last=[2]), np.array([4.0]), 0.5
    )
    np.testing.assert_allclose(each[:, 0], [3, 2.5, 0, 1])
    assert final[0] == 1

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.algorithms import returns
from covey.algorithms.returns import n_step, vtrace
from covey.algorithms.rewards import Paid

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
    paid = Paid.of(rollout_of([1, 1, 9, 1], last=[2]))
    final, each = paid.sums(paid.reward, np.array([[4.0]]), 0.5, through=False)
    np.testing.assert_allclose(each[[0, 1, 3], 0, 0], [3, 2.5, 1])
    assert final[0] == 1


def direct_vtrace(reward, value, ratio, gamma, rho_clip, trace_clip, advantage_clip):
    """Equation 1 as a sum, for one episode. `value` ends with the one to bootstrap from."""
    rho, c, steps = np.minimum(ratio, rho_clip), np.minimum(ratio, trace_clip), len(reward)
    delta = rho * (reward + gamma * value[1:] - value[:-1])
    v = [
        value[s] + sum(gamma ** (t - s) * c[s:t].prod() * delta[t] for t in range(s, steps))
        for s in range(steps + 1)
    ]
    return v[:-1], np.minimum(ratio, advantage_clip) * (
        reward + gamma * np.array(v[1:]) - value[:-1]
    )


def test_vtrace_gives_the_known_values():
    value, log_ratio = np.array([0.0, 1, 2, 3, 4, 1]), np.arange(5) - 2.5
    clips = {"rho_clip": 3.7, "trace_clip": 1, "advantage_clip": 2.2}
    found = vtrace(rollout_of(range(5)), value[:, None], log_ratio[:, None], 0.9, **clips)
    expected = [
        [0.2001819, 2.7096824, 8.5136279, 11.9323966, 7.33],
        [0.2001819, 1.7096824, 6.5136279, 10.8766142, 1.98],
    ]
    np.testing.assert_allclose(np.squeeze(found), expected, rtol=1e-5)


def test_vtrace_is_the_papers_sum_for_each_episode_alone():
    reward, value, log_ratio = np.random.default_rng(0).normal(size=(3, 13))
    reward[[3, 8]] = log_ratio[[3, 8]] = value[8] = 1e30
    rollout = rollout_of(reward[:12], last=[3], terminal=[8])
    clips = {"rho_clip": 1.5, "trace_clip": 0.9, "advantage_clip": 1.2}
    found = np.squeeze(vtrace(rollout, value[:, None], log_ratio[:12, None], 0.9, **clips))
    value[8] = 0
    for start, end in [(0, 3), (4, 8), (9, 12)]:
        episode = reward[start:end], value[start : end + 1], np.exp(log_ratio[start:end])
        np.testing.assert_allclose(found[:, start:end], direct_vtrace(*episode, 0.9, **clips), 1e-4)
    assert not found[:, [3, 8]].any()


def test_vtrace_on_policy_is_the_lambda_return():
    reward, value = np.random.default_rng(0).normal(size=(2, 7, 1))
    rollout = rollout_of(reward[:6, 0])
    target, _ = vtrace(rollout, value, np.zeros((6, 1)), 0.9, lambda_=0.7)
    np.testing.assert_allclose(target, gae(rollout, value, 0.9, 0.7) + value[:-1], atol=1e-5)


def test_an_n_step_return_stops_at_an_episodes_end_and_at_the_rollouts():
    rollout = rollout_of([1, 2, 4, 8, 99, 16, 99, 32], last=[4], terminal=[6])
    found = n_step(rollout, 800.0 * np.arange(9)[:, None], 0.5, 3)[rollout.valid]
    assert found.tolist() == [3 + 300, 6 + 400, 8 + 800, 8 + 1600, 16, 32 + 3200]

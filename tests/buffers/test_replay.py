from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.buffers import segments
from covey.buffers.priorities import SumTree
from covey.buffers.replay import PRIORITY_FLOOR, Replay
from covey.experience import OffPolicy, blank
from covey.spec import Continuous, Field, Spec

from harness import rollout_of

SPEC = Spec((Field((1,), "float32"),), Continuous(1, bounded=True))
WANTED = OffPolicy(100, 4, updates_per_step=1, warmup_steps=0, n_step=1, gamma=0.5, lag=0)
PRIORITIZED = {"priority_exponent": 1.0, "importance_exponent": 0.5}


def replay_of(spec=SPEC, envs=1, **changes):
    return Replay(WANTED._replace(**changes), spec, envs, rollout_length=4)


def zeros(spec, length, envs):
    return blank(spec.seen, spec, length, range(envs))


def stream(seed, envs, length):
    """Endless rollouts whose observations count up, so that each names its own row."""
    rng, rollout, count = np.random.default_rng(seed), zeros(SPEC, 0, envs), 0
    rollout.observation[0][0, :, 0] = np.arange(envs)
    while True:
        previous, rollout = rollout, zeros(SPEC, length, envs)
        rollout.observation[0][..., 0] = count + np.arange((length + 1) * envs).reshape(-1, envs)
        rollout.last[0], rollout.terminal[0] = previous.last[-1], previous.terminal[-1]
        for t in range(length):
            rollout.last[t + 1] = ~rollout.last[t] & (rng.random(envs) < 0.3)
            rollout.terminal[t + 1] = rollout.last[t + 1] & (rng.random(envs) < 0.5)
        rollout.reward[:] = np.where(rollout.valid, rng.integers(1, 9, (length, envs)), 1e30)
        rollout.action[:] = rng.uniform(-1, 1, rollout.action.shape)
        count += length * envs
        yield rollout


def as_set(batch):
    columns = batch.observation[0], batch.action, batch.reward, batch.discount
    return set(map(tuple, np.column_stack([*columns, batch.next_observation[0]]).tolist()))


@given(
    seed=st.integers(0, 2**32),
    envs=st.integers(1, 3),
    length=st.integers(1, 4),
    spare=st.integers(0, 9),
    n_step=st.integers(1, 4),
    prioritized=st.booleans(),
)
def test_what_is_drawn_is_what_a_naive_list_holds(seed, envs, length, spare, n_step, prioritized):
    capacity = 2 * (length + 1) * envs + spare
    replay = replay_of(
        envs=envs, capacity=capacity, n_step=n_step, **PRIORITIZED if prioritized else {}
    )
    steps = {}  # from each observation: action, reward, next observation, terminal
    for _, rollout in zip(range(12), stream(seed, envs, length), strict=False):
        replay.add(rollout)
        shown = rollout.observation[0][..., 0]
        for t, env in zip(*rollout.valid.nonzero(), strict=True):
            after = shown[t + 1, env], rollout.terminal[t + 1, env]
            steps[shown[t, env]] = (rollout.action[t, env, 0], rollout.reward[t, env], *after)

        expected = set()
        for start in (row for row in steps if row > shown.max() - capacity):
            row, total, discount = start, 0.0, 1.0
            for _ in range(n_step):
                if row in steps:
                    _, reward, row, terminal = steps[row]
                    total, discount = total + discount * reward, 0 if terminal else discount * 0.5
            expected.add(tuple(map(float, (start, steps[start][0], total, discount, row))))
        assert as_set(replay.sample(np.random.default_rng(0), 1, 1000)[1]) == expected


def test_three_steps_stop_at_the_boundary_and_at_the_newest_row():
    replay = replay_of(n_step=3)
    replay.add(rollout_of([1, 2, 99, 4, 8, 99, 16], last=[2], terminal=[5]))
    assert as_set(replay.sample(np.random.default_rng(0), 1, 200)[1]) == {
        (0, 0, 2, 0.25, 2),
        (1, 0, 2, 0.5, 2),
        (3, 0, 8, 0, 5),
        (4, 0, 8, 0, 5),
        (6, 0, 16, 0.5, 7),
    }


def test_a_sequence_crosses_episodes_and_stops_at_the_newest_row():
    replay = replay_of(hidden_size=1)
    rollout = rollout_of([1, 2, 99, 4, 8, 99, 16], last=[2], terminal=[5])
    replay.add(rollout._replace(extras={"hidden_state": np.arange(10.0, 17).reshape(7, 1, 1)}))
    drawn = replay.sequences(np.array([1, 3]), length=6, n_step=2, gamma=0.5)
    assert drawn.observation["observation"][..., 0].tolist() == [
        [*range(1, 8)],
        [3, 4, 5, 6, 7, 7, 7],
    ]
    assert drawn.hidden_state.tolist() == [[10], [0]]
    assert drawn.first[0].nonzero()[0].tolist() == [2, 5]
    assert drawn.weight.tolist() == [[1, 0, 1, 1, 0, 1], [1, 1, 0, 1, 0, 0]]
    real = drawn.weight[0] > 0
    assert drawn.reward[0, real].tolist() == [2, 8, 8, 16]
    assert drawn.discount[0, real].tolist() == [0.5, 0, 0, 0.5]
    assert drawn.next_row[0, real].tolist() == [1, 4, 4, 6]


def test_each_observation_is_stored_once_in_its_own_dtype():
    spec = Spec((Field((3, 3), "uint8"), Field((), "float64")), SPEC.action)
    replay = replay_of(spec, envs=2)
    for _ in range(3):
        replay.add(zeros(spec, 5, 2))
    assert replay.ring.end == (3 * 5 + 1) * 2
    _, batch = replay.sample(np.random.default_rng(0), 1, 4)
    assert [(part.shape, part.dtype) for part in batch.observation] == [
        ((4, 3, 3), np.uint8),
        ((4,), np.float64),
    ]


@pytest.mark.parametrize("ratio", [0.1, 0.25, 1, 3])
def test_updates_keep_pace_with_the_steps_after_the_warm_up(ratio):
    replay, updates = replay_of(updates_per_step=ratio, warmup_steps=20), 0
    for round_ in range(1, 31):
        replay.add(zeros(SPEC, 4, 1))
        assert replay.warming_up == (4 * round_ < 20)
        updates += sum(len(each.order) for each in replay.batches(np.random.default_rng(0)))
    assert updates == 100 * ratio


def test_a_million_repeated_updates_leave_the_frequencies_exact_and_empty_rows_undrawn():
    rng, tree, expected = np.random.default_rng(0), SumTree(140_000), np.zeros(70_000)
    for _ in range(100):
        slots = rng.integers(70_000, size=10_000)
        values = (1 + slots // 10_000) * 10.0 ** rng.integers(-6, 7)
        tree.set(slots, values)
    expected[::2] = 1 + np.arange(0, 70_000, 2) // 10_000
    tree.set(np.arange(70_000), expected)
    drawn = tree.find(np.append(rng.random(200_000), [0, 1]))
    assert (drawn < 70_000).all()
    assert (expected[drawn] > 0).all()
    np.testing.assert_allclose(
        np.bincount(drawn // 10_000) / 200_000, np.arange(1, 8) / 28, atol=0.003
    )


def test_draws_follow_the_errors_and_the_weights_undo_that():
    replay = replay_of(priority_exponent=0.5, importance_exponent=1.0)
    replay.add(rollout_of([0, 0, 0]))
    replay.prioritize(np.array([0, 1, 2, 2]), np.array([1, -4, 9, 9]) - PRIORITY_FLOOR)
    ids, batch = replay.sample(np.random.default_rng(0), 1, 6000)
    np.testing.assert_allclose(np.bincount(ids), [1000, 2000, 3000], atol=2)
    np.testing.assert_allclose(batch.weight, 1 / (ids + 1), rtol=1e-3)
    replay.add(rollout_of([0]))  # a new transition gets the highest priority so far
    ids, _ = replay.sample(np.random.default_rng(0), 1, 9000)
    np.testing.assert_allclose(np.bincount(ids), [1000, 2000, 3000, 3000], atol=2)


def test_a_late_priority_for_an_overwritten_row_is_dropped():
    replay = replay_of(capacity=5, **PRIORITIZED)
    replay.add(zeros(SPEC, 2, 1))
    early, _ = replay.sample(np.random.default_rng(0), 1, 2)
    for _ in range(2):
        replay.add(zeros(SPEC, 2, 1))
    replay.prioritize(early, np.full(2, 1e6))
    ids, _ = replay.sample(np.random.default_rng(0), 1, 400)
    assert np.bincount(ids).tolist() == [0, 0, 100, 100, 100, 100]


@pytest.mark.parametrize("options", [{}, PRIORITIZED])
def test_a_wrapped_buffer_is_restored_exactly_and_no_row_is_written_twice(monkeypatch, options):
    monkeypatch.setattr(segments, "MAX_BYTES", 100)
    replay, rollouts = replay_of(envs=2, capacity=37, n_step=3, **options), stream(0, 2, 3)
    directory, rng = Path("replay"), np.random.default_rng(0)
    for _ in range(20):
        replay.add(next(rollouts))
        for batches in replay.batches(rng):
            replay.feedback(rng.random(batches.order.shape))
        stored = replay.save(directory)
        copy = replay_of(envs=2, capacity=37, n_step=3, **options)
        copy.restore(directory, stored, lambda rows: rows.arrays)
        np.testing.assert_equal(
            *(r.sample(np.random.default_rng(1), 2, 50) for r in (copy, replay))
        )
    written = [path.stem.split("-")[1:] for path in directory.iterdir()]
    assert sum(int(end) - int(start) for start, end in written) == replay.ring.end


def test_a_replay_too_large_for_memory_is_refused_with_one_that_fits():
    with pytest.raises(
        covey.UsageError, match=r"needs 22,000.0 GB.*capacity (\d+) would"
    ) as caught:
        replay_of(capacity=10**12)
    assert replay_of(capacity=int(str(caught.value).split()[-3])).ring.capacity > 1000


@given(seed=st.integers(0, 2**32), n_step=st.integers(1, 4), sequence=st.sampled_from([1, 3]))
def test_signals_are_summed_as_rewards_are_and_extras_stay_with_their_action(
    seed, n_step, sequence
):
    replay = replay_of(envs=2, capacity=24, n_step=n_step, sequence=sequence, batch_size=6)
    for _, rollout in zip(range(9), stream(seed, 2, 4), strict=False):
        signals = {"cost": np.where(rollout.valid, -2 * rollout.reward, 0)}
        replay.add(rollout._replace(signals=signals, extras={"echo": rollout.action.repeat(2, -1)}))
    _, data = replay.sample(np.random.default_rng(seed), 1, 50)
    real = data.weight > 0
    assert data.reward.shape == ((50, 3) if sequence > 1 else (50,))
    np.testing.assert_allclose(data.signals["cost"][real], -2 * data.reward[real], rtol=1e-5)
    np.testing.assert_array_equal(data.extras["echo"], data.action.repeat(2, -1))

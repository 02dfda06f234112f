from pathlib import Path

import numpy as np
import pytest

import covey
from covey.buffers import parl
from covey.buffers.replay import Replay
from covey.experience import OffPolicy
from covey.spec import Choices, Continuous, Field, Spec

SPEC = Spec((Field((2,), "float32"),), Continuous(1, bounded=True))


def saved(**changes):
    """Full, and wrapped: the order in time is rows 2, 3, 4, 0, 1. Row 3 ends an episode."""
    first = np.array([11, 20, 0, 1, 10], np.float32)
    arrays = {
        "obs": np.stack([first, -first], axis=1),
        "next_obs": np.stack([first + 1, -first - 1], axis=1),
        "action": first[:, None] / 32,
        "reward": first + 100,
        "terminal": first == 1,
        "other": np.array([5, 2]),
    }
    np.savez("replay.npz", **{k: v for k, v in (arrays | changes).items() if v is not None})
    return Path("replay.npz")


def loaded(path, spec=SPEC, capacity=100):
    replay = Replay(
        OffPolicy(capacity, 4, 1, warmup_steps=5, n_step=3, gamma=0.5, lag=0), spec, 1, 4
    )
    replay.preload(parl.read(path, spec, capacity))
    return replay


def drawn(replay):
    _, batch = replay.sample(np.random.default_rng(0), 1, 200)
    columns = batch.observation[0][:, 0], batch.next_observation[0][:, 0], batch.reward
    return sorted(set(zip(*columns, batch.discount, batch.action[:, 0], strict=True)))


@pytest.mark.parametrize("chunk", [1, 2, 1024])
def test_rows_stay_one_step_long_and_share_their_observations(monkeypatch, chunk):
    monkeypatch.setattr(parl, "_CHUNK", chunk)
    replay = loaded(saved())
    assert drawn(replay) == [
        (x, x + 1, x + 100, 0.5 * (x != 1), x / 32) for x in (0, 1, 10, 11, 20)
    ]
    assert replay.ring.end == 8
    assert not replay.warming_up


def test_padding_is_left_out_and_a_small_ring_keeps_the_newest():
    assert [row[0] for row in drawn(loaded(saved(other=np.array([2, 2]))))] == [11, 20]
    assert [row[0] for row in drawn(loaded(saved(), capacity=4))] == [11, 20]


def test_discrete_actions_are_a_flat_column():
    path = saved(action=np.array([0, 1, 2, 1, 0], np.int32))
    replay = loaded(path, Spec(SPEC.observation, Choices((3,))))
    assert [row[-1] for row in drawn(replay)] == [2, 1, 0, 0, 1]
    with pytest.raises(covey.UsageError, match="from 0 to 2, but it should be counted from 0 to 1"):
        loaded(path, Spec(SPEC.observation, Choices((2,))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros((5, 3))}, r"obs is float64 of shape \(5, 3\).*\(5, 2\)"),
        ({"action": np.zeros((5, 4))}, r"action .*\(5, 4\).*\(5, 1\)"),
        ({"action": np.full((5, 1), 2.0)}, r"scaled to \[-1, 1\]"),
        ({"reward": np.full(5, np.nan)}, "reward holds NaN"),
        ({"terminal": None}, "has no terminal"),
        ({"other": np.array([9, 0])}, "9 of its 5 rows"),
        ({"other": np.array([{}, {}])}, "damaged.*allow_pickle"),
    ],
)
def test_a_mismatch_is_named(changes, message):
    with pytest.raises(covey.UsageError, match=message):
        loaded(saved(**changes))


@pytest.mark.parametrize("damage", [lambda b: b[:-40], lambda b: b[:200] + b"oops" + b[204:]])
def test_a_damaged_file_is_refused(damage):
    path = saved()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(covey.UsageError, match="damaged"):
        loaded(path)

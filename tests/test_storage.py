import errno
import os

import numpy as np
import pytest

import covey
from covey.system import storage

ARRAYS = {
    "scalar": np.array(3, np.int32),
    "transposed": np.arange(6.0).reshape(2, 3).T,
    "empty": np.zeros((0, 2), bool),
}


def test_arrays_come_back_with_their_shapes_and_dtypes(tmp_path):
    storage.write(tmp_path / "f", ARRAYS, {"step": 3})
    arrays, header, _ = storage.read(tmp_path / "f")
    assert header == {"step": 3}
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-1] + bytes([b[-1] ^ 1]),
        lambda b: b[: len(b) // 2],
        lambda b: b"",
        lambda b: b.replace(b'step\\": 3', b'step\\": 4'),
        lambda b: (2**60).to_bytes(8, "little") + b[8:],
    ],
    ids=["a bit", "cut short", "empty", "the header", "a lying length"],
)
def test_damage_is_detected(tmp_path, damage):
    path = tmp_path / "f"
    storage.write(path, ARRAYS, {"step": 3})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(storage.DamagedError, match="f is damaged"):
        storage.read(path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", storage.FORMAT + 1)
        storage.write(tmp_path / "f", ARRAYS, {})
    with pytest.raises(covey.UsageError, match="Upgrade"):
        storage.read(tmp_path / "f")


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    storage.write_atomically(tmp_path / "f", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(covey.RunError, match="No space left"):
        storage.write_atomically(tmp_path / "f", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("f", b"old")]

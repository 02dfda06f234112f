from collections import deque

import numpy as np
import pytest

import covey
from covey.envs.stepping.state import packed, unpacked


def test_a_state_comes_back_with_its_types_and_can_be_changed():
    state = {
        "arrays": [np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), np.array(["ab", "c"])],
        (1, "key"): (np.float32(0.1), 2**100, -0.0, float("inf"), "tëxt", None, True, b"\0"),
        3: [deque([1], 4), {2}, ["list"]],
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    again = unpacked(packed(state))
    assert repr(again) == repr(state)
    again["arrays"][0][0, 0] = 9


def test_an_object_is_refused_by_its_type():
    with pytest.raises(covey.UsageError, match="gave a Generator.*bit_generator.state"):
        packed({"rng": np.random.default_rng()})

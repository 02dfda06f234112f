import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.envs.spaces import space_json
from covey.envs.spaces.translation import Spaces
from covey.spec import Continuous

from probes import vector

ANY = Discrete(2)
BOXES = st.sampled_from(
    [
        Box(vector(0, 10), vector(1, 20)),
        Box(-0.1, 0.3, (2, 2), np.float64),
        Box(0.1, 0.7, ()),
        Box(-3, 4, (2,), np.int64),
        Box(0, 255, (1,), np.uint8),
        Box(0, np.inf, (2,), np.int32),
        Box(-np.inf, np.inf, (3,)),
        Box(vector(0, -np.inf), vector(np.inf, 5)),
    ]
)
CHOICES = st.sampled_from(
    [
        Discrete(3, start=-1),
        MultiDiscrete([[2, 3], [4, 1]], start=[[1, 0], [-2, 7]]),
        MultiBinary(3),
        MultiBinary([2, 2]),
    ]
)


def nested(leaves):
    def containers(inner):
        children = st.lists(inner, min_size=1, max_size=3)
        return children.map(Tuple) | children.map(lambda c: Dict(list(zip("zay", c, strict=False))))

    return st.recursive(leaves, containers, max_leaves=5)


def to_env(space, *rows):
    spaces = Spaces(ANY, space)
    return spaces.to_env(np.array(rows, spaces.spec.action.dtype))


@given(nested(BOXES) | nested(CHOICES), st.integers(0, 2**32))
def test_the_space_contains_whatever_the_policy_gives(space, seed):
    rng, action = np.random.default_rng(seed), Spaces(ANY, space).spec.action
    if isinstance(action, Continuous):
        rows = rng.choice([-50, -1, -0.3, 0, 0.999, 1, 50], (4, action.size))
    else:
        rows = rng.integers(action.counts, size=(4, action.size))
    assert all(space.contains(value) for value in to_env(space, *rows))


@given(nested(BOXES | CHOICES), nested(BOXES) | nested(CHOICES))
def test_spaces_survive_json(observation, action):
    before = Spaces(observation, action)
    after = space_json.load(json.loads(json.dumps(space_json.dump(before))))
    assert (after.observation, after.action, after.spec) == (observation, action, before.spec)
    assert before.mismatch(after) is None


def test_a_discrete_space_keeps_its_start():
    assert to_env(Discrete(3, start=-1), [0], [1], [2]) == [-1, 0, 1]


def test_a_box_is_scaled_once_to_its_own_bounds():
    actions = to_env(Box(vector(0, 10), vector(1, 20)), [-1, 1], [0.5, 0])
    np.testing.assert_array_equal(actions, [[0, 20], [0.75, 15]])


def test_each_integer_of_a_box_gets_an_equal_share():
    actions = to_env(Box(0, 2, (1,), np.int64), *np.linspace(-0.999, 0.999, 300)[:, None])
    assert np.bincount(np.ravel(actions)).tolist() == [100, 100, 100]


def test_the_largest_float_is_no_bound():
    top = np.finfo(np.float32).max
    assert to_env(Box(-top, top, (1,)), [0.5])[0] == 0.5


def test_observations_follow_the_spaces_order_not_the_values():
    space = Dict([("b", Discrete(9)), ("a", Tuple([Discrete(9), Dict(c=Discrete(9))]))])
    assert Spaces(space, ANY).split({"a": (2, {"c": 3}), "b": 1}) == [1, 2, 3]


def test_a_mixed_action_keeps_the_order_of_its_parts():
    parts = [("size", Box(0, 10, (1,))), ("mode", Discrete(3, start=5)), ("lean", Box(-2, 2, (1,)))]
    spaces = Spaces(ANY, Dict([*parts, ("bits", MultiBinary(2))]))
    ours = {"choices": np.array([[2, 0, 1]]), "continuous": np.array([[0.5, -0.5]])}
    (theirs,) = spaces.to_env(ours)
    np.testing.assert_equal(theirs, {"size": [7.5], "mode": 7, "lean": [-1], "bits": [0, 1]})
    np.testing.assert_equal(spaces.from_env(theirs), {k: v[0] for k, v in ours.items()})


@pytest.mark.parametrize(
    ("observation", "action", "message"),
    [
        (Dict(log=Sequence(ANY)), ANY, r"observation\['log'\] space is a .*Sequence"),
        (Dict(), ANY, "empty"),
    ],
)
def test_an_unsupported_space_is_named(observation, action, message):
    with pytest.raises(covey.UsageError, match=message):
        Spaces(observation, action)


def test_an_observation_of_the_wrong_shape_is_named():
    with pytest.raises(covey.UsageError, match=r"observation\['x'\] has shape \(3,\).*\(2,\)"):
        Spaces(Dict(x=Box(0, 1, (2,))), ANY).checked({"x": np.zeros(3)})

"""What an environment may give, and what is said when it gives something else."""

import json
import threading
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import covey
from covey.envs.probing.probe import USUAL, spaces_of
from covey.envs.sources.factory import EnvFactory
from covey.envs.stepping.checked_env import checked_env

import harness
from simulators import Keyed, Named, Part, Scripted

SMALL = {"space": Box(0, 9, (2,), np.uint8), "usual": np.zeros(2, np.uint8)}
CODES = {"space": MultiDiscrete([2, 3], start=[0, 5]), "usual": [0, 5]}
ONE = {"space": Discrete(3), "usual": 0}
NESTED = {"space": Dict(a=Discrete(2), b=Box(0, 1, (1,))), "usual": {"a": 0, "b": [0.5]}}
PICTURE = {"space": Box(0, 255, (5, 5), np.uint8), "usual": np.zeros((5, 5), np.uint8)}


def checked(make, log_info=()):
    env = EnvFactory(make)()
    env = checked_env(env, spaces_of(env, "It", USUAL), "It", log_info)
    env.reset(7)
    return env


def third_step(**script):
    env = checked(lambda: Scripted(**script))
    arrays, *rest = [env.step(0) for _ in range(3)][-1]
    return [array.tolist() for array in env.spaces.copied(arrays)], *rest


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"observation": np.zeros(1)}, r"observation has shape \(1,\), but its space says \(2,\)"),
        ({"observation": 0.5}, r"observation has shape \(\)"),
        ({"observation": [[0], [0, 1]]}, r"observation is \[\[0\], \[0, 1\]\]"),
        ({"observation": None}, "Only a termination may have None"),
        ({"observation": None, "truncated": True}, "Only a termination may have None"),
        ({"observation": np.zeros(3), "terminated": True}, r"shape \(3,\)"),
        ({"observation": np.array([1j, 0])}, "Return numbers"),
        (
            SMALL | {"observation": [0.1, 0.9]},
            r"observation\[0\] is 0.1.*uint8 cannot hold.*float32",
        ),
        (SMALL | {"observation": np.array([0, 300])}, r"observation\[1\] is 300.*only 0 to 255"),
        (SMALL | {"observation": [np.nan, 0]}, "is nan.*finite"),
        (PICTURE | {"observation": np.full((5, 5), 0.5)}, "is 0.5.*cannot hold"),
        (ONE | {"observation": 3}, r"observation is 3.*Discrete\(3\), has only 0 to 2"),
        (ONE | {"observation": -1}, "is -1"),
        (ONE | {"observation": 1.5}, "is 1.5"),
        (CODES | {"observation": np.array([1, 4])}, r"observation\[1\] is 4.*only 5 to 7"),
        (NESTED | {"observation": {"a": 0}}, r"has the keys \['a'\].*a part 'b'"),
        (NESTED | {"observation": {"a": 2, "b": [0]}}, r"observation\['a'\] is 2"),
        ({"reward": np.ones(2)}, "reward is array.*one number"),
        ({"reward": None}, "reward is None"),
        ({"reward": "1"}, "reward is '1'"),
        ({"terminated": np.array([False, False])}, r"terminated is array.*any\(\)"),
        ({"truncated": "False"}, "truncated is 'False'"),
        ({"terminated": 0.5}, "terminated is 0.5"),
        ({"truncated": {"a": 1}, "info": False}, "truncated is {'a': 1}.*in that order"),
        ({"truncated": {}, "info": False}, "info is False.*in that order"),
    ],
)
def test_a_fault_is_named_with_its_value_its_place_and_its_cure(script, message):
    with pytest.raises(covey.RunError, match=f"at step 3 of the episode with seed 7.*{message}"):
        third_step(**script)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ({"reward": np.array([2.5])}, ([[0, 0]], 2.5, False, False)),
        ({"reward": [Fraction(1, 2)]}, ([[0, 0]], 0.5, False, False)),
        ({"reward": np.True_, "terminated": (False,)}, ([[0, 0]], 1, False, False)),
        ({"terminated": np.array([True])}, ([[0, 0]], 1, True, True)),
        ({"truncated": 1.0, "info": None}, ([[0, 0]], 1, False, True)),
        ({"observation": None, "terminated": True}, ([[0, 0]], 1, True, True)),
        (NESTED | {"observation": None, "terminated": True}, ([0, [0]], 1, True, True)),
        (ONE | {"observation": 3, "terminated": True}, ([3], 1, True, True)),
        ({"observation": (5, -5)}, ([[5, -5]], 1, False, False)),
        (SMALL | {"observation": [2.9999999, 200.0]}, ([[3, 200]], 1, False, False)),
        (ONE | {"observation": np.array([2.0])}, ([2], 1, False, False)),
        (NESTED | {"observation": {"a": True, "b": 1, "c": 0}}, ([1, [1]], 1, False, False)),
        (PICTURE | {"observation": np.full((5, 5), 7.5)}, ([[[7] * 5] * 5], 1, False, False)),
    ],
)
def test_what_has_only_one_meaning_is_accepted(script, expected):
    assert third_step(**script) == expected


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_fault_in_training_stops_the_run_without_a_traceback(workers):
    options = {"workers": workers, "restore": "reset"}  # so that no trial finds it first
    with pytest.raises(covey.RunError, match="at step 3 .* shape") as caught:
        harness.train(lambda: Scripted(observation=np.zeros(1)), "run", **options)
    assert "Traceback" not in str(caught.value)


def test_a_fault_in_the_first_step_is_a_mistake_that_leaves_no_folder():
    with pytest.raises(covey.UsageError, match="at step 0 .* is 3"):
        harness.train(lambda: Scripted(Discrete(3), 3), "run")
    assert not Path("run").exists()


def test_a_64_bit_integer_reaches_the_statistics_at_its_true_size():
    run = harness.train(
        lambda: Scripted(Box(0, 2**40, (1,), np.int64), np.array([3 * 10**9])), "run"
    )
    (origin,) = run.config["origins"]["observation"]
    assert origin + harness.state(run).model.encoder.moments.mean == pytest.approx([3e9])
    with pytest.raises(covey.RunError, match="3000000000.*Give the Box bounds"):
        third_step(space=Box(0, 9, (1,), np.int64), usual=[0], observation=np.array([3 * 10**9]))


def test_an_info_value_that_is_missing_for_now_is_skipped():
    info = {"gap": None, "ratio": np.nan, "count": np.array([2]), "lock": threading.Lock()}
    env = checked(lambda: Scripted(info=info), ["gap", "ratio", "count"])
    for _ in range(3):
        env.step(0)
    assert env.episode.info == {"count": 2}


KEYS = [tuple(Part), ((0, 1), (0, 2)), (np.int64(3), "a"), (frozenset("ab"), b"c")]


@pytest.mark.parametrize("keys", KEYS)
def test_any_hashable_key_serves_in_a_dict_space(keys):
    run = harness.train(lambda: Keyed(keys), "run", steps=1500, learning_rate=0.02)
    assert covey.evaluate(run).mean == 1
    action = covey.load("run").act(dict(zip(keys, [1, 0], strict=True)))
    assert [action[key] for key in keys] == [1, 0]


@pytest.mark.parametrize("agents", KEYS)
def test_any_hashable_value_serves_as_an_agents_id(agents):
    options = {
        "steps": 600,
        "learning_rate": 0.02,
        "reward": lambda agent, reward: reward * (agent in agents),
    }
    run = harness.train(lambda: Named(agents), "run", "mappo", **options)
    assert covey.evaluate(run).mean == 1
    assert covey.load("run").act(dict.fromkeys(agents, 0)) == dict.fromkeys(agents, 1)
    assert covey.evaluate(lambda seen: dict.fromkeys(seen, 1), lambda: Named(agents)).mean == 1


def team_step(**extra):
    env = checked(lambda: Named(**extra), ["level"])
    return env, env.step({"a": 1, "b": 0})


def test_keys_that_are_no_agents_are_ignored_where_nothing_is_lost():
    common = {"observations": {"common": "?"}, "infos": {"common": {"level": 4}, "step": 1}}
    env, (_, rewards, _, last) = team_step(terminated={"__all__": False}, **common)
    assert (rewards.tolist(), last, env.episode.info, env.notices) == (
        [1, 0],
        True,
        {"level": 4},
        set(),
    )
    with pytest.raises(covey.RunError, match="'total', which is no agent"):
        team_step(rewards={"total": 1.0, "b": np.array([2.0])})


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"only_rewards": {0: 1.0, 1: 0.0}}, r"reward 1.0 is under the key 0.*\['a', 'b'\]"),
        ({"only_rewards": {"a": 0, "b": 0, "team": 5}}, "reward 5 is under the key 'team'"),
        ({"only_rewards": [1.0, 0.0]}, "should be a dict by agent"),
        ({"rewards": {"b": [1, 2]}}, "reward of b is"),
        ({"terminated": {"a": [True, True]}}, r"terminated\['a'\] is"),
        ({"observations": {"b": 4}}, "agent 'b': The observation is 4"),
    ],
)
def test_a_teams_fault_is_named(extra, message):
    with pytest.raises(covey.RunError, match=message):
        team_step(**extra)


def test_each_copy_has_its_own_arguments_and_numpy_numbers_are_numbers():
    def make(config, scale):
        return Scripted(reward=config.pop("prize", 0) * scale)

    arguments = {"config": {"prize": np.int64(50)}, "scale": np.float32(2)}
    run = harness.train(make, "run", env_arg=arguments, seed=np.int64(3), gamma=np.float32(0.5))
    assert run.eval_return == run.metrics[-1]["train/return"] == 104
    assert "prize: 50" in Path("run/config.yaml").read_text()
    assert json.loads(Path("run/run.json").read_text())["device"] == "cpu"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((np.zeros(2), {}), "all that reset returned"),
        (np.zeros((4, 2)), "a batch of 4"),
        (None, "given None"),
        ([np.nan, 0], r"nan as its observation\[0\]"),
    ],
)
def test_a_policy_says_what_it_was_given_in_place_of_an_observation(given, message):
    setup, train_state = harness.started(Scripted)
    with pytest.raises(covey.UsageError, match=message):
        covey.Policy(train_state.policies[0], setup.metadata.spaces).act(given)

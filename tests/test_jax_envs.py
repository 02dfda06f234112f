"""Info, masks, teams and self-play within the scan give what separate copies would."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import covey
from covey.acting import scan
from covey.acting.scan import ScanCollector
from covey.envs.sources.jax_env import aside
from covey.envs.stepping.checked_env import checked_env
from covey.envs.stepping.episodes import tally
from covey.system import compilation, imports
from covey.training import self_play
from covey.training.resources import Processor, processor

import harness
import jax_games

ONE = {"actors": None}


def first_round(env, algorithm, **options):
    setup, state = harness.started(env, algorithm, **ONE | options)
    collector = ScanCollector(setup.worker_config, jax.devices("cpu")[0])
    collector.request(0, self_play.acting(state))
    return setup, jax.device_get(collector.collect())


@pytest.mark.parametrize(
    ("env", "algorithm", "options"),
    [
        (jax_games.Burner, "ppo", {"limit": {"fuel": 1}, "log_info": ["t:mean", "t:min", "t"]}),
        (jax_games.Nim, "ippo", {}),
        (jax_games.Crew, "mappo", {"limit": {"wear": 1}, "log_info": ["wear:max", "lift:sum"]}),
    ],
)
def test_its_rows_and_episodes_are_those_of_a_checked_copy(env, algorithm, options):
    setup, round_ = first_round(env, algorithm, **options)
    spaces, rollout, episodes = setup.metadata.spaces, round_.rollout, []
    copy = checked_env(setup.worker_config.train_env(), spaces, "it", setup.worker_config.log_info)
    for column in range(4):
        arrays, terminal, last = copy.reset(0), False, False
        for t in range(len(rollout.reward)):
            for ours, theirs in zip(rollout.observation, arrays, strict=True):
                np.testing.assert_allclose(ours[t, column], theirs, atol=1e-6)
            assert (rollout.terminal[t, column], rollout.last[t, column]) == (terminal, last)
            if last:
                arrays, terminal, last = copy.reset(0), False, False
                continue
            (action,) = spaces.to_env(jax.tree.map(lambda x, i=(t, [column]): x[i], rollout.action))
            arrays, reward, terminal, last = copy.step(action)
            np.testing.assert_allclose(rollout.reward[t, column], reward, atol=1e-6)
            for key, rows in rollout.signals.items():
                np.testing.assert_allclose(rows[t, column], copy.signal(key))
            episodes += [copy.episode] * last
    assert list(rollout.signals) == list(options.get("limit", ()))
    assert round_.episodes == {k: pytest.approx(x, 1e-5) for k, x in tally(episodes).items()}


def test_coveys_own_draws_use_no_key_that_an_environment_splits_off():
    key = jax.random.key(0)
    assert not any((jax.random.split(key, 1000) == aside(key, n)).any() for n in range(4))


def test_in_self_play_an_earlier_policy_keeps_its_seat_for_an_episode():
    _, round_ = first_round(jax_games.Nim, "ippo", self_play=True, envs=64)
    seats, first = round_.rollout.observation["past"], round_.rollout.first
    assert (seats[1:] == seats[:-1])[~first[1:]].all()
    np.testing.assert_allclose(seats[first].mean(0), 0.25, atol=0.1)
    assert not seats.all(-1).any()


@pytest.mark.slow
def test_self_play_finds_the_winning_moves_and_resumes_exactly():
    options = ONE | {"self_play": True, "envs": 32, "batch_size": 128, "learning_rate": 0.01}
    options |= {"decay_steps": 12_000, "eval_every": 6000}
    run = harness.train(jax_games.Nim, "run", "ippo", **options | {"steps": 12_000})
    for agent, sticks in [("first", 7), ("first", 5), ("first", 4), ("second", 5), ("second", 2)]:
        seen = {agent: {"sticks": sticks, "action_mask": [1, 1]}}
        assert 1 + covey.load(run.path, checkpoint="latest").act(seen)[agent] == sticks % 3
    harness.train(jax_games.Nim, "stopped", "ippo", **options | {"steps": 6000})
    harness.resume("stopped", steps=12_000)
    assert harness.weights("stopped") == harness.weights("run")
    # Against it, random play makes no illegal move, which would pay NaN, and always loses.
    rival = {"opponent": {"first": "run"}, "frozen": [], "steps": 64}
    beaten = harness.train(jax_games.Nim, "beaten", "ippo", **ONE | rival)
    assert beaten.metrics[-1]["train/second/return"] == -1
    mixed = harness.train(jax_games.Nim, "mixed", "ippo", **ONE, opponent={"second": "random"})
    assert -1 < mixed.metrics[-1]["train/second/return"] < 1


@pytest.mark.slow
def test_a_team_is_learned_from_replay():
    options = ONE | {"steps": 1500, "learning_rate": 0.01, "rollout_length": 32}
    run = harness.train(jax_games.Pair, "run", "qmix", **options, replay_capacity=2000)
    assert covey.evaluate(run, episodes=12, checkpoint="latest").mean == 1


@pytest.mark.slow
def test_an_evaluation_in_the_scan_is_that_of_covey_eval():
    run = harness.train(jax_games.Crew, "run", "mappo", **ONE, steps=64, log_info=["wear:sum"])
    found, record = covey.evaluate(run, episodes=1, checkpoint="latest"), run.metrics[-1]
    assert record["eval/return"] == pytest.approx(found.mean, 1e-5)
    assert record["eval/info/wear:sum"] == pytest.approx(found.info["wear:sum"])


def test_a_sweeps_runs_share_their_scans_and_keep_their_own_results(monkeypatch):
    def rewards(seed, fuel=2.0):
        options = {"seed": seed, "env_arg": {"fuel": fuel}, "log_info": ["fuel:sum"]}
        _, round_ = first_round("jax_games:Burner", "ppo", **options)
        return round_.rollout.reward.tolist(), round_.episodes

    alone = rewards(1), rewards(1, 3.0)
    monkeypatch.setattr(scan, "_kept", {})
    monkeypatch.setattr(compilation, "is_in_sweep", True)
    assert rewards(0) != alone[0]
    first = dict(scan._kept)
    imports.forget_edited_files()
    assert (rewards(1), scan._kept) == (alone[0], first)
    assert rewards(1, 3.0) == alone[1]


def test_replay_on_the_device_learns_and_resumes_as_on_the_host(monkeypatch):
    env, algorithm, options = jax_games.Pair, "qmix", ONE | {"eval_episodes": 0, "decay_steps": 256}
    # As on a GPU, the learner and the environment share one device.
    monkeypatch.setattr("covey.training.learner.device_with_one_thread", lambda _: jax.devices()[0])
    harness.train(env, "host", algorithm, **options)
    monkeypatch.setattr(Processor, "room_for", lambda self, size: self.devices[0])
    _, state = harness.started(env, algorithm, **options)
    assert isinstance(state.buffer.ring.observation(np.zeros(1, int))[-1], jax.Array)
    harness.train(env, "device", algorithm, **options | {"steps": 128})
    harness.resume("device", steps=256)
    assert harness.weights("device") == harness.weights("host")


def test_replay_goes_only_to_a_gpu_that_has_room_for_each_of_its_runs():
    gpu = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 800})
    assert Processor((gpu,), 0).room_for(400) is gpu
    assert Processor((gpu,), 0, mapped_runs=2).room_for(400) is None
    assert Processor((gpu, gpu), 0).room_for(1) is None
    assert processor("cpu", 1).room_for(1) is None


def test_a_nan_in_the_info_is_named():
    class Late(jax_games.Burner):
        max_episode_steps = 10**6

        def step(self, key, t, action):
            *given, info = super().step(key, t, action)
            return *given, {"fuel": jax.numpy.where(t == 9999, np.nan, info["fuel"])}

    with pytest.raises(covey.RunError, match="NaN or infinite value for fuel:sum"):
        first_round(Late, "ppo", log_info=["fuel:sum"], envs=1, rollout_length=10_000)


@pytest.mark.parametrize(
    ("last", "words"), [({"action_mask": np.ones(2)}, "Dict observation"), (0.0, "sixth value")]
)
def test_what_cannot_be_its_info_is_refused(last, words):
    class Odd(jax_games.Burner):
        def step(self, key, t, action):
            return *super().step(key, t, action)[:5], last

    with pytest.raises(covey.UsageError, match=words):
        harness.started(Odd, **ONE)


def test_a_reset_in_gymnaxs_order_is_named():
    class Swapped(jax_games.Burner):
        def reset(self, key):
            return np.zeros(1), (0, 0)

    with pytest.raises(covey.UsageError, match="observation first"):
        harness.started(Swapped, **ONE)


def test_a_missing_suite_is_named_with_its_install(monkeypatch):
    monkeypatch.setitem(harness.sys.modules, "pgx", None)
    with pytest.raises(covey.UsageError, match="pip install pgx"):
        harness.started("pgx:hex")

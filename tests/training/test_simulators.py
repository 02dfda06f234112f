"""Environments that are scarce, keep state, or lean on their process."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.acting import dispatch

import harness
import probes
import simulators
from harness import resume, train, weights
from simulators import Curriculum, Drift, Saved, Seat

slow = pytest.mark.slow
INEXACT = "no longer exactly"


def seats():
    return sorted({int(line) for line in Path("seats.log").read_text().split()})


def straight_and_resumed(env, algorithm="ppo", **options):
    options |= {"decay_steps": 600}
    straight = train(env, "straight", algorithm, steps=600, **options)
    train(env, "run", algorithm, steps=250, **options)
    return weights(straight), weights(resume("run", steps=600, env=env))


@pytest.mark.parametrize(("workers", "numbers"), [(0, 5), pytest.param(2, 6, marks=slow)])
def test_live_copies_have_small_numbers_of_their_own(workers, numbers, caplog):
    run = train(Seat, "run", env_index="seat", workers=workers, eval_episodes=2, eval_every=64)
    assert seats() == list(range(numbers))
    assert covey.evaluate(resume(run, steps=320)).lengths == [20] * 10
    assert not caplog.text


@pytest.mark.parametrize(
    "options",
    [{}, {"eval_env_arg": {"flavour": "held out"}}, pytest.param({"workers": 1}, marks=slow)],
)
def test_with_one_copy_evaluation_takes_turns_and_changes_no_weight(options, caplog):
    shared = {"envs": 1, "actors": 1, "steps": 200, "frame_stack": 2}
    run = train(Seat, "run", "sac", env_copies=1, eval_every=30, **shared | options)
    assert sum("eval/return" in record for record in run.metrics) > 5
    assert weights(run) == weights(train(Drift, "free", "sac", eval_episodes=0, **shared))
    assert not caplog.text


@slow
@pytest.mark.parametrize(
    "options", [{"env_copies": 4}, {"env_copies": 5}, {"env_copies": 5, "seeds": 2}]
)
def test_the_limit_on_copies_holds_across_processes(options, caplog):
    train(Seat, "run", env_index="seat", workers=2, eval_episodes=2, eval_every=64, **options)
    assert seats() == list(range(options["env_copies"]))
    assert not caplog.text


@slow
def test_seeds_side_by_side_share_no_number(caplog):
    runs = train(Seat, "run", env_index="seat", seeds=2, workers=2, env_arg={"delay": 0.003})
    assert [run.steps >= 256 for run in runs] == [True, True]
    assert not caplog.text


def test_a_limit_on_copies_lowers_the_default_and_refuses_more():
    options = {"env_copies": 2, "steps": 1, "workers": 0, "quiet": True, "epochs": 1, "hidden": [8]}
    covey.train("ppo", Drift, out="run", **options)
    hyperparameters = harness.stored("run").header["hyperparameters"]
    assert (hyperparameters["envs"], hyperparameters["rollout_length"]) == (2, 1024)
    with pytest.raises(covey.UsageError, match="--envs 3 .* only 2"):
        covey.train("ppo", Drift, envs=3, **options)


def test_an_object_is_the_one_copy_and_stays_open():
    rig, options = Seat(), {"envs": 1, "actors": 1, "eval_every": 50, "workers": None}
    run = resume(train(rig, "run", **options), steps=400, env=rig, workers=None)
    assert covey.evaluate(run).returns == covey.evaluate(run.policy, rig).returns
    assert rig.lock.is_locked
    twin = train(Drift, "twin", steps=400, decay_steps=256, **options | {"workers": 0})
    assert weights(run) == weights(twin)
    with pytest.raises(covey.UsageError, match="one copy in this process, so workers"):
        train(rig, "other", workers=1)


def test_a_function_that_returns_one_object_is_refused_unless_one_is_enough():
    one = Drift()
    with pytest.raises(covey.UsageError, match="same environment each time"):
        train(lambda: gym.wrappers.TimeLimit(one, 5), "run")
    assert train(lambda: one, "run", envs=1, actors=1, eval_episodes=0).steps >= 256


@pytest.mark.parametrize("options", [{}, {"max_episode_steps": 7, "frame_stack": 2}])
def test_a_curriculum_resumes_exactly_from_its_own_state(options, caplog):
    Path("shaping.py").write_text("def moved(observation, reward): return reward + observation[0]")
    straight, resumed = straight_and_resumed(Saved, "sac", reward="shaping.py:moved", **options)
    assert straight == resumed
    assert not caplog.text


def test_an_endless_episodes_checkpoint_does_not_grow():
    def size():
        return sum(array.nbytes for array in harness.stored("run").arrays.values())

    train(Saved, "run", env_arg={"limit": 10**9}, eval_episodes=0)
    before = size()
    resume("run", steps=2500)
    assert size() - before < 40  # digits, of four environments' counters


@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"limit": 1}])
def test_a_curriculum_without_a_state_is_said_to_be_inexact(options, caplog):
    straight, resumed = straight_and_resumed(Curriculum, env_arg=options)
    assert straight != resumed
    assert caplog.text.count(INEXACT) == 1


def test_a_state_that_lacks_something_gives_way_to_replay(caplog):
    straight, resumed = straight_and_resumed(simulators.Forgetful)
    assert straight == resumed
    assert "state lacks something. A resume will replay" in caplog.text
    with pytest.raises(covey.UsageError, match="needs get_state"):
        train(Drift, "other", restore="state")


def test_restore_reset_repeats_no_action(caplog):
    actions = []

    class Rig(Drift):
        def step(self, action):
            actions.append(float(action[0]))
            return super().step(action)

    train(Rig, "run", restore="reset", eval_episodes=0, env_arg={"limit": 1000})
    run = resume("run", steps=500, env=Rig)
    assert len(set(actions)) == len(actions) == run.steps
    assert caplog.text.count(INEXACT) == 1


def test_a_long_replay_shows_progress_obeys_the_time_limit_and_loses_nothing(monkeypatch, capsys):
    monkeypatch.setattr(dispatch, "REPLAY_SECONDS", 0)
    options = {"env_arg": {"limit": 10**9}, "eval_episodes": 0, "decay_steps": 500, "lag": 2}
    first = train(Drift, "run", "impala", **options)
    assert resume("run", steps=500, time_limit=1e-9, quiet=False).steps == first.steps
    assert "Replaying the environments' episodes: 1 of 256 steps" in capsys.readouterr().err
    assert weights(resume("run")) == weights(train(Drift, "twin", "impala", steps=500, **options))


def test_an_evaluation_does_not_outlast_the_time_limit_by_much(caplog, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(
        "covey.acting.evaluation.time", type("T", (), {"monotonic": clock.__next__})
    )
    run = train(Drift, "run", time_limit=1e-9)
    assert (run.steps > 0, run.eval_return) == (True, None)
    assert "past --time-limit" in caplog.text


@pytest.mark.parametrize("env", [simulators.GlobalNumpy, simulators.GlobalPython])
def test_a_global_generator_is_each_copys_own(env, caplog):
    straight, resumed = straight_and_resumed(env)
    often = train(env, "often", steps=600, eval_every=64)
    assert straight == resumed == weights(often)
    assert not caplog.text


@slow
@pytest.mark.parametrize("env", [simulators.GlobalNumpy, simulators.Chaotic])
def test_a_global_generator_or_blas_makes_no_difference_between_workers(env):
    inline, apart = (train(env, f"w{n}", workers=n, steps=500) for n in (0, 2))
    assert weights(inline) == weights(apart)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=slow)])
def test_each_copy_keeps_the_directory_that_it_chose_and_the_run_stays(workers, tmp_path):
    run = train(simulators.Homely, "run", env_index="number", workers=workers)
    assert Path.cwd() == tmp_path
    assert weights(run) == weights(train(Drift, "twin"))
    assert covey.evaluate(run).returns == covey.evaluate("twin").returns


def test_sys_exit_in_an_environment_is_a_failure():
    with pytest.raises(covey.RunError, match=r"(?s)called sys.exit.*simulators.py"):
        train(simulators.Quitter, "run")


def test_a_close_that_hangs_or_raises_is_told_and_costs_nothing(monkeypatch, caplog):
    class Stuck(Drift):
        def close(self):
            time.sleep(600)

    monkeypatch.setattr("covey.envs.sources.watchdog.SECONDS_TO_CLOSE", 0.05)
    monkeypatch.setattr("covey.envs.sources.watchdog._SECONDS_AFTER_A_HANG", 0.05)
    monkeypatch.setattr("covey.envs.sources.watchdog._close_hung", False)
    assert train(Stuck, "run").steps >= 256
    assert caplog.text.count("that a close may take") == 8


UNTIDY = """
import argparse, multiprocessing, os
from simulators import Drift

parser = argparse.ArgumentParser()
parser.add_argument("--friction", default=0.1)
FRICTION = parser.parse_args().friction
os.chdir("data")

def simulate(pipe):
    pipe.send("ready")

class Sim(Drift):
    def __init__(self):
        super().__init__(limit=int(open("limit.txt").read()))
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        context.Process(target=simulate, args=(theirs,)).start()
        assert ours.poll(60)
"""


@slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_may_parse_arguments_change_directory_and_spawn(workers):
    Path("sim.py").write_text(UNTIDY.replace('"data"', repr(str(Path("data").absolute()))))
    Path("data").mkdir()
    Path("data/limit.txt").write_text("9")
    process = harness.start_training("sim.py:Sim", "run", workers=workers, envs=1, actors=1)
    assert process.wait() == 0, process.communicate()
    assert harness.records("run")[-1]["eval/length"] == 9


def test_a_file_that_parses_arguments_can_be_used_from_a_program_with_its_own(monkeypatch):
    monkeypatch.setattr("sys.argv", ["kernel", "-f", "connection.json"])
    parsing = "import argparse; argparse.ArgumentParser().parse_args()"
    Path("sim.py").write_text(f"{parsing}\nfrom simulators import Drift")
    assert train("sim.py:Drift", "run").steps >= 256


class Forgetful(probes.Constant):
    """Its state leaves out the count of steps, which shows only at the episode's end."""

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.count += 1
        return *super().step(action)[:2], self.count == 50, False, {}

    def get_state(self):
        return {}

    def set_state(self, state):
        pass


def test_a_state_that_lacks_a_step_counter_is_not_relied_on(caplog):
    setup, _ = harness.started(Forgetful)
    assert setup.worker_config.restore == "replay"
    assert "the state lacks something" in caplog.text


def test_a_state_need_not_hold_the_global_generator_that_reset_seeds(caplog):
    class Noisy(probes.Constant):
        get_state, set_state = Forgetful.get_state, Forgetful.set_state

        def reset(self, *, seed=None, options=None):
            np.random.seed(seed)
            return super().reset(seed=seed)

        def step(self, action):
            return super().step(action)[0], np.random.random(), False, False, {}

    assert harness.started(Noisy, max_episode_steps=9)[0].worker_config.restore == "state"
    assert not caplog.text


def test_a_state_that_can_no_longer_be_stored_does_not_stop_the_run(caplog):
    class Late(Forgetful):
        resets = 0

        def reset(self, **options):
            self.resets += 1
            return super().reset(**options)

        def get_state(self):
            return [self.count, object() if self.resets > 9 else None]

        def set_state(self, state):
            self.count = state[0]

    assert harness.train(Late, "run", max_episode_steps=3).steps >= 256
    assert "--restore replay" in caplog.text


def test_a_late_change_of_directory_does_not_move_the_run(tmp_path):
    class Mover(Forgetful):
        get_state = None

        def step(self, action):
            if self.count == 20:
                os.chdir(tmp_path / "results")
            return super().step(action)

    (tmp_path / "results").mkdir()
    covey.evaluate(harness.train(Mover, "run"), episodes=1)
    assert Path.cwd() == tmp_path

"""Runs that share their compiled calls end as each would by itself."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

import covey
from covey.experiments import sweep
from covey.experiments.launch import resume_numbered
from covey.runs.config import parse_config
from covey.runs.folder import RunFolder
from covey.runs.settings import Call
from covey.shutdown import Terminated
from covey.system import compilation, mapping
from covey.training.clock import Clock
from covey.training.monitor import Session
from covey.training.resources import Processor
from covey.training.setup import set_up

import harness


@pytest.fixture
def widths(monkeypatch):
    """How many runs each mapped call served."""
    found, usual = [], mapping.Mapped.of_each
    monkeypatch.setattr(
        mapping.Mapped, "of_each", lambda self, each: found.append(len(each)) or usual(self, each)
    )
    return found


def test_a_round_waits_for_the_runs_that_have_more_updates(widths):
    collect, update = mapping.jit(lambda x: x + 1, 3, True), mapping.jit(lambda x: 2 * x, 3)
    ends = {}

    def run(updates):
        x = np.int32(0)
        for _ in range(2):
            x = collect(x)
            for _ in range(updates):
                x = update(x)
        ends[updates] = int(x)

    with mapping.together([lambda n=n: run(n) for n in range(3)]) as started:
        assert [each.result() for each in started] == [None] * 3
    assert ends == {0: 2, 1: 6, 2: 20}
    assert widths == [3, 2, 1, 3, 2, 1]


def test_a_run_that_fails_leaves_the_others_and_a_stop_ends_those():
    collect, goes_on = mapping.jit(lambda x: x + 1, 2, True), threading.Event()

    def endless():
        x = np.int32(0)
        while True:
            if (x := collect(x)) == 5:
                goes_on.set()

    with mapping.together([endless, lambda: collect("text")]) as started:
        assert goes_on.wait(60)
    assert [type(each.exception()) for each in started] == [Terminated, TypeError]


@pytest.mark.parametrize(
    ("gpus", "envs", "given", "width"),
    [(0, 4, None, None), (1, 4, None, 10), (4, 4, None, 3), (1, 1024, None, 4), (1, 4, 1, 1)],
)
def test_a_gpus_share_of_the_runs_is_mapped_until_it_is_full(gpus, envs, given, width):
    setup, _ = harness.started("jax_games:Burner", actors=None, envs=envs, mapped_runs=given)
    setup = setup._replace(processor=Processor(("one",) * max(gpus, 1), int(not gpus)))
    assert sweep.mapped(setup, Call(), 10).config.mapped_runs == width
    on_cluster = setup._replace(cluster=SimpleNamespace(connected=SimpleNamespace(gpus=gpus)))
    assert sweep.mapped(on_cluster, Call(device="gpu"), 10).config.mapped_runs == width


def test_one_worker_fills_a_gpu_and_a_run_that_crashed_goes_on_alone():
    setup, _ = harness.started("jax_games:Burner", actors=None, mapped_runs=3)
    setup = setup._replace(processor=Processor(("one",), 0))
    runner = sweep.SweepRunner(setup, Session(Call(), None, Clock(), None), most=30)
    assert runner.count == 3
    folders = [RunFolder(name) for name in "abcdef"]
    runner._again.extend(folders)
    runner._losses[folders[1].root] = 1
    groups = [[each.path.name for each in runner._next_group()] for _ in range(3)]
    assert groups == [["a"], ["b"], ["c", "d", "e"]]


def test_the_runs_of_a_worker_call_the_same_functions(monkeypatch, widths):
    monkeypatch.setattr(compilation, "is_in_sweep", True)
    options = harness.small("ppo", actors=None, eval_episodes=0, steps=1, mapped_runs=2)
    for seed in range(2):
        given = {"algorithm": "ppo", "env": "jax_games:Burner", "seed": seed} | options
        sweep.create(RunFolder(f"{seed}"), set_up(parse_config(given), Call()))
    runs = [lambda n=n: resume_numbered(f"{n}", None, 5 * n, (), {"quiet": True}) for n in range(2)]
    with mapping.together(runs) as started:
        assert [each.result() for each in started] == [None] * 2
    assert widths == [2, 2]


def test_only_a_jax_environment_is_mapped():
    with pytest.raises(covey.UsageError, match="only to a JAX environment"):
        harness.started("CartPole-v1", mapped_runs=2)


@pytest.mark.slow
def test_a_mapped_seed_resumes_by_itself_to_the_weights_that_it_has_in_company():
    options = harness.small("dqn", actors=None, eval_episodes=0, decay_steps=256, quiet=True)

    def train(out, **more):
        return covey.train("dqn", "jax_games:Burner", out=out, mapped_runs=3, **options | more)

    train("whole", seeds=3, callback=lambda record, run: run.path.name != "seed-0")
    train("later", seeds=2, seed=1, steps=128)
    assert harness.start("resume", "later/seed-2", "--steps", 256).wait() == 0
    assert harness.weights("later/seed-2") == harness.weights("whole/seed-2")
    assert harness.weights("whole/seed-1") != harness.weights("whole/seed-2")
    assert harness.logged_step("whole/seed-0") < 256 <= harness.logged_step("whole/seed-1")

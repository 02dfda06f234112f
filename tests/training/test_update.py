import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import covey
from covey.algorithms.protocol import Progress
from covey.spec import Choices, Spec
from covey.training.learner import Learner
from covey.training.resources import processor
from covey.training.update import Update, Work, compiled

import harness


@pytest.fixture
def ppo():
    """PPO, and a round of random numbers."""
    setup, train_state = harness.started("Pendulum-v1")
    rollout, rng = setup.metadata.example(train_state.policies[0]), np.random.default_rng(0)
    for array in (*rollout.observation, rollout.action, rollout.reward):
        array[:] = rng.uniform(-1, 1, array.shape)
    batches, start = train_state.buffer.example(rollout), Progress(np.float32(0))
    return setup.config.algorithm, Work(
        train_state.algorithm, batches, np.zeros(2, np.uint32), start
    )


def made(algorithm, work, threads):
    return Update(compiled(algorithm, 1), work, True, threads > 1)


def test_other_numbers_need_no_other_code_and_learn_as_constants_would(ppo):
    algorithm, work = ppo
    other = algorithm.model_copy(update={"learning_rate": 0.02, "gamma": 0.5, "clip": 0.01})
    usual, changed = (
        Learner(each, processor("cpu", 1), Spec((), Choices((2,)))) for each in (algorithm, other)
    )
    assert usual._functions is changed._functions
    state, _ = changed.update(work.state, work.batches, np.random.default_rng(0), work.progress)
    for ours, right in zip(
        *map(jax.tree.leaves, (state, made(other, work, 1)(work)[0])), strict=True
    ):
        np.testing.assert_allclose(ours, right, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_simulated_devices_share_a_minibatch_and_learn_what_one_does():
    options = {"steps": 128, "eval_episodes": 0, "learner_threads": 1}
    flags = os.environ["XLA_FLAGS"] + " --xla_force_host_platform_device_count=4"
    Path("run.yaml").write_text(json.dumps(harness.small(**options)))
    line = "train ppo Pendulum-v1 --config run.yaml --workers 0 --out run"
    process = harness.start(*line.split(), env=harness.CHILD_ENV | {"XLA_FLAGS": flags})
    assert not process.wait(), process.stderr.read()
    assert json.loads(Path("run/run.json").read_text())["device"] == "cpu × 4"
    states = map(harness.state, ("run", harness.train("Pendulum-v1", "one", **options)))
    for ours, right in zip(*(jax.tree.leaves(state.model) for state in states), strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-3, atol=1e-5)


def test_a_critic_on_its_own_thread_learns_the_same(ppo):
    algorithm, work = ppo
    whole, apart = (made(algorithm, work, threads) for threads in (1, 2))
    assert (len(whole._shares), len(apart._shares)) == (1, 2)
    for ours, right in zip(
        *(jax.tree.leaves(each(work)[:2]) for each in (apart, whole)), strict=True
    ):
        np.testing.assert_allclose(ours, right, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("optimiser", ["actor_adam", "critic_adam"])
def test_a_divergence_on_either_thread_is_seen(ppo, optimiser):
    algorithm, work = ppo
    update = made(algorithm, work, 2)
    assert all(update(work)[2])
    jax.tree.leaves(getattr(work.state, optimiser).mu)[0][:] = np.nan
    assert not all(update(work)[2])


def test_a_state_that_wraps_ppos_is_split_all_the_same(ppo):
    class Around(NamedTuple):
        model: Any
        rest: Any

    class Wrapped(covey.PPO):
        def prepare(self, state, rollout, progress):
            return super().prepare(replace(state.rest, model=state.model), rollout, progress)

        def step(self, state, *given):
            inner, metrics = super().step(replace(state.rest, model=state.model), *given)
            return Around(inner.model, replace(inner, model=None)), metrics

    algorithm, work = ppo
    work = work._replace(state=Around(work.state.model, replace(work.state, model=None)))
    update = made(Wrapped(**algorithm.model_dump()), work, 2)
    assert len(update._shares) == 2
    assert all(update(work)[2])

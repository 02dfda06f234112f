from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import covey
from covey.algorithms.protocol import Progress
from covey.training.update import Update, Work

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


def test_a_critic_on_its_own_thread_learns_the_same(ppo):
    algorithm, work = ppo
    whole, apart = (Update(algorithm, work, threads) for threads in (1, 2))
    assert (len(whole._shares), len(apart._shares)) == (1, 2)
    for ours, right in zip(*(jax.tree.leaves(each(work)) for each in (apart, whole)), strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("optimiser", ["actor_adam", "critic_adam"])
def test_a_divergence_on_either_thread_is_seen(ppo, optimiser):
    algorithm, work = ppo
    update = Update(algorithm, work, 2)
    assert update(work)[2]
    jax.tree.leaves(getattr(work.state, optimiser).mu)[0][:] = np.nan
    assert not update(work)[2]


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
    update = Update(Wrapped(**algorithm.model_dump()), work, 2)
    assert len(update._shares) == 2
    assert update(work)[2]

import jax
import numpy as np
import pytest

import covey
from covey.networks.recurrent import GRU

import harness
import probes

LEARNING = {"envs": 16, "rollout_length": 20, "batch_size": 80, "hidden": [16]}
LEARNING |= {"learning_rate": 0.003, "entropy_bonus": 0.02, "steps": 20_000, "eval_episodes": 0}


def test_unrolling_equals_stepping_and_forgets_at_an_episodes_start():
    rng = np.random.default_rng(0)
    gru, x, memory = GRU.create(2, 3, rng), rng.normal(size=(5, 2, 2)), rng.normal(size=(2, 3))
    first = np.array([[0, 1], [0, 0], [1, 0], [0, 0], [0, 1]], bool)
    unrolled, step = gru.unroll(x, first, memory.astype(np.float32)), jax.jit(GRU.__call__)
    for t in range(5):
        memory = step(gru, x[t], memory * ~first[t, :, None])
        np.testing.assert_allclose(unrolled[t], memory, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_a_cue_8_steps_before_the_choice_is_remembered(algorithm):
    run = harness.train(probes.Cue, "run", algorithm, recurrent=True, memory_size=16, **LEARNING)
    assert covey.evaluate(run, episodes=40).mean == 1

    for cue, action in [(-1, 0), (1, 1)]:
        run.policy.reset()
        assert [run.policy.act(x) for x in [[cue, 0], *[[0, 0]] * 7, [0, 1]]][-1] == action


@pytest.mark.slow
@pytest.mark.parametrize(("options", "solved"), [({}, False), ({"frame_stack": 9}, True)])
def test_without_memory_only_a_stack_that_reaches_the_cue_solves_it(options, solved):
    mean = covey.evaluate(harness.train(probes.Cue, "run", **LEARNING | options), episodes=60).mean
    assert mean == 1 if solved else mean < 0.7


def test_the_learner_recomputes_what_a_recurrent_actor_computed():
    options = {"recurrent": True, "epochs": 1, "batch_size": 32, "lag": 0, "log_every": 1}
    run = harness.train(probes.Cue, "run", "impala", frame_stack=2, learning_rate=0.03, **options)
    _, *later = run.metrics  # the first round was acted before there were statistics
    assert [record["learn/kl"] for record in later] == pytest.approx([0] * len(later), abs=1e-7)

import jax
import numpy as np
import pytest

import covey
from covey.algorithms.qmix import Mixer

import harness
import teams


def test_the_teams_value_never_falls_as_an_agents_rises():
    rng = np.random.default_rng(0)
    mixer = jax.tree.map(
        lambda x: x + np.float32(rng.normal(size=x.shape)), Mixer.create(5, 3, 8, rng)
    )
    q, state = np.float32(rng.normal(0, 3, (500, 3))), np.float32(rng.normal(size=(500, 5)))
    slopes = jax.jit(jax.grad(lambda q: mixer(q, state).sum()))(q)
    assert slopes.min() >= 0
    assert slopes.std(0).min() > 0.1  # so it is no sum


@pytest.mark.slow
@pytest.mark.parametrize(("mixer", "found"), [("qmix", 8), ("vdn", 7)])
def test_on_the_papers_two_step_game_qmix_finds_8_and_vdn_7(mixer, found):
    options = {"final_epsilon": 1, "n_step": 1, "gamma": 0.99, "batch_size": 32, "hidden": [32]}
    options |= {"replay_capacity": 3000, "updates_per_step": 0.5, "learning_rate": 0.005}
    run = harness.train(teams.TwoSteps, "run", "qmix", mixer=mixer, steps=3000, **options)
    assert covey.evaluate(run, checkpoint="latest", episodes=1).mean == found

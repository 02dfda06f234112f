"""The sample-efficient presets, and the table of defaults that holds them."""

import numpy as np
import pytest

import covey
from covey.algorithms import defaults, registry
from covey.algorithms.batches import reward_factor
from covey.runs import yaml_text
from covey.runs.config import parse_config
from covey.spec import Continuous, Field, Spec
from covey.training.warm_start import with_source_defaults

import harness
import probes

BOXED = Spec((Field((1,), "float32"),), Continuous(1, bounded=True))
PRESET = {"preset": "sample-efficient"}


def test_every_rule_sets_options_that_its_algorithms_have():
    for rule in defaults.RULES:
        for name in rule.algorithms.split():
            registry.find(name)(**rule.values)


@pytest.mark.parametrize("name", ["ppo", "impala", "sac", "td3", "ddpg"])
def test_no_default_depends_on_how_large_the_spaces_are(name):
    larger = Spec((Field((300,), "float32"),), Continuous(17, bounded=True))
    one, other = (registry.find(name)().fitted(spec).model_dump() for spec in (BOXED, larger))
    assert {key for key in one if one[key] != other[key]} <= {"target_entropy"}


def test_other_options_override_the_preset():
    usual = covey.SAC(**PRESET).fitted(BOXED)
    changed = covey.SAC(**PRESET, atoms=0, hidden=[7]).fitted(BOXED)
    assert (usual.atoms, usual.batch_norm, usual.critic_hidden) == (101, True, (256, 256))
    assert (changed.atoms, changed.batch_norm, changed.critic_hidden) == (0, True, (7,))


def test_a_loss_that_atoms_would_ignore_is_refused():
    class Own(covey.SAC):
        def critic_loss(self, q, target, batch):
            return abs(q - target).mean()

    with pytest.raises(covey.UsageError, match="its own critic_loss.*--atoms 0"):
        Own(**PRESET).fitted(BOXED)
    with pytest.raises(covey.UsageError, match="--normalize-returns"):
        covey.SAC(atoms=51, normalize_returns=False).fitted(BOXED)


@pytest.mark.parametrize(("end", "largest"), [("last", 19), ("terminal", 18)])
def test_the_largest_return_fits_the_atoms_and_runs_on_through_a_time_limit(end, largest):
    sac = covey.SAC(atoms=11, gamma=0.5, envs=1).fitted(BOXED)
    rewards = [0] * 40 + [4, 1e30, 12, 12]
    ends = {"terminal": [3]} | {end: [3, 41] if end == "terminal" else [41]}  # so none is centred
    state = sac.observe(
        sac.init(BOXED, np.random.default_rng(0)), harness.rollout_of(rewards, **ends)
    )
    assert reward_factor(state.model.reward_moments, 1) * largest == pytest.approx(5)


@pytest.mark.slow
def test_atoms_learn_a_known_value():
    options = {"env_arg": {"continuous": True, "reward": 3.0}, "gamma": 0.5, "n_step": 1}
    options |= {
        "atoms": 21,
        "reward_scale": 0.5,
        "tau": 0.2,
        "target_every": 1,
        "learning_rate": 0.02,
    }
    options |= {"alpha": 1e-4, "learn_alpha": False}
    run = harness.train(probes.Constant, "run", "sac", steps=2500, eval_episodes=0, **options)
    action = probes.vector(0.3)
    assert covey.load_q(run)([probes.vector(0)], [action]) == pytest.approx([6], rel=0.03)


@pytest.mark.slow
def test_the_preset_learns_and_a_resume_on_other_workers_keeps_every_statistic(capfd):
    options = PRESET | {
        "hidden": [32, 32],
        "learning_rate": 5e-3,
        "batch_size": 32,
        "decay_steps": 1500,
        "quiet": False,
    }
    options |= {"warmup_steps": 500, "replay_capacity": 3000, "eval_episodes": 0}
    whole = harness.train(probes.Boiler, "whole", "sac", steps=1500, **options)
    assert "Defaults chosen for this run: " in capfd.readouterr().err
    assert covey.evaluate(whole, episodes=20, checkpoint="latest").mean > 0.85
    harness.train(probes.Boiler, "cut", "sac", steps=700, **options)
    assert harness.weights(harness.resume("cut", steps=1500, workers=2)) == harness.weights(whole)

    model, policy = harness.state(whole).model, covey.load(whole, "latest")._network
    assert not np.allclose(model.actor.norms[1].variance, 1, rtol=0.1)
    np.testing.assert_array_equal(
        policy.head.actor.norms[1].variance, model.actor.norms[1].variance
    )
    stored = yaml_text.read_settings(whole.path / "config.yaml")
    assert (stored["preset"], stored["atoms"], stored["hidden"]) == (
        "sample-efficient",
        101,
        [32, 32],
    )


def test_a_subclass_keeps_the_defaults_that_it_declares():
    class Careful(covey.IMPALA):
        learning_rate: float = 1e-5

    usual, fitted = (kind().fitted(BOXED) for kind in (covey.IMPALA, Careful))
    assert (usual.learning_rate, usual.critic_learning_rate) == (3e-4, 1e-3)  # by a rule
    assert (fitted.learning_rate, fitted.critic_learning_rate) == (1e-5, 1e-5)


def test_a_start_from_an_earlier_releases_run_takes_its_networks():
    stored = harness.TESTS / "stored/format-1/sac"
    then = yaml_text.read_settings(stored / "config.yaml")
    values = {"algorithm": "sac", "env": then["env"], "init_from": stored}
    algorithm = with_source_defaults(parse_config(values)).algorithm
    assert (algorithm.hidden, algorithm.critic_hidden) == ((8,), (8,))


def test_with_hindsight_the_atoms_have_room_for_a_success_at_every_step():
    sac = covey.SAC(atoms=11, gamma=0.9, envs=1, hindsight=True).fitted(BOXED)
    state = sac.observe(sac.init(BOXED, np.random.default_rng(0)), harness.rollout_of([0, 0, 3, 0]))
    assert reward_factor(state.model.reward_moments, 1) * 3 / (1 - 0.9) == pytest.approx(5)

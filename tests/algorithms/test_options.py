"""No option is accepted and ignored: each one, changed alone, changes the weights."""

import functools

import pytest

from covey.algorithms import registry

import harness

CHANGES = {
    "envs": 6,
    "rollout_length": 12,
    "batch_size": 16,
    "epochs": 3,
    "gamma": 0.5,
    "gae_lambda": 0.5,
    "clip": 0.001,
    "entropy_bonus": 0.5,
    "distribution": "beta",
    "initial_std": 0.9,
    "hidden": [9],
    "critic_hidden": [9],
    "activation": "relu",
    "learning_rate": 0.02,
    "critic_learning_rate": 0.02,
    "learning_rate_floor": 0.9,
    "max_grad_norm": 0.001,
    "critic_max_grad_norm": 0.001,
    "normalize_observations": False,
    "normalize_rewards": False,
}
RUN_CHANGES = {
    "seed": 1,
    "decay_steps": 100,
    "env_arg": {"g": 3},
    "max_episode_steps": 7,
    "wrapper": "probes:halved",
    "reward": "probes:doubled",
}
BASES = {"ppo": ("Pendulum-v1", {"distribution": "gaussian"})}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def weights(algorithm, option=None):
        env, options = BASES[algorithm]
        change = {option: (CHANGES | RUN_CHANGES)[option]} if option else {}
        out = tmp_path_factory.mktemp("run")
        return harness.weights(
            harness.train(env, out, algorithm, eval_episodes=0, **options | change)
        )

    return weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "option"),
    [(name, option) for name in BASES for option in registry.find(name).model_fields]
    + [("ppo", option) for option in RUN_CHANGES],
)
def test_changing_an_option_changes_the_run(trained, algorithm, option):
    assert trained(algorithm, option) != trained(algorithm)

"""No option is accepted and ignored: each one, changed alone, changes the weights."""

import functools

import pytest

from covey.algorithms import registry
from covey.rollout import Replayed

import harness

CHANGES = {
    "envs": 6,
    "rollout_length": 12,
    "batch_size": 16,
    "epochs": 3,
    "gamma": 0.5,
    "horizon_steps": 0,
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
    "lag": 0,
    "updates_per_step": 0.5,
    "warmup_steps": 128,
    "replay_capacity": 100,
    "n_step": 2,
    "prioritized": True,
    "priority_exponent": 0.9,
    "importance_exponent": 0.9,
    "reward_scale": 3,
    "layer_norm": False,
    "critics": 3,
    "actor_objective": "mean",
    "policy_delay": 3,
    "tau": 0.5,
    "target_every": 20,
    "alpha": 2,
    "learn_alpha": False,
    "alpha_learning_rate": 0.02,
    "target_entropy": 5,
    "exploration_noise": 0.7,
    "target_noise": 0.7,
    "target_noise_clip": 0.01,
    "saturation_penalty": 5,
    "double": False,
    "dueling": False,
    "loss": "squared",
    "initial_epsilon": 0.5,
    "final_epsilon": 0.5,
    "exploration_fraction": 0.5,
}
RUN_CHANGES = {
    "seed": 1,
    "decay_steps": 100,
    "env_arg": {"g": 3},
    "max_episode_steps": 7,
    "wrapper": "probes:halved",
    "reward": "probes:doubled",
}
NORMALIZED = {"normalize_observations": True}
BASES = {
    "ppo": ("Pendulum-v1", {"distribution": "gaussian"}),
    "sac": ("Pendulum-v1", NORMALIZED),
    "td3": ("Pendulum-v1", NORMALIZED | {"learning_rate": 0.3}),  # enough to saturate
    "dqn": ("CartPole-v1", NORMALIZED | {"normalize_rewards": True, "exploration_fraction": 1}),
}
# The buffer and the loop apply these, alike for every algorithm, so one algorithm tests them.
OUTSIDE_THE_ALGORITHM = {"envs", "rollout_length", "batch_size", "gamma", *Replayed._fields}
OUTSIDE_THE_ALGORITHM |= {"replay_capacity", "prioritized"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def weights(algorithm, option, prioritized):
        env, options = BASES[algorithm]
        change = {option: (CHANGES | RUN_CHANGES)[option]} if option else {}
        change |= {"prioritized": True} if prioritized else {}
        out = tmp_path_factory.mktemp("run")
        return harness.weights(
            harness.train(env, out, algorithm, eval_episodes=0, **options | change)
        )

    return weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "option"),
    [
        (name, option)
        for name in BASES
        for option in registry.find(name).model_fields
        if name in ("ppo", "dqn") or option not in OUTSIDE_THE_ALGORITHM
    ]
    + [("ppo", option) for option in RUN_CHANGES],
)
def test_changing_an_option_changes_the_run(trained, algorithm, option):
    prioritized = option.endswith("_exponent")
    assert trained(algorithm, option, prioritized) != trained(algorithm, None, prioritized)

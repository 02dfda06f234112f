"""No option is accepted and ignored: each one, changed alone, changes what a run computes."""

import functools

import jax
import numpy as np
import pytest

import covey
from covey.algorithms import registry
from covey.algorithms.protocol import Progress
from covey.experience import OffPolicy
from covey.options import Mark, marked
from covey.training.update import Work, _compiled

import harness

CHANGES = {
    "envs": 6,
    "rollout_length": 12,
    "batch_size": 16,
    "epochs": 3,
    "gamma": 0.5,
    "horizon_steps": 7,
    "gae_lambda": 0.5,
    "clip": 0.001,
    "entropy_bonus": 0.5,
    "early_entropy_bonus": 0.5,
    "early_entropy_steps": 7,
    "distribution": "beta",
    "initial_std": 0.9,
    "hidden": [9],
    "critic_hidden": [9],
    "activation": "silu",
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
    "entropy_steps": 7,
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
    "epsilon": 0.1,
    "epsilon_exponent": 2,
    "recurrent": False,
    "memory_size": 3,
    "sequence_length": 2,
    "choice_entropy": 0.9,
    "rho_clip": 2,
    "trace_clip": 2,
    "advantage_clip": 2,
    "vtrace_lambda": 0.5,
    "normalize_advantages": False,
    "share_weights": False,
    "gumbel_temperature": 0.5,
    "logit_penalty": 0.5,
    "diversity_bonus": 0.5,
    "mixer": "vdn",
    "mixer_size": 3,
    "critic_input": "observations",
    "preset": "sample-efficient",
    "atoms": 5,
    "batch_norm": True,
    "actor_batch_norm": True,
    "weight_norm": True,
    "normalize_returns": True,
    "critic_warmup_steps": 7,
    "recency": 3,
    "noise_color": 2,
}
RUN_CHANGES = {
    "seed": 1,
    "decay_steps": 100,
    "env_arg": {"g": 3},
    "max_episode_steps": 7,
    "wrapper": "probes:halved",
    "reward": "probes:doubled",
    "clip_rewards": True,
}
NORMALIZED = {"normalize_observations": True}
BASES = {
    "ppo": (
        "Pendulum-v1",
        {"distribution": "gaussian", "recurrent": True, "early_entropy_bonus": 0.1},
    ),
    "impala": ("Pendulum-v1", {"distribution": "gaussian", "recurrent": True}),
    "sac": ("probes:Boiler", NORMALIZED),
    "td3": ("Pendulum-v1", NORMALIZED),
    "dqn": ("CartPole-v1", NORMALIZED | {"normalize_rewards": True, "exploration_fraction": 1}),
    "apex": ("CartPole-v1", {}),
    "maddpg": ("teams:Mixed", NORMALIZED | {"share_weights": True}),
    "qmix": ("teams:Watched", {"exploration_fraction": 1}),
    "mappo": (
        "teams:Mixed",
        {"env_arg": {"discrete": False}, "distribution": "gaussian", "early_entropy_bonus": 0.1},
    ),
}
# The buffer and the loop apply these, alike for every algorithm.
OF_THE_QUEUE = ["envs", "rollout_length", "batch_size", "epochs"]
OF_REPLAY = [
    "replay_capacity",
    "prioritized",
    "recency",
    *OffPolicy._fields[1 : OffPolicy._fields.index("arrival_order")],
]
# These need other environments or data, and have tests of their own.
OF_SOURCES = ["hindsight", "hindsight_share", "demonstration_share", "imitation_weight"]
OF_SEQUENCES = ["recurrent", "memory_size", "sequence_length"]
REPLAYING = ["sac", "td3", "dqn", "apex", "maddpg", "qmix"]
SIBLING = {"apex": "dqn"}  # whose update is the very same code


@functools.cache
def mathematics(name, option=None):
    """An algorithm's first state, its policy, and its update as a program. Nothing is compiled."""
    env, options = BASES[name]
    options = options | ({option: CHANGES[option]} if option else {})
    if name in REPLAYING and option in OF_SEQUENCES:
        options = {"sequence_length": 4} | options | {"recurrent": True}
    options |= {"layer_norm": True} if (name, option) == ("maddpg", "layer_norm") else {}
    (setup, train_state), progress = (
        harness.started(env, name, **options),
        Progress(np.float32(0.25)),
    )
    algorithm, state = setup.config.algorithm, train_state.algorithm
    policy = algorithm.policy(state, progress)
    batches = train_state.buffer.example(setup.metadata.example(policy))
    work = Work(state, batches, np.zeros(2, np.uint32), progress)
    program = _compiled.__wrapped__(algorithm, 1, (), None, 1).steps.lower(work).as_text()
    arrays = jax.tree.leaves((state, policy))
    return program, [array.tobytes() for array in arrays]


@pytest.mark.slow
@pytest.mark.parametrize("name", BASES)
def test_each_of_an_algorithms_own_options_changes_its_mathematics(name):
    usual = mathematics(name)
    assert mathematics.__wrapped__(name) == usual
    elsewhere = {
        "arrival_order",
        "lag",
        "noise_color",
        "anchor_weight",  # which needs `init_from`, and is in test_off_policy.py
        *OF_SOURCES,
        *OF_THE_QUEUE,
        *(OF_REPLAY if name in REPLAYING else []),
    }
    elsewhere |= {"recurrent", "memory_size"} if name == "mappo" else set()  # as in test_games.py
    elsewhere |= set(registry.find(SIBLING[name]).model_fields) if name in SIBLING else set()
    own = [option for option in registry.find(name).model_fields if option not in elsewhere]
    assert [option for option in own if mathematics(name, option) == usual] == []
    if "sequence_length" in own:
        first, *others = (mathematics(name, option) for option in OF_SEQUENCES)
        assert first not in others


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("ppo", [*OF_THE_QUEUE, *RUN_CHANGES]), ("dqn", OF_REPLAY), ("td3", ["noise_color"])],
)
def test_each_option_of_the_buffer_and_the_loop_changes_the_weights(name, options):
    @functools.cache
    def weights(option, prioritized):
        env, base = BASES[name]
        change = {option: (CHANGES | RUN_CHANGES)[option]} if option else {}
        change |= {"prioritized": True} if prioritized else {}
        return harness.weights(harness.train(env, None, name, eval_episodes=0, **base | change))

    for option in options:
        prioritized = option.endswith("_exponent")
        assert weights(option, prioritized) != weights(None, prioritized), option


def test_a_start_from_another_run_takes_all_that_shapes_its_networks():
    assert {"mixer", "mixer_size", "hidden"} <= {*marked(covey.QMIX, Mark.SHAPING)}
    assert not {"gamma", "learning_rate"} & {*marked(covey.QMIX, Mark.SHAPING)}

"""SAC, TD3, DDPG and DQN against their papers' equations, written again in NumPy."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import stats

import covey
from covey.acting.actor import Actor
from covey.acting.compiled import CompiledPolicy
from covey.algorithms.batches import batch_of, encoded
from covey.algorithms.protocol import Progress
from covey.algorithms.sac import sample
from covey.buffers.protocol import Batches
from covey.envs.spaces.masks import random_action
from covey.experience import TD_ERROR, Transitions
from covey.networks.encoder import Inputs
from covey.networks.policies import Exploration
from covey.spec import Choices, Continuous, Field, Mixed, Spec
from covey.training.learner import Learner
from covey.training.resources import processor

import harness
import probes

N = 32
BOXED = Spec((Field((3,), "float32"),), Continuous(2, bounded=True))
CHOSEN = Spec(BOXED.observation, Choices((4,)))
START = Progress(np.float32(0))
NOISE = np.random.default_rng(5).normal(size=(N, 2))


def started(kind, spec=None, **options):
    """An algorithm with a state in which every network differs, and a batch."""
    spec, rng = spec or (CHOSEN if kind is covey.DQN else BOXED), np.random.default_rng(0)
    algorithm = kind(hidden=[6], **options).fitted(spec)
    state = algorithm.init(spec, rng)
    model = jax.tree.map(lambda x: x + np.float32(rng.normal(0, 0.4, x.shape)), state.model)
    action = random_action(spec.action, None, rng, N)
    here, there = map(Inputs, rng.normal(size=(2, N, 3)))
    rows = Transitions(
        here, action, rng.normal(0, 2, N), rng.choice([0, 0.9], N), there, rng.random(N)
    )
    return algorithm, replace(state, model=model), rows


def forward(mlp, *inputs):
    x = np.hstack(inputs)
    for layer in mlp.layers[:-1]:
        x = x @ layer.weight + layer.bias
        x = np.maximum(stats.zscore(x, axis=1) if mlp.layer_norm else x, 0)
    return x @ mlp.layers[-1].weight + mlp.layers[-1].bias


def q_values(critics, features, action):
    return np.array([forward(member, features, action)[:, 0] for member in critics.members])


def tanh_gaussian(actor, features):
    mean, log_std = np.hsplit(forward(actor, features), 2)
    policy = stats.norm(mean, np.exp(log_std.clip(max=2)))
    u = policy.mean() + policy.std() * NOISE
    return np.tanh(u), (policy.logpdf(u) + 2 * np.log(np.cosh(u))).sum(1)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3)


def history(algorithm, state, rows, steps):
    step, states = jax.jit(algorithm.step), [state]
    for _ in range(steps):
        states.append(step(states[-1], rows, jax.random.key(0), START)[0])
    return [jax.device_get(state.model) for state in states]


def moves(models, part):
    """The updates at which that network changed."""
    first = [jax.tree.leaves(getattr(model, part))[0] for model in models]
    return [i for i in range(1, len(first)) if not np.array_equal(first[i], first[i - 1])]


@pytest.mark.parametrize("unit", [1e-3, 1e4])
def test_normalised_rewards_do_not_depend_on_their_unit(unit):
    sac = covey.SAC(reward_scale=10).fitted(BOXED)
    seen = harness.rollout_of([unit, 1e30, -7 * unit], last=[1], observation=np.zeros((4, 1, 3)))
    state = sac.observe(sac.init(BOXED, np.random.default_rng(0)), seen)
    batch = Transitions(
        (np.zeros((1, 3)),), None, np.array([unit]), None, (np.zeros((1, 3)),), None
    )
    close(sac.prepare(state, batch, START).reward, [10 * 0.2 * (1 + 3) / 4])  # mean -3, spread 4


@pytest.mark.parametrize("kind", [covey.SAC, covey.TD3])
def test_the_critics_loss_is_the_weighted_bellman_residual(kind):
    algorithm, state, rows = started(kind)
    rows = rows._replace(discount=np.zeros(N))
    error = q_values(state.model.critics, rows.observation.vector, rows.action) - rows.reward
    _, metrics = jax.jit(algorithm.step)(state, rows, jax.random.key(0), START)
    close(metrics["q_loss"], sum((rows.weight * each**2 / 2).mean() for each in error))
    close(metrics[TD_ERROR], np.abs(error).mean(0))


@pytest.mark.parametrize("objective", ["min", "mean"])
def test_sacs_target_and_losses(objective):
    sac, state, rows = started(
        covey.SAC, critics=3, actor_objective=objective, target_entropy="auto"
    )
    model, alpha = state.model, np.exp(state.model.log_alpha)
    action, log_prob = tanh_gaussian(model.actor, rows.next_observation.vector)
    soft_value = (
        q_values(model.targets, rows.next_observation.vector, action).min(0) - alpha * log_prob
    )
    batch = batch_of(rows, model.torso)
    close(sac.target(model, batch, (NOISE, None)), rows.reward + rows.discount * soft_value)

    action, log_prob = tanh_gaussian(model.actor, rows.observation.vector)
    q = getattr(np, objective)(q_values(model.critics, rows.observation.vector, action), axis=0)
    drawn = sample(model.actor(batch.features), BOXED.action, None, (NOISE, None))
    close(sac.actor_loss(model, batch, drawn), (alpha * log_prob - q).mean())
    close(
        sac.alpha_loss(model.log_alpha, -drawn.log_prob.mean() - sac.wanted_entropy(Progress(1))),
        (-np.log(alpha) * (log_prob - 2)).mean(),
    )


def test_an_anchor_draws_sacs_actor_to_the_first_one():
    def distance_after(weight):
        options = {"anchor_weight": weight, "policy_delay": 1, "learning_rate": 0.01}
        sac, state, rows = started(covey.SAC, **options)
        means = [
            np.tanh(forward(actor, rows.observation.vector)[:, :2])
            for actor in (history(sac, state, rows, 200)[-1].actor, state.anchor)
        ]
        return np.abs(np.subtract(*means)).mean()

    assert distance_after(10) < 0.1 * distance_after(1e-9)


@pytest.mark.parametrize(
    ("options", "sign"),
    [({"target_entropy": 50}, 1), ({"target_entropy": -50}, -1), ({"learn_alpha": False}, 0)],
)
def test_the_temperature_rises_only_while_entropy_is_short(options, sign):
    before, after = history(*started(covey.SAC, policy_delay=1, **options), 1)
    assert np.sign(after.log_alpha - before.log_alpha) == sign


def test_the_default_target_entropy_falls_from_0_by_its_steps_or_by_the_end_of_the_run():
    sac = covey.SAC().fitted(BOXED)
    moments = [(0, 0), (0.1, 250_000), (0.6, 600_000), (0.25, 100), (1, 400)]
    close([sac.wanted_entropy(Progress(*moment)) for moment in moments], [0, -1, -2, -0.5, -2])
    assert covey.SAC(target_entropy=-3).fitted(BOXED).wanted_entropy(START) == -3


def test_a_pre_tanh_mean_of_20_gives_finite_values_and_gradients():
    value, gradient = jax.value_and_grad(
        lambda x: sample(x, BOXED.action, None, (np.ones(2), None)).log_prob
    )(np.array([20.0, -20.0, 0.0, -50.0]))
    assert np.isfinite([value, *gradient]).all()


def test_with_choices_sac_sums_over_the_legal_options_and_keeps_their_entropy_out_of_the_target():
    spec = Spec(BOXED.observation, Mixed(Choices((3,)), BOXED.action))
    sac, state, rows = started(covey.SAC, spec)
    legal, model = np.arange(3) != np.arange(N)[:, None] % 4, state.model
    batch = batch_of(rows, model.torso)
    batch = batch._replace(
        now=batch.now._replace(mask=legal), later=batch.later._replace(mask=legal)
    )
    alpha, choice_alpha = np.exp([model.log_alpha, model.choice_log_alpha])
    noise = NOISE, np.full((N, 3), 0.5)

    def soft_value(critics, features):
        mean, log_std, logits = np.hsplit(forward(model.actor, features), [2, 4])
        policy = stats.norm(mean, np.exp(log_std.clip(max=2)))
        u, p = policy.mean() + policy.std() * NOISE, np.exp(logits) * legal
        p /= p.sum(1, keepdims=True)
        q = np.min([forward(member, features, np.tanh(u)) for member in critics.members], axis=0)
        log_prob = (policy.logpdf(u) + 2 * np.log(np.cosh(u))).sum(1)
        return (p * q).sum(1) - alpha * log_prob, stats.entropy(p, axis=1)

    value, _ = soft_value(model.targets, batch.next_features)
    close(sac.target(model, batch, noise), rows.reward + rows.discount * value)
    value, entropy = soft_value(model.critics, batch.features)
    drawn = sample(model.actor(batch.features), spec.action, legal, noise)
    close(sac.actor_loss(model, batch, drawn), -(value + choice_alpha * entropy).mean())


def test_a_critic_values_each_choices_options_given_the_other_choices():
    _, state, rows = started(covey.SAC, Spec(BOXED.observation, Choices((2, 3))), critics=1)
    critics, x = state.model.critics, rows.observation.vector
    first, second = np.eye(2)[rows.action[:, 0]], np.eye(3)[rows.action[:, 1]]
    of_first = forward(critics.members[0], x, 0 * first, second)[:, :2]
    of_second = forward(critics.members[0], x, first, 0 * second)[:, 2:]
    close(critics(x, rows.action), [(of_first * first).sum(1), (of_second * second).sum(1)])


@pytest.mark.parametrize(("share", "sign"), [(1, 1), (0, -1)])
def test_the_choices_temperature_follows_its_own_target(share, sign):
    before, after = history(*started(covey.SAC, CHOSEN, policy_delay=1, choice_entropy=share), 1)
    assert np.sign(after.choice_log_alpha - before.choice_log_alpha) == sign


def test_a_sequence_gives_the_features_that_the_policy_had_when_it_acted():
    options = {"recurrent": True, "memory_size": 4, "sequence_length": 6, "n_step": 2, "actors": 1}
    setup, train_state = harness.started(probes.Cue, "dqn", env_arg={"delay": 2}, **options)
    network, replay = train_state.policies[0], train_state.buffer
    policy = CompiledPolicy(network, setup.metadata.spaces.spec)
    rollout = Actor(setup.worker_config, 0, [None] * 4).collect(policy, (0,)).rollout
    replay.add(rollout)
    acted, _ = network.torso.unroll(
        network.encoder(rollout.observation), rollout.first, rollout.memory
    )
    rows = replay.sequences(np.arange(4, 8), 6, 2, 0.5)  # from row 1; an episode has 4 rows
    batch = batch_of(encoded(rows, network.encoder), network.torso)
    by_time = jax.tree.map(
        lambda x: x.reshape(4, 6, *x.shape[1:]).swapaxes(0, 1), jax.device_get(batch)
    )
    assert by_time.weight[:, 0].tolist() == [1, 1, 0, 1, 1, 1]
    assert by_time.discount[[0, 1, 3, 4, 5], 0].tolist() == [0, 0, 0.25, 0, 0]
    close(by_time.features[[0, 1, 3, 4, 5]], acted[np.array([1, 2, 4, 5, 6])])
    close(by_time.next_features[3], acted[6])


def test_td3s_target_and_actor_loss():
    td3, state, rows = started(covey.TD3, target_noise=0.6, saturation_penalty=0.3)
    model = state.model
    smoothing = (0.6 * NOISE).clip(-0.5, 0.5)
    action = (np.tanh(forward(model.target_actor, rows.next_observation.vector)) + smoothing).clip(
        -1, 1
    )
    q_next = q_values(model.targets, rows.next_observation.vector, action).min(0)
    close(
        td3.target(model, batch_of(rows, model.torso), NOISE), rows.reward + rows.discount * q_next
    )

    output = forward(model.actor, rows.observation.vector)
    q = q_values(model.critics, rows.observation.vector, np.tanh(output))[0]
    penalty = ((output - output.clip(-2, 2)) ** 2).mean()
    close(td3.actor_loss(model, batch_of(rows, model.torso), output), 0.3 * penalty - q.mean())


def test_ddpgs_target_has_one_critic_and_no_noise():
    ddpg, state, rows = started(covey.DDPG)
    action = np.tanh(forward(state.model.target_actor, rows.next_observation.vector))
    (q_next,) = q_values(state.model.targets, rows.next_observation.vector, action)
    close(
        ddpg.target(state.model, batch_of(rows, state.model.torso), NOISE),
        rows.reward + rows.discount * q_next,
    )


def test_td3_delays_its_actor_and_moves_its_targets_softly():
    models = history(*started(covey.TD3, policy_delay=3, tau=0.25), 6)
    assert moves(models, "critics") == [1, 2, 3, 4, 5, 6]
    assert moves(models, "actor") == moves(models, "targets") == [3, 6]
    old, new = models[2], models[3]
    for target, online in [("target_actor", "actor"), ("targets", "critics")]:
        trees = getattr(new, target), getattr(old, target), getattr(new, online)
        jax.tree.map(lambda a, b, c: close(a, 0.75 * b + 0.25 * c), *trees)


@pytest.mark.parametrize(("double", "dueling", "loss"), [(1, 1, "huber"), (0, 0, "squared")])
def test_dqns_target_and_loss(double, dueling, loss):
    def q(network, features):
        out = forward(network.q.mlp, features)
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdims=True) if dueling else out

    dqn, state, rows = started(covey.DQN, double=double, dueling=dueling, loss=loss)
    model, each = state.model, np.arange(N)
    legal = (np.random.default_rng(1).random((N, 4)) < 0.5) | (np.arange(4) == each[:, None] % 4)
    rows = rows._replace(next_observation=rows.next_observation._replace(mask=legal))
    chooser = q(model.online if double else model.target, rows.next_observation.vector)
    best = np.where(legal, chooser, -np.inf).argmax(1)
    assert (best != chooser.argmax(1)).any()
    target = rows.reward + rows.discount * q(model.target, rows.next_observation.vector)[each, best]
    error = np.abs(q(model.online, rows.observation.vector)[each, rows.action[:, 0]] - target)
    losses = np.where((error > 1) & (loss == "huber"), error - 0.5, error**2 / 2)
    _, metrics = jax.jit(dqn.step)(state, rows, jax.random.key(0), START)
    close(metrics["q_loss"], (rows.weight * losses).mean())
    close(metrics[TD_ERROR], error)


@pytest.mark.parametrize(("kind", "part"), [(covey.DQN, "target"), (covey.SAC, "targets")])
def test_a_target_period_of_501_steps_is_50_updates_at_one_per_10_steps(kind, part):
    models = history(*started(kind, target_every=501, updates_per_step=0.1), 120)
    assert moves(models, part) == [50, 100]


def test_epsilon_falls_on_schedule_and_is_the_share_of_random_actions():
    dqn, state, _ = started(covey.DQN, final_epsilon=0.2, exploration_fraction=0.5)
    schedule = [dqn.policy(state, Progress(f)).head.epsilon for f in (0, 0.25, 0.5, 1)]
    close(schedule, [1, 0.6, 0.2, 0.2])
    assert dqn.policy(state, Progress(1, warming_up=True)).head.epsilon == 1
    exploration = Exploration(np.random.default_rng(0).random((20_000, 2)), None)
    action, _ = dqn.policy(state, Progress(1)).head.explore(np.zeros((20_000, 3)), exploration)
    shares = np.sort(np.bincount(action[:, 0])) / 20_000
    np.testing.assert_allclose(shares, [0.05, 0.05, 0.05, 0.85], atol=0.01)


@pytest.mark.parametrize("kind", [covey.SAC, covey.TD3])
def test_warm_up_actions_are_uniform(kind):
    algorithm, state, _ = started(kind)
    head = algorithm.policy(state, Progress(0, warming_up=True)).head
    exploration = Exploration(np.random.default_rng(0).random((5000, 2)), None)
    action, _ = head.explore(np.ones((5000, 3)), exploration)
    assert stats.kstest(np.ravel(action), stats.uniform(-1, 2).cdf).pvalue > 0.001


def test_updates_in_one_call_and_in_the_next_draw_different_noise():
    sac, state, rows = started(covey.SAC, learning_rate=1e-30, normalize_observations=False)
    data = Transitions(
        (rows.observation.vector,), *rows[1:4], (rows.next_observation.vector,), rows.weight
    )._replace(span=np.ones(N))
    learner, rng = Learner(sac, processor("cpu", 1), BOXED), np.random.default_rng(0)
    same_rows = Batches(data, np.tile(np.arange(N), (2, 1)))
    errors = np.vstack(
        [learner.update(state, same_rows, rng, START)[1].metrics["td_error"] for _ in range(2)]
    )
    assert (np.diff(np.sort(errors.sum(1))) > 1e-2).all()


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "message"),
    [
        ("td3", probes.Match, {}, "continuous actions.*fit: ppo, impala, sac, dqn, apex"),
        ("dqn", probes.Boiler, {}, "some of these are continuous.*fit: ppo, impala, sac.$"),
        ("sac", probes.Match, {"target_entropy": 1}, "use --choice-entropy"),
        ("sac", probes.Aim, {"choice_entropy": 0.5}, "Use --target-entropy"),
        ("dqn", probes.Match, {"sequence_length": 4}, "only with --recurrent"),
        ("dqn", probes.Match, {"recurrent": True}, "must hold a sequence of 32"),
        ("dqn", probes.Aim, {}, "discrete action.*fit: ppo, impala, sac, td3, ddpg"),
        ("dqn", probes.Switches, {}, "one choice.*fit: ppo"),
        ("ddpg", lambda: probes.Aim(False), {}, "DDPG.*finite bounds.*fit: ppo"),
        ("td3", probes.Aim, {"replay_capacity": 10}, "at least 72 rows.$"),
        ("td3", probes.Aim, {"priority_exponent": 1}, "only with --prioritized"),
        ("sac", probes.Aim, {"learn_alpha": False, "target_entropy": 1}, "do not apply"),
    ],
)
def test_a_misfit_is_refused(algorithm, env, options, message):
    with pytest.raises(covey.UsageError, match=message):
        harness.train(env, "run", algorithm, **options)


LEARNING = {"hidden": [32], "batch_size": 32, "learning_rate": 0.01, "updates_per_step": 1}
RECURRENT = {"recurrent": True, "memory_size": 8, "sequence_length": 8, "env_arg": {"delay": 3}}
RECURRENT |= {"updates_per_step": 0.5, "batch_size": 64}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "options", "least"),
    [
        ("td3", probes.Aim, {"prioritized": True}, -0.15),
        ("sac", probes.Boiler, {}, 0.85),
        ("sac", probes.Parity, {}, 1),
        ("sac", probes.Cue, RECURRENT, 1),
        ("dqn", probes.Cue, RECURRENT | {"prioritized": True, "final_epsilon": 0.3}, 1),
        ("dqn", probes.Match, {"env_arg": {"offset": 1000}, "normalize_observations": True}, 1),
        ("dqn", probes.Delayed, {"prioritized": True, "n_step": 1}, 1),
    ],
)
def test_it_finds_the_known_optimum(algorithm, env, options, least):
    run = harness.train(
        env, "run", algorithm, steps=1500, replay_capacity=5000, **LEARNING | options
    )
    assert covey.evaluate(run, episodes=30).mean >= least


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dqn", "ddpg"])
def test_a_time_limit_is_not_the_end_of_the_world(algorithm):
    options = {
        "gamma": 0.9,
        "tau": 0.1,
        "normalize_rewards": False,
        "steps": 2000,
        "env_arg": {"continuous": algorithm != "dqn"},
    }
    options |= {"target_every": 1} if algorithm == "dqn" else {}
    run = harness.train(
        probes.Constant, "run", algorithm, max_episode_steps=5, **LEARNING | options
    )
    assert run.metrics[-1]["learn/q_mean"] == pytest.approx(10, abs=0.3)

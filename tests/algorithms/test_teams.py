"""MADDPG and MAPPO."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import covey
from covey.algorithms.maddpg import _values
from covey.algorithms.protocol import Progress
from covey.spec import Choices
from covey.training.update import Work, compiled

import harness
import teams

START = Progress(np.float32(0))
LEARNING = {
    "maddpg": {"batch_size": 64, "updates_per_step": 1, "warmup_steps": 500, "steps": 2000},
    "mappo": {"envs": 8, "rollout_length": 32, "batch_size": 128, "epochs": 4, "steps": 5000},
}
# With so many updates for each step, a choice would otherwise settle before its critic has learned.
LEARNING["maddpg"] |= {"replay_capacity": 5000, "logit_penalty": 0.15}


def collected(env, algorithm, **options):
    """The algorithm, a state in which every network differs, and a rollout."""
    (rollout, *_), setup, train_state = harness.collected(env, algorithm, **options)
    rng = np.random.default_rng(0)
    model = train_state.algorithm.model
    shaken = {
        name: jax.tree.map(
            lambda x: x + np.float32(rng.normal(0, 0.3, x.shape)), getattr(model, name)
        )
        for name in vars(model).keys()
        & {"actor", "critic", "actors", "critics", "target_actors", "targets"}
    }
    train_state.buffer.add(rollout)
    data = rollout if algorithm == "mappo" else train_state.buffer.sample(rng, 1, 40)[1]
    return (
        setup.config.algorithm,
        replace(train_state.algorithm, model=replace(model, **shaken)),
        data,
    )


def forward(mlp, agent, *inputs):
    x = np.hstack(inputs)
    for layer in mlp.layers[:-1]:
        x = np.maximum(x @ layer.weight[agent] + layer.bias[agent], 0)
    return x @ mlp.layers[-1].weight[agent] + mlp.layers[-1].bias[agent]


class Chained(teams.Mixed):
    def is_over(self):
        return self.t == 3


def test_maddpgs_target_and_losses_are_the_papers():
    options = {"env_arg": {"discrete": False}, "layer_norm": False, "logit_penalty": 0.1}
    maddpg, state, batch = collected(Chained, "maddpg", normalize_rewards=False, **options)
    model, rows, key = state.model, maddpg.prepare(state, batch, START), jax.random.key(0)
    # For each agent: its group, its place there, its features and its action.
    agents = [(0, 0, [0], [0]), (0, 1, [1], [1]), (1, 0, [2, 3, 4, 5, 6], [2, 3])]
    x, x_next = np.asarray(rows.features), np.asarray(rows.next_features)

    def q(critics, group, place, *inputs):
        return forward(critics[group].members.members[0], place, *inputs)[:, 0]

    a_next = [
        np.tanh(forward(model.target_actors[g].members, i, x_next[:, f])) for g, i, f, _ in agents
    ]
    taken = np.hstack([group.reshape(40, -1) for group in batch.action])
    goes_on = batch.next_observation[0][:, 0] == 1
    assert 0 < goes_on.sum() < 40
    critic_loss = actor_loss = 0
    for agent, (group, place, own, columns) in enumerate(agents):
        y = batch.reward[:, agent] + 0.95 * goes_on * q(
            model.targets, group, place, x_next, *a_next
        )
        critic_loss += ((q(model.critics, group, place, x, taken) - y) ** 2).mean() / 2
        output, action = forward(model.actors[group].members, place, x[:, own]), taken.copy()
        action[:, columns] = np.tanh(output)
        actor_loss += 0.1 * (output**2).mean() - q(model.critics, group, place, x, action).mean()

    @jax.jit
    def losses(model, rows):
        critic = maddpg.critic_loss(model.critics, model, rows, maddpg.target(model, rows, key))
        return critic[0], maddpg.actor_loss(model.actors, model, rows, key)[0]

    np.testing.assert_allclose(losses(model, rows), [critic_loss, actor_loss], rtol=1e-4)


def test_a_relaxed_choice_is_a_sampled_one_hot():
    logits, action = np.log(np.full((20_000, 3), [0.2, 0.3, 0.5])), Choices((3,))
    relaxed = np.asarray(covey.MADDPG().relaxed(logits, action, None, jax.random.key(0)))
    assert set(relaxed.ravel()) == {0, 1}
    np.testing.assert_allclose(relaxed.mean(0), [0.2, 0.3, 0.5], atol=0.01)


def test_a_relaxed_choice_is_never_an_illegal_one():
    logits, legal = (
        np.log(np.full((20_000, 3), [0.2, 0.2, 0.6])),
        np.full((20_000, 3), [1, 0, 1]) > 0,
    )
    relaxed = np.asarray(covey.MADDPG().relaxed(logits, Choices((3,)), legal, jax.random.key(0)))
    assert not relaxed[:, 1].any()
    np.testing.assert_allclose(relaxed.mean(0), [0.25, 0, 0.75], atol=0.01)


def test_mappo_gives_each_agent_the_returns_of_its_own_time_in_the_episode():
    options = {"gamma": 0.5, "gae_lambda": 1, "normalize_rewards": False, "rollout_length": 5}
    mappo, state, rollout = collected(teams.Shifts, "mappo", **options)
    eight = jax.tree.map(np.zeros_like, state.model.critic)
    eight[0].members.layers[-1].bias[:] = 8
    state = replace(state, model=replace(state.model, critic=eight))
    (targets,) = jax.jit(mappo.prepare)(state, rollout, START).targets
    early, steady, late = np.where(targets.valid, targets.value, np.nan)[:, 0].T
    np.testing.assert_allclose(early, [2, 2, np.nan, np.nan, np.nan])
    np.testing.assert_allclose(steady, [3.8125, 5.625, 7.25, 8.5, 9])
    np.testing.assert_allclose(late, [np.nan, np.nan, np.nan, 8.5, 9])


@pytest.mark.parametrize("algorithm", ["maddpg", "mappo"])
def test_an_agent_that_is_not_acting_counts_in_no_loss(algorithm):
    rule, state, clean = collected(teams.Shifts, algorithm, normalize_observations=True)
    poisoned = jax.tree.map(np.copy, clean)
    status = clean.observation[0]
    idle = status[: len(clean.reward)] != 1
    poisoned.action[0][idle] = 10**9  # a reward there would go to its last action
    poisoned.observation[1][(status == 0) | (status == 3)] = 1e30

    @jax.jit
    def learned(data):
        after = rule.step(state, rule.prepare(state, data, START), jax.random.key(0), START)
        return after, rule.observe(state, data) if algorithm == "mappo" else None

    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(learned(d))) for d in (clean, poisoned))
    )


@pytest.mark.parametrize("algorithm", ["maddpg", "mappo"])
def test_the_program_is_no_longer_for_30_homogeneous_agents_than_for_3(algorithm):
    def length(count):
        setup, train_state = harness.started(teams.Crowd, algorithm, env_arg={"count": count})
        batches = train_state.buffer.example(setup.metadata.example(train_state.policies[0]))
        work = Work(train_state.algorithm, batches, np.zeros(2, np.uint32), START)
        return compiled(setup.config.algorithm, 1).steps.lower(work).as_text().count("\n")

    assert length(30) <= length(3) + 5  # a wider layer may turn its other factor


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_a_discrete_action_is_one_hot_and_has_the_gradient_of_the_gumbel_softmax(temperature):
    """Jang et al. 2017, equation 2, with the straight-through estimator of section 2.2."""
    maddpg, key = covey.MADDPG(gumbel_temperature=temperature), jax.random.key(0)
    logits, worth = np.float32([[[0.3, -0.2, 1.0]] * 4000]), np.float32([2, -1, 0.5])

    def value(logits):
        chosen = maddpg.relaxed(logits, Choices((3,)), None, key)
        return (chosen[0] @ worth).sum(), chosen[0]

    gradient, chosen = jax.grad(value, has_aux=True)(logits)
    noisy = logits[0] + np.random.default_rng(0).gumbel(size=(100, 4000, 3))
    soft = np.exp(noisy / temperature) / np.exp(noisy / temperature).sum(-1, keepdims=True)
    expected = (soft * (worth - (soft @ worth)[..., None]) / temperature).mean((0, 1))
    np.testing.assert_allclose(np.sort(chosen), [[0, 0, 1]] * 4000, atol=1e-6)
    np.testing.assert_allclose(gradient[0].mean(0), expected, atol=0.02)


def test_a_speakers_gradient_is_its_critics_slope_through_the_word_that_it_says():
    maddpg, state, batch = collected(
        teams.Signalling, "maddpg", logit_penalty=0, diversity_bonus=0, rollout_length=64
    )
    model, key = state.model, jax.random.key(0)
    rows = jax.tree.map(jax.numpy.asarray, maddpg.prepare(state, batch, START))
    gradient, _ = jax.grad(maddpg.actor_loss, has_aux=True)(model.actors, model, rows, key)
    (logits, _), (said, _) = maddpg._act(model, model.actors, rows.features, rows.masks, key)

    def q(word):
        joint = rows.action.at[:, :2].set(word)
        return (
            _values(model, model.critics, rows.features, joint)[0][0, 0] * (rows.weight[:, 0] > 0)
        ).mean()

    slope = jax.grad(q)(said[0])
    _, through_word = jax.vjp(
        lambda x: maddpg.relaxed(x, model.actions[0], None, jax.random.split(key)[0]), logits
    )
    expected = -through_word(slope[None])[0].sum(1)
    assert np.abs(expected).min() > 1e-4
    np.testing.assert_allclose(jax.tree.leaves(gradient[0])[-1], expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", LEARNING)
def test_each_agent_finds_its_own_optimum_and_a_frozen_one_keeps_its_weights(algorithm):
    options = LEARNING[algorithm] | {"hidden": [32], "learning_rate": 0.01, "share_weights": False}
    first = harness.train(teams.Mixed, "first", algorithm, **options)
    result = covey.evaluate(first, episodes=30)
    assert result.agents == pytest.approx({"chooser_0": 1, "chooser_1": 1, "mover": 0.9}, abs=0.1)
    assert {"train/mover/return", "train/total_return", "learn/mover/policy_loss"} < first.metrics[
        -1
    ].keys()

    options |= {"init_from": first, "frozen": "chooser_1", "steps": 600, "decay_steps": 600}
    second = harness.train(teams.Mixed, "second", algorithm, **options)
    before, after = (harness.state(run).model for run in (first, second))
    names = ["actor", "critic"] if algorithm == "mappo" else ["actors", "critics"]
    choosers = [jax.tree.leaves([getattr(m, name)[0] for name in names]) for m in (before, after)]
    for old, new in zip(*choosers, strict=True):
        assert not np.array_equal(old[0], new[0])
        np.testing.assert_array_equal(old[1], new[1])
    np.testing.assert_equal(*(jax.tree.leaves(m.encoder.groups[0]) for m in (before, after)))
    assert "learn/chooser_1/policy_loss" not in second.metrics[-1]

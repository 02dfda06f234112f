"""Frame stacks, as the policy saw them and as they are rebuilt."""

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.acting.collector import WorkerCollector
from covey.acting.compiled import CompiledPolicy
from covey.acting.worker import InlinePool

import harness
import probes


def expected(stack):
    """What `Counting` must show, given its newest frame: the steps before, and then step 0."""
    tag, step = stack[-1]
    return [[tag, max(step - back, 0)] for back in (2, 1, 0)]


@pytest.mark.parametrize("prioritized", [False, True])
def test_rebuilt_stacks_are_what_the_policy_saw_across_starts_and_eviction(
    monkeypatch, prioritized
):
    options = {"frame_stack": 3, "replay_capacity": 99, "n_step": 2, "prioritized": prioritized}
    setup, train_state = harness.started(probes.Counting, "dqn", actors=1, **options)
    acting, shown = CompiledPolicy.acting, []

    def watched(*given):
        act = acting(*given)
        return lambda t, seen, state: shown.append(seen[0].copy()) or act(t, seen, state)

    monkeypatch.setattr(CompiledPolicy, "acting", watched)
    collector, replay = (
        WorkerCollector(setup.worker_config, InlinePool(setup.worker_config), False),
        train_state.buffer,
    )
    rng = np.random.default_rng(0)
    for round_ in range(12):
        collector.request(round_, train_state.policies)
        rollout = collector.collect().rollout
        np.testing.assert_array_equal(rollout.observation[0][:-1], shown[-8:])
        replay.add(rollout)
        ids, batch = replay.sample(rng, 1, 500)
        for stack in (*batch.observation[0], *batch.next_observation[0], *shown[-1]):
            assert stack.tolist() == expected(stack)
        replay.prioritize(ids, np.ones(500))
    assert replay.ring.oldest > 200
    assert replay.ring.rows(300, 301)["observation/0"].shape == (1, 2)  # one frame in a row


def test_act_stacks_as_gymnasium_does_and_forgets_at_a_reset(monkeypatch):
    setup, train_state = harness.started("CartPole-v1", frame_stack=4)
    policy = covey.Policy(train_state.policies[0], setup.metadata.spaces)
    shown = []
    monkeypatch.setattr(
        CompiledPolicy,
        "act",
        lambda _, x, m, *rest: shown.append(x[0][0]) or (np.zeros((1, 1), int), {}, m),
    )
    env = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4)
    for seed in range(2):
        stack, _ = env.reset(seed=seed)
        policy.reset()
        for _ in range(6):
            action = policy.act(stack[-1])
            np.testing.assert_array_equal(shown[-1], stack)
            stack, *_ = env.step(action)

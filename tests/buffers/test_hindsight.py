from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.buffers.replay import Replay
from covey.envs.spaces import frames
from covey.experience import Goals, OffPolicy, blank
from covey.spec import Continuous, Field, Spec

import harness
import probes

FIELDS = tuple(Field((2,), "float32", name=name) for name in ("achieved_goal", "desired_goal"))
GOALS = Goals(0, 1, lambda achieved, desired: -1.0 * (achieved != desired).any(-1), None)
WANTED = OffPolicy(100, 4, 1, 0, n_step=1, gamma=0.5, lag=0, hindsight_share=1.0)


def replay_of(envs, count=1, goals=GOALS, **changes):
    spec = Spec(FIELDS, Continuous(1, bounded=True), count)
    return Replay(WANTED._replace(**changes), spec, envs, 4, goals)


def stream(seed, envs, length, count=1, ending=0.15):
    """Each achieved goal is (episode, step), and no step reaches the goal that it was given."""
    rng, spec = np.random.default_rng(seed), Spec(FIELDS, Continuous(1, bounded=True))
    place, last, fresh = np.array([[env, 0] for env in range(envs)]), np.zeros(envs, bool), envs
    while True:
        rollout = blank(FIELDS, spec, length, range(envs))
        for t in range(length + 1):
            for env in range(envs if t else 0):
                place[env], fresh = (fresh, 0) if last[env] else place[env] + (0, 1), fresh + 1
                last[env] = not last[env] and rng.random() < ending
            rollout.observation[0][t], rollout.last[t] = place, last
        rollout.observation[1][:], rollout.reward[:] = -1, -1.25
        row = tuple(leaf[0] for leaf in rollout.observation)
        yield frames.stacked(rollout, frames.filled(row, count)) if count > 1 else rollout


@given(
    seed=st.integers(0, 2**32),
    envs=st.integers(1, 3),
    length=st.integers(2, 5),
    spare=st.integers(0, 20),
    count=st.integers(1, 2),
)
def test_a_goal_comes_from_later_in_the_same_episode_also_after_eviction(
    seed, envs, length, spare, count
):
    replay = replay_of(envs, count, capacity=2 * (length + count) * envs + spare)
    rng = np.random.default_rng(seed)
    for _, rollout in zip(range(15), stream(seed, envs, length, count), strict=False):
        replay.add(rollout)
        _, batch = replay.sample(rng, 1, 40)
        here, goal = (leaf.reshape(40, count, 2) for leaf in batch.observation)
        assert (goal == goal[:, :1]).all()
        np.testing.assert_array_equal(batch.next_observation[1], batch.observation[1])
        here, goal = here[:, -1], goal[:, -1]
        assert (goal[:, 0] == here[:, 0]).all()
        assert (goal[:, 1] > here[:, 1]).all()
        # The quarter that the step cost beyond its goal's reward stays.
        np.testing.assert_array_equal(batch.reward, -0.25 - (goal[:, 1] != here[:, 1] + 1))
    assert replay.ring.oldest > 0


def test_every_later_step_is_as_likely_and_a_share_keeps_its_goal():
    replay = replay_of(3, hindsight_share=0.8)
    replay.add(next(stream(0, 3, 4, ending=0)))
    _, batch = replay.sample(np.random.default_rng(0), 1, 40_000)
    here, goal = batch.observation
    counts = Counter(goal[here[:, 1] == 0, 1].tolist())
    shares = [counts[step] / counts.total() for step in (-1, 1, 2, 3, 4)]
    assert shares == pytest.approx([0.2] * 5, abs=0.015)


def test_reaching_the_new_goal_ends_the_return_if_the_environment_says_so():
    replay = replay_of(1, goals=GOALS._replace(terminated=lambda a, d: (a == d).all(-1)))
    replay.add(next(stream(0, 1, 4, ending=0)))
    _, batch = replay.sample(np.random.default_rng(0), 1, 50)
    assert set(zip(batch.reward, batch.discount, strict=True)) == {(-0.25, 0), (-1.25, 0.5)}


def test_the_placeholder_of_a_termination_is_no_goal():
    replay, rollout = replay_of(1), next(stream(0, 1, 4, ending=0))
    rollout.last[-1] = rollout.terminal[-1] = True
    for leaf in rollout.observation:
        leaf[-1] = 0
    replay.add(rollout)
    _, batch = replay.sample(np.random.default_rng(0), 1, 200)
    assert set(batch.observation[1][:, 1]) == {-1, 1, 2, 3}


def test_goals_that_were_achieved_before_the_step_give_way_to_others():
    replay, rollout = replay_of(8), next(stream(0, 8, 4, ending=0))
    rollout.observation[0][:, 1:, 1] = 0  # only the first environment moves
    replay.add(rollout)
    _, batch = replay.sample(np.random.default_rng(0), 4, 1000)
    moved = (batch.observation[0] != batch.observation[1]).any(1).reshape(4, -1)
    assert moved.mean(1) == pytest.approx([0.5] * 4, abs=0.05)


def test_a_restored_buffer_draws_the_same_goals():
    replay, again, rollouts = replay_of(2, capacity=25), replay_of(2, capacity=25), stream(1, 2, 4)
    for _ in range(7):
        replay.add(next(rollouts))
    again.restore(Path("replay"), replay.save(Path("replay")), lambda stored: stored.arrays)
    rollout, drawn = next(rollouts), []
    for each in (replay, again):
        each.add(rollout)
        drawn.append(each.sample(np.random.default_rng(0), 2, 30)[1].observation[1])
    np.testing.assert_array_equal(*drawn)


class Unpaid(probes.Bits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -info["distance"]

    def step(self, action):
        return self.reset()[0], -1.0, False, False, {"distance": 1}


class Unended(probes.Bits):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return info["is_success"]


def without_compute_reward():
    return type(
        "Goals", (probes.Constant,), {"observation_space": probes.Bits().observation_space}
    )()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, "'achieved_goal'.*'desired_goal'.*compute_reward"),
        (without_compute_reward, {}, r"^--hindsight needs a method compute_reward\("),
        (Unpaid, {}, "(?s)KeyError: 'distance'.*empty info"),
        (Unended, {}, "KeyError: 'is_success'"),
        (probes.Bits, {"n_step": 3}, "--n-step 1"),
        (probes.Bits, {"recurrent": True}, "no --recurrent"),
        (probes.Bits, {"reward": probes.doubled}, "--reward"),
    ],
)
def test_what_hindsight_lacks_is_named(env, options, message):
    with pytest.raises(covey.UsageError, match=message):
        harness.started(env, "dqn", hindsight=True, **options)


def test_rewards_that_are_a_multiple_of_compute_rewards_are_refused():
    with pytest.raises(covey.UsageError, match="paid 1.5 times as much"):
        harness.started(probes.Bits, "dqn", hindsight=True, env_arg={"cost": 0.5})
    with pytest.raises(covey.UsageError, match="Have compute_reward give what a step pays"):
        harness.started(probes.Bits, "dqn", hindsight=True, wrapper=probes.halved)


@pytest.mark.slow
def test_dqn_flips_twelve_bits_only_with_hindsight():
    def success(hindsight):
        options = {"steps": 16_000, "eval_episodes": 0, "hidden": [128], "n_step": 1}
        options |= {"warmup_steps": 1000, "gamma": 0.98, "normalize_observations": True}
        run = covey.train(
            "dqn",
            probes.Bits,
            env_arg={"size": 12},
            hindsight=hindsight,
            workers=0,
            quiet=True,
            **options,
        )
        return covey.evaluate(run, episodes=50, log_info="is_success").info["is_success"]

    assert success(True) > 0.8
    assert success(False) < 0.2


class Arriving(probes.Bits):
    """Its episodes end at the goal, and no method says so."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


@pytest.mark.slow
def test_a_relabelled_step_ends_where_real_steps_with_its_reward_do():
    options = {"env_arg": {"size": 2}, "hindsight": True}
    setup, state = harness.started(
        Arriving, "dqn", replay_from=harness.train(Arriving, "run", "dqn", **options), **options
    )
    assert setup.goals.terminated is None
    _, batch = state.buffer.sample(np.random.default_rng(0), 1, 500)
    assert set(zip(batch.reward.tolist(), (batch.discount > 0).tolist(), strict=True)) == {
        (0, False),
        (-1, True),
    }

"""Vector environments and JAX environments."""

import jax
import numpy as np
import pytest

import covey
from covey.acting.actor import Actor
from covey.acting.collector import WorkerCollector
from covey.acting.scan import ScanCollector
from covey.acting.worker import InlinePool

import batches
import harness

MODES = ["NextStep", "SameStep", "Disabled"]


def rounds(env, algorithm, **options):
    setup, state = harness.started(env, algorithm, envs=3, actors=1, **options)
    config = setup.worker_config
    collector = WorkerCollector(config, InlinePool(config), False)
    if config.form == "compiled":
        collector = ScanCollector(config, jax.devices()[0])
    for number in range(6):
        collector.request(number, state.policies)
        round_ = collector.collect()
        yield round_._replace(rollout=jax.device_get(round_.rollout)), state.buffer


def check_transitions(found, column_counts=True):
    """Each follows the last, and ends as its episode should."""
    for column in range(3):
        expected = None
        for rollout in found:
            seen = rollout.observation[0][:, column]
            for t in np.flatnonzero(rollout.valid[:, column]):
                (number, episode, step), after = seen[t], seen[t + 1]
                assert after.tolist() == [number, episode, step + 1]
                assert (rollout.reward[t, column], rollout.first[t, column]) == (
                    step + 1,
                    step == 0,
                )
                assert expected is None or (
                    step == expected[1] and (episode == expected[0] or not column_counts)
                )
                over = step + 1 == 2 + episode % 3 + 4 * number
                assert rollout.terminal[t + 1, column] == (over and episode % 2 == 0)
                assert (rollout.last & ~rollout.paused)[t + 1, column] == over
                expected = (episode + 1, 0) if over else (episode, step + 1)
        assert expected is not None


@pytest.mark.parametrize("mode", MODES)
def test_no_transition_is_skipped_repeated_or_made_across_a_reset(mode):
    found = [round_ for round_, _ in rounds(batches.counting, "ppo", env_arg={"mode": mode})]
    check_transitions([round_.rollout for round_ in found])
    assert any(round_.rollout.paused.any() for round_ in found) == (mode != "NextStep")
    ends = [
        r.rollout.observation[0][1:][(r.rollout.last & ~r.rollout.paused)[1:], 2] for r in found
    ]
    for round_, lengths in zip(found, ends, strict=True):
        assert round_.episodes["return"] == ((lengths * (lengths + 1) / 2).sum(), len(lengths))


@pytest.mark.parametrize("mode", MODES)
def test_replay_follows_an_episode_through_a_pause_and_bootstraps_at_a_time_limit(mode):
    steps = 0
    for round_, replay in rounds(batches.counting, "dqn", env_arg={"mode": mode}, frame_stack=2):
        replay.add(round_.rollout)
        steps += round_.steps
    ids = np.flatnonzero(replay.ring.begins_transition(np.arange(replay.ring.end)))
    batch = replay.transitions(ids, 1, 0.5)
    assert len(ids) == steps == len(np.unique(batch.observation[0][:, 1], axis=0))
    (before, (number, episode, step)) = batch.observation[0].transpose(1, 2, 0)
    np.testing.assert_array_equal(before[2], np.maximum(step - 1, 0))
    terminated = (step + 1 == 2 + episode % 3 + 4 * number) & (episode % 2 == 0)
    np.testing.assert_array_equal(batch.discount, np.where(terminated, 0, 0.5))


def test_a_jax_environments_transitions_are_whole_too():
    check_transitions([round_.rollout for round_, _ in rounds(batches.Pure, "ppo")], False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algorithm", "options"),
    [
        (batches.Pure, "ppo", {"recurrent": True, "frame_stack": 2}),
        (batches.Pure, "apex", {"max_episode_steps": 3}),
        (batches.three_in_a_row, "ppo", {"envs": 6}),
    ],
)
def test_a_resume_is_exact_where_each_copy_can_be_brought_back(env, algorithm, options):
    options = {"steps": 300, "log_every": 1, "actors": None, "eval_episodes": 3} | options
    whole = harness.train(env, "whole", algorithm, **options)
    harness.train(env, "run", algorithm, callback=lambda r, _: r["step"] < 100, **options)
    run = harness.resume("run")
    assert (harness.weights(run), harness.records(run)) == (
        harness.weights(whole),
        harness.records(whole),
    )
    first = covey.seeds.first_episode_seed(0, covey.seeds.Purpose.EVALUATION)
    assert covey.evaluate(run, seed=first, episodes=3, checkpoint="latest").mean == run.eval_return


@pytest.mark.slow
def test_a_batch_begins_new_episodes_at_a_resume_and_says_so(caplog):
    options = {"env_arg": {"mode": "SameStep"}, "log_info": "t", "recurrent": True}
    run = harness.resume(harness.train(batches.counting, "run", "impala", **options), steps=400)
    assert "began new episodes" in caplog.text
    assert run.metrics[-1]["train/info/t"] == run.metrics[-1]["train/length"]


def test_each_actor_passes_its_own_seed_to_a_function_that_takes_one():
    given = []

    def make(num_envs, seed):
        given.append(seed)
        return batches.cartpoles(num_envs)

    for seed in (0, 1):
        setup, _ = harness.started(make, seed=seed)
        for index in range(2):
            Actor(setup.worker_config, index, [None] * 2)
    assert len({seed for seed in given if seed > 1}) == 4


@pytest.mark.slow
def test_a_jax_environment_is_learned():
    run = harness.train(batches.Guess(), "run", steps=1000, learning_rate=0.02, actors=None)
    assert [run.policy.act(cue) for cue in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (batches.counting, {"env_arg": {"mode": "Odd"}}, "autoreset mode 'Odd'.*NEXT_STEP"),
        (batches.cartpoles, {"reward": "probes:doubled"}, "--reward cannot apply.*vector"),
        (batches.cartpoles, {"max_episode_steps": 5}, "its own limit"),
        (batches.cartpoles, {"restore": "replay"}, "Use --restore reset"),
        (batches.cartpoles, {"wrapper": "probes:halved"}, "gymnasium.wrappers.vector"),
        (batches.three_in_a_row, {}, "3 copies, so --envs must be a multiple"),
        (batches.cartpoles(2), {}, "Pass a function"),
        (batches.Branching, {}, r"(?s)cannot trace.*if action else.*jnp.where"),
        (batches.Pure, {"workers": 2}, "Drop --workers"),
        (batches.Pure, {"maximize": "t"}, "info"),
        (batches.Pure, {"wrapper": "probes:halved"}, "Wrap its reset and step"),
    ],
)
def test_what_cannot_apply_is_refused_with_the_cure(env, options, message):
    with pytest.raises(covey.UsageError, match=message):
        harness.train(env, "run", **options)


@pytest.mark.slow
def test_a_jax_environments_nan_is_named():
    with pytest.raises(covey.RunError, match="gave nan as its reward"):
        harness.train(batches.Pure, "run", env_arg={"pay": float("nan")})

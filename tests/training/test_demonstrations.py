"""From `record` through Minari to replay, cloning and a warm start."""

import json
import shutil
import warnings
from pathlib import Path

import gymnasium as gym
import jax
import masked
import numpy as np
import pytest

import covey
from covey.cli.main import main
from covey.envs.sources import dataset_episodes
from covey.envs.spaces.translation import Spaces

import harness
import probes

minari = pytest.importorskip("minari")


@pytest.fixture(autouse=True)
def _own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def stoker(observation):
    return probes.vector(0.5 + observation[0] / 4), int(observation[0]) + 2


def swinging(observation):
    return probes.vector(np.clip(observation[2], -2, 2))


def pendulum(out="data", episodes=3):
    return covey.record(swinging, "Pendulum-v1", episodes=episodes, max_episode_steps=10, out=out)


def test_minari_reads_what_covey_records_and_can_play_it_again():
    result = pendulum("minari/swing-v0")
    dataset = minari.load_dataset("swing-v0")
    assert (dataset.total_episodes, dataset.total_steps, dataset.spec.dataset_id) == (
        3,
        30,
        "swing-v0",
    )
    assert [each.rewards.sum() for each in dataset] == pytest.approx(result.returns)
    env, episode = dataset.recover_environment(), dataset[2]
    seen = [env.reset(seed=2)[0], *(env.step(action)[0] for action in episode.actions)]
    np.testing.assert_array_equal(seen, episode.observations)
    assert episode.truncations.tolist() == [False] * 9 + [True]


@pytest.mark.parametrize("make", [lambda: gym.make("CartPole-v1"), probes.Boiler, probes.Bits])
def test_what_minaris_own_collector_wrote_is_read_by_its_id(make):
    env = minari.DataCollector(
        gym.wrappers.TransformObservation(make(), lambda o: jax.tree.map(np.array, o), None)
    )
    env.action_space.seed(0)
    for seed in range(3):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    with warnings.catch_warnings(action="ignore"):
        theirs = env.create_dataset("mine/random-v0")
    spaces = Spaces(env.observation_space, env.action_space)
    for ours, episode in zip(
        dataset_episodes.episodes("mine/random-v0", spaces), theirs, strict=True
    ):
        for leaf, wanted in zip(
            ours.observation, jax.tree.leaves(episode.observations), strict=True
        ):
            np.testing.assert_array_equal(leaf[:, 0], wanted)
        actions = spaces.action_arrays(jax.tree.map(lambda x: x[:, 0], ours.action))
        for leaf, wanted in zip(actions, jax.tree.leaves(episode.actions), strict=True):
            np.testing.assert_allclose(leaf, wanted, atol=1e-6)
        np.testing.assert_array_equal(ours.reward[:, 0], np.float32(episode.rewards))
        np.testing.assert_array_equal(ours.terminal[1:, 0], episode.terminations)


def test_an_environments_reused_array_and_its_pictures_are_stored_as_they_were():
    covey.record(lambda _: 0, probes.Counting, env_arg={"length": 3}, episodes=1, out="count")
    assert minari.MinariDataset("count/data")[0].observations[:, 1].tolist() == [0, 1, 2, 3]
    covey.record(lambda _: 0, probes.Spot, env_arg={"shape": (32, 32, 3)}, episodes=1, out="spot")
    assert np.unique(minari.MinariDataset("spot/data")[0].observations).tolist() == [0, 255]


def test_a_recording_that_fails_leaves_nothing_and_none_is_overwritten():
    with pytest.raises(covey.CoveyError, match="ZeroDivisionError"):
        covey.record(lambda _: 1 / 0, "Pendulum-v1", out="data")
    assert not list(Path().iterdir())
    pendulum()
    with pytest.raises(covey.UsageError, match="exists already"):
        pendulum()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sac MountainCarContinuous-v0 --replay-from data", "its observation is Box([-1. -1. -8.]"),
        ("dqn probes:Bits --replay-from data", "it has no observation['achieved_goal']"),
        ("bc Pendulum-v1 --dataset D4RL/door/human-v2", "Covey downloads nothing"),
        ("bc Pendulum-v1 --dataset .", "has no data/metadata.json"),
        ("bc Pendulum-v1 --dataset cut", "Minari cannot read the dataset cut"),
        ("bc Pendulum-v1", "--dataset PATH"),
        ("sac Pendulum-v1 --dataset data", "use --replay-from"),
        ("sac Pendulum-v1 --demonstration-share 0.5", "only with --replay-from"),
    ],
)
def test_a_dataset_that_cannot_serve_is_refused_with_the_cause(line, message, capsys):
    pendulum()
    shutil.copytree("data", "cut")
    Path("cut/data/main_data.hdf5").write_bytes(Path("data/data/main_data.hdf5").read_bytes()[:999])
    assert main(["train", *line.split(), "--out", "run"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize("options", [{}, {"prioritized": True}])
def test_demonstrations_keep_their_share_however_long_the_run(options):
    covey.record(
        lambda _: 0,
        probes.Constant,
        env_arg={"reward": 7},
        max_episode_steps=150,
        episodes=2,
        out="data",
    )
    options = options | {"replay_from": "data", "demonstration_share": 0.25, "n_step": 1}
    _, state = harness.started(probes.Constant, "dqn", **options)
    buffer, rng = state.buffer, np.random.default_rng(0)
    assert not buffer.warming_up
    for _ in range(30):
        buffer.add(harness.rollout_of([1] * 8, action=np.zeros((8, 1, 1), np.int32)))
        for batches in buffer.batches(rng):
            assert (batches.data.reward[batches.order] == [1] * 6 + [7] * 2).all()
            buffer.feedback(np.ones(batches.order.shape))
    assert buffer.ring.oldest > 0


@pytest.mark.slow
def test_a_run_with_demonstrations_and_hindsight_resumes_exactly_without_the_dataset():
    covey.record(
        lambda seen: int(np.argmax(seen["achieved_goal"] != seen["desired_goal"])),
        probes.Bits,
        out="data",
    )
    options = {"replay_from": "data", "hindsight": True, "decay_steps": 500}
    whole = harness.train(probes.Bits, "whole", "dqn", steps=500, **options)
    harness.train(probes.Bits, "cut", "dqn", steps=300, **options)
    shutil.rmtree("data")
    assert harness.weights(harness.resume("cut", steps=500)) == harness.weights(whole)
    assert harness.stored(whole).header["hyperparameters"]["demonstration_share"] == 0.5


def test_pictures_of_another_range_are_refused():
    def scaled():
        space = gym.spaces.Box(0, 1, (8, 8))
        return gym.wrappers.TransformObservation(probes.Spot(), lambda x: x / 255, space)

    covey.record(lambda _: 0, scaled, episodes=1, out="data")
    with pytest.raises(covey.UsageError, match="float32.*uint8"):
        harness.started(probes.Spot, "dqn", replay_from="data")


def test_clipping_applies_to_demonstrations_too():
    pendulum()
    _, state = harness.started("Pendulum-v1", "sac", replay_from="data", clip_rewards=True)
    assert next(state.buffer.as_rollouts()).reward.min() == -1


CLONING = {"envs": 8, "rollout_length": 16, "batch_size": 32, "hidden": [16], "learning_rate": 0.01}
CLONING |= {"workers": 0, "quiet": True, "eval_episodes": 1}


@pytest.mark.slow
def test_a_clone_imitates_resumes_exactly_and_starts_other_algorithms(capfd, caplog):
    covey.record(stoker, probes.Boiler, episodes=30, out="data")
    options = CLONING | {"dataset": "data", "decay_steps": 3000}
    run = covey.train("bc", probes.Boiler, steps=3000, out="clone", **options)
    assert covey.evaluate(run, episodes=20, checkpoint="latest").mean > 0.95
    covey.train("bc", probes.Boiler, steps=1000, out="cut", **options)
    assert harness.weights(harness.resume("cut", steps=3000)) == harness.weights(run)

    cues = [probes.vector(cue) for cue in (-1, 0, 1)]
    wanted = jax.tree.leaves(covey.load(run, "latest").act_batch(cues))
    for name in ("ppo", "impala", "sac"):
        setup, state = harness.started(probes.Boiler, name, init_from="clone", hidden=[16])
        policy = covey.Policy(state.policies[-1], setup.metadata.spaces)
        np.testing.assert_allclose(
            np.hstack(jax.tree.leaves(policy.act_batch(cues))), np.hstack(wanted), atol=1e-6
        )
    for name in ("ppo", "sac"):
        tuned = harness.train(probes.Boiler, name, name, init_from="clone", hidden=[16], steps=64)
        actors = [jax.tree.leaves(harness.state(each).model.actor)[0] for each in (run, tuned)]
        np.testing.assert_array_equal(*actors)  # while its critics warm up
    with pytest.raises(covey.UsageError, match=r"hidden: \(16,\)"):
        harness.started(probes.Boiler, "ppo", init_from="clone", hidden=[9])

    assert main(["record", "clone", "--episodes", "2", "--out", "other", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["out"] == "other"
    harness.resume("cut", dataset="other")
    assert "The dataset had 30 steps with the checksum" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("memory", [{"recurrent": True, "rollout_length": 8}, {"frame_stack": 4}])
def test_a_clone_remembers_a_cue(memory):
    cue = [0]

    def remembering(observation):
        cue[0] = int(observation[0] > 0) if observation[0] else cue[0]
        return cue[0]

    covey.record(remembering, probes.Cue, env_arg={"delay": 3}, episodes=20, out="data")
    run = covey.train(
        "bc", probes.Cue, env_arg={"delay": 3}, dataset="data", steps=3000, **CLONING | memory
    )
    assert covey.evaluate(run, episodes=20, checkpoint="latest").mean == 1


@pytest.mark.slow
def test_a_start_from_a_clone_has_its_frames_and_obeys_a_mask_that_it_never_saw():
    env = masked.Doors(offers="info")
    covey.record(lambda _: int(env.mask().nonzero()[0].max()) - 1, env, episodes=3, out="data")
    options = {"env_arg": {"offers": "info"}, "dataset": "data", "frame_stack": 2, "steps": 1}
    options |= CLONING | {"eval_episodes": 0}
    covey.train("bc", masked.Doors, out="clone", **options)
    covey.train("bc", masked.Doors, out="masked", action_mask="info", **options)
    options = {"env_arg": {"offers": "info"}, "hidden": [16], "steps": 64}
    harness.train(masked.Doors, "run", init_from="clone", action_mask="info", **options)
    view = harness.started(masked.Doors, init_from="masked", **options)[0].metadata.spaces.view
    assert (view.frames, view.action_mask) == (2, "info")
    with pytest.raises(covey.UsageError, match="needs --frame-stack 2"):
        harness.started(masked.Doors, init_from="masked", frame_stack=1, **options)


def test_observations_are_normalised_unless_the_weights_began_without():
    options = {"steps": 1, "eval_episodes": 0}
    plain = harness.train("Pendulum-v1", "plain", "sac", normalize_observations=False, **options)
    for given, normalizes in [({}, True), ({"init_from": plain}, False)]:
        setup, _ = harness.started("Pendulum-v1", "sac", **given)
        assert setup.config.algorithm.normalize_observations is normalizes


@pytest.mark.slow
def test_sac_at_first_imitates_demonstrations_whatever_they_earn():
    covey.record(lambda _: (probes.vector(0.25), 3), probes.Boiler, episodes=40, out="data")
    options = {"replay_from": "data", "decay_steps": 10**6, "steps": 600, "learning_rate": 0.02}
    policy = harness.train(probes.Boiler, "run", "sac", eval_episodes=0, **options).policy
    level, choice = policy.act(probes.Boiler().reset(seed=0)[0])
    assert (level[0], choice) == (pytest.approx(0.25, abs=0.05), 3)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_clone_acts_as_it_did_until_its_critics_have_warmed_up(algorithm):
    pendulum()
    options = {"steps": 300, "hidden": [8], "workers": 0, "quiet": True, "eval_episodes": 0}
    clone = covey.train(
        "bc", "Pendulum-v1", dataset="data", envs=2, rollout_length=16, batch_size=16, **options
    )
    run = harness.train("Pendulum-v1", "run", algorithm, init_from=clone, critic_warmup_steps=1000)
    seen = probes.vector(0.6, -0.8, 1)
    np.testing.assert_allclose(
        covey.load(run, "latest").act(seen), clone.policy.act(seen), atol=1e-6
    )
    assert "eval/return" in run.metrics[0]

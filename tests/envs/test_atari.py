import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.envs.probing.probe import probe
from covey.envs.sources import atari
from covey.envs.sources.factory import EnvFactory
from covey.envs.stepping.checked_env import CheckedEnv

import harness

pytest.importorskip("ale_py")


def played(env, seed, steps=150):
    frames, actions = [env.reset(seed=seed)[0]], np.random.default_rng(0).integers(4, size=steps)
    return np.array(frames + [env.step(action)[0] for action in actions])


def test_shrinking_takes_the_mean_of_each_area():
    screen = np.random.default_rng(0).integers(256, size=(210, 160), dtype=np.uint8)
    fine = screen.repeat(2, axis=0).repeat(21, axis=1).reshape(84, 5, 84, 40)
    assert np.abs(atari.shrunk(screen, 84) - fine.mean(axis=(1, 3))).max() <= 0.5


def test_an_episode_depends_on_its_seed_and_not_on_those_before():
    used, fresh = EnvFactory("ALE/Pong-v5")(), EnvFactory("ALE/Pong-v5")()
    other = played(used, 1)
    np.testing.assert_array_equal(played(used, 2), played(fresh, 2))
    assert not np.array_equal(other, played(fresh, 2))
    assert (other.shape, other.dtype) == ((151, 84, 84), np.uint8)
    assert 4 * 150 < fresh.unwrapped.ale.getEpisodeFrameNumber() <= 4 * 150 + 30


def test_even_qberts_episodes_do_not_depend_on_those_before():
    used, fresh = EnvFactory("ALE/Qbert-v5")(), EnvFactory("ALE/Qbert-v5")()
    played(used, 1, steps=600)
    np.testing.assert_array_equal(played(used, 2), played(fresh, 2))


@pytest.mark.slow
def test_an_older_id_is_found_in_a_new_process():
    process = harness.start("inspect", "PongNoFrameskip-v4", "--max-episode-steps", 3)
    assert "an image of 84 × 84" in process.communicate()[0]


def test_a_reported_score_is_a_whole_game_unclipped():
    game = EnvFactory("ALE/SpaceInvaders-v5")
    checked_env = CheckedEnv(game(), probe(game).spaces, game.name, ["lives"], clip_rewards=True)
    checked_env.reset(seed=0)
    rewards, last = [], False
    while not last:
        _, reward, _, last = checked_env.step(1)
        rewards.append(reward)
    assert set(rewards) == {0, 1}
    assert checked_env.episode.total_reward >= 5 * sum(rewards)  # the cheapest invader is worth 5
    assert checked_env.episode.info == {"lives": 0}


def test_a_game_gets_the_standard_settings_unless_told_otherwise():
    setup, train_state = harness.started("ALE/Pong-v5", "impala", screen_size=42)
    settings, spaces = setup.config, setup.metadata.spaces
    assert (settings.frame_stack, settings.clip_rewards, setup.episode_limit) == (
        4,
        True,
        27_000,
    )
    assert spaces.spec.seen[0].shape == (4, 42, 42)
    assert probe(EnvFactory("ALE/Pong-v5", screen_size=0)).spaces.spec.seen[0].shape == (
        210,
        160,
        3,
    )

    raw = gym.make("ALE/Pong-v5")
    screen, _ = raw.reset(seed=0)
    assert raw.action_space.contains(covey.Policy(train_state.policies[0], spaces).act(screen))
    grey = raw.unwrapped.ale.getScreenGrayscale()
    np.testing.assert_array_equal(atari.from_colour(screen, 42), atari.shrunk(grey, 42))


def test_a_screen_size_is_refused_outside_atari():
    with pytest.raises(covey.UsageError, match="--screen-size applies only"):
        harness.train("CartPole-v1", "run", screen_size=42)

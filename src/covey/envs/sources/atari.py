"""The standard way to play Atari games (Mnih et al. 2015; Machado et al. 2018)."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

SCREEN_SIZE = 84
FRAME_STACK = 4
MAX_NOOPS = 30

_LEAST_NOOPS = 2
_LUMINANCE = np.array([0.2989, 0.5870, 0.1140])  # the emulator's own


def is_game(spec: EnvSpec, arguments: dict[str, Any]) -> bool:
    """Whether this builds one of ale-py's games, with its usual screen and joystick."""
    given = spec.kwargs | arguments
    unusual = given.get("continuous") or given.get("sound_obs") or given.get("obs_type") == "ram"
    return spec.entry_point == "ale_py.env:AtariEnv" and not unusual


def make(spec: EnvSpec, arguments: dict[str, Any], screen_size: int) -> gym.Env:
    """An id's stickiness is kept. An action lasts 4 frames, unless `frameskip` is an argument."""
    given = spec.kwargs | arguments
    arguments = arguments | {"repeat_action_probability": 0.0}
    game = gym.make(spec, **arguments).unwrapped
    skip = arguments.get("frameskip", 4)
    env = Preprocessed(game, screen_size, skip, given.get("repeat_action_probability", 0.25))
    frames = given.get("max_num_frames_per_episode")
    return gym.wrappers.TimeLimit(env, -(-frames // skip)) if frames else env


class Preprocessed(gym.Wrapper):
    """Random no-ops at the start, sticky and repeated actions, and small grey frames.

    Seeding the emulator loads its cartridge again, which takes as long as hundreds of steps. So
    each episode starts from one saved state, and all the randomness is drawn here.
    """

    def __init__(self, game: Any, screen_size: int, skip: int, stickiness: float) -> None:
        super().__init__(game)
        self.screen_size, self._skip, self._stickiness = screen_size, skip, stickiness
        self.observation_space = gym.spaces.Box(0, 255, (screen_size, screen_size), np.uint8)
        self.metadata = game.metadata | {"render_fps": 60 / skip}
        game.reset(seed=0)
        self._ale, self._buttons = game.ale, game._action_set
        self._screens = np.zeros((2, *self._ale.getScreenDims()), np.uint8)
        # A saved state lacks one of the emulator's flags, which some games set only in their first
        # frames. Q*bert's episodes would otherwise depend on those before them.
        self._play([0] * _LEAST_NOOPS)
        self._start = self._ale.cloneState(include_rng=True), self._screens.copy()
        self._rng, self._held = np.random.default_rng(), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        self._rng, self._held = np.random.default_rng(self._rng if seed is None else seed), 0
        self._ale.restoreState(self._start[0])
        self._screens = self._start[1].copy()
        self._play([0] * int(self._rng.integers(_LEAST_NOOPS, MAX_NOOPS + 1) - _LEAST_NOOPS))
        return self._observation(), {"lives": self._ale.lives()}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Any]:
        buttons = []
        for sticks in self._rng.random(self._skip) < self._stickiness:
            self._held = self._held if sticks else self._buttons[action]
            buttons.append(self._held)
        reward, ale = self._play(buttons), self._ale
        ends = ale.game_over(with_truncation=False), ale.game_truncated()
        return self._observation(), reward, *ends, {"lives": ale.lives()}

    def _play(self, buttons: list[Any]) -> float:
        """A frame for each. The last two are kept, since some games draw an object in only one."""
        reward = 0.0
        for index, button in enumerate(buttons):
            reward += self._ale.act(button, 1.0)
            if index >= len(buttons) - 2:
                self._screens = self._screens[::-1]
                self._ale.getScreenGrayscale(self._screens[0])
        return reward

    def _observation(self) -> np.ndarray:
        return shrunk(np.maximum(*self._screens), self.screen_size)


def from_colour(screen: np.ndarray, size: int) -> np.ndarray:
    """A game's own [H, W, 3] screen as `Preprocessed` would show it."""
    return shrunk((screen @ _LUMINANCE).round(), size)


def shrunk(screen: np.ndarray, size: int) -> np.ndarray:
    """Each pixel is the mean of the area that it covers."""
    height, width = screen.shape
    # Whole numbers below 2²⁴ throughout, so the sums are exact in any order, on any threads.
    sums = _overlaps(height, size) @ screen.astype(np.float32) @ _overlaps(width, size).T
    return (sums / np.float32(height * width)).round().astype(np.uint8)


@functools.cache
def _overlaps(old: int, new: int) -> np.ndarray:
    """[new, old]: how much of each old pixel lies in each new one, in 1/new of an old pixel."""
    starts, old_starts = np.arange(new)[:, None] * old, np.arange(old)[None] * new
    overlap = np.minimum(starts + old, old_starts + new) - np.maximum(starts, old_starts)
    return overlap.clip(0).astype(np.float32)

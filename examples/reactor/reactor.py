"""pcgym's stirred-tank reactor, with a limit on its temperature, and the PI loop that runs it."""

from typing import Any

import gymnasium as gym
import numpy as np
from pcgym import make_env
from pcgym.model_classes import cstr

STEPS, MINUTES = 60, 25
HOTTEST = 327.8  # kelvin
COOLANT = (295.0, 302.0)  # pcgym's range for the jacket's temperature


class Reactor(gym.Env):
    """Hold the concentration at a set point, which changes once in each batch.

    It sees the concentration, the temperature and the set point, and sets the jacket's temperature.
    `transfer` is the jacket's heat transfer, as a share of a clean one's.
    """

    observation_space = gym.spaces.Box(np.float32([0, 250, 0]), np.float32([1, 500, 1]))
    action_space = gym.spaces.Box(*COOLANT, (1,))

    def __init__(self, transfer: float = 1.0) -> None:
        self._transfer = transfer

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        rng = self.np_random
        points = np.repeat(rng.uniform(0.85, 0.9, 2), STEPS // 2 + 1)
        first = np.array([rng.uniform(0.86, 0.9), rng.uniform(321, 325), points[0]])
        spaces = {"o_space": self.observation_space, "a_space": self.action_space}
        self._plant = make_env(
            {name: {"low": space.low, "high": space.high} for name, space in spaces.items()}
            | {"N": STEPS + 1, "tsim": MINUTES, "SP": {"Ca": list(points)}, "x0": first}
            | {"model": "cstr", "custom_model": cstr(UA=5e4 * self._transfer, int_method="casadi")}
            | {"normalise_a": False, "normalise_o": False, "r_scale": {"Ca": 1e3}}
        )
        return np.float32(self._plant.reset()[0]), {}

    def step(self, action: Any) -> Any:
        seen, reward, ended, _, _ = self._plant.step(action)
        info = {"too_hot": float(seen[1] > HOTTEST), "kelvin": seen[1]}
        return np.float32(seen), float(reward), False, ended, info


class PI:
    """Its gains gave the highest return in a grid search."""

    def __init__(self, gain: float = 250.0, integral_gain: float = 15.0) -> None:
        self._gain, self._integral_gain, self._integral = gain, integral_gain, 300.0

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        error = observation[0] - observation[2]
        self._integral = np.clip(self._integral + self._integral_gain * error, *COOLANT)
        return np.clip([self._integral + self._gain * error], *COOLANT)

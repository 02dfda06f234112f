"""One day of dispatch on Grid2Op, as a Gymnasium environment."""

import tomllib
import warnings
from pathlib import Path
from typing import Any

import grid2op
import gymnasium as gym
import numpy as np
from grid2op.Reward import EconomicReward
from lightsim2grid import LightSimBackend


class Dispatch(gym.Env):
    """Each number of the action is in [-1, 1], and all zeros does nothing.

    Every redispatchable generator has a wanted offset from its planned output. If the settings
    allow them, every renewable then has a share to curtail, and every battery a power to draw.
    """

    def __init__(self, settings: str = "grids/14_buses.toml") -> None:
        self._settings = tomllib.loads(Path(settings).read_text(encoding="utf-8-sig"))
        with warnings.catch_warnings(action="ignore"):  # Grid2Op warns of every test scenario
            self._grid = grid = grid2op.make(
                self._settings["grid"],
                test=True,  # the scenarios inside the package; without this, it downloads
                backend=LightSimBackend(),
                reward_class=EconomicReward,
            )
        parameters = grid.parameters
        parameters.LIMIT_INFEASIBLE_CURTAILMENT_STORAGE_ACTION = True
        grid.change_parameters(parameters)
        grid.deactivate_forecast()
        self._days = len(grid.chronics_handler.subpaths)
        self._generators = np.flatnonzero(grid.gen_redispatchable)
        self._renewables = np.flatnonzero(grid.gen_renewable & self._settings["curtail"])
        self._batteries = grid.n_storage if self._settings["storage"] else 0
        size = len(self._generators) + len(self._renewables) + self._batteries
        self.action_space = gym.spaces.Box(-1, 1, (size,))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset(seed=0)[0].shape)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        # Covey's evaluation seeds are consecutive, so as many episodes as days play each day once.
        day = int(self.np_random.integers(self._days)) if seed is None else seed % self._days
        chosen = {"time serie id": day, "max step": self._settings["steps_per_day"]}
        self._state = self._grid.reset(seed=seed, options=chosen)
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._state, reward, done, _ = self._grid.step(self._orders(action))
        # Grid2Op says `done` for both, but only a blackout is an end: the next day would follow.
        blackout = done and self._state.current_step < self._settings["steps_per_day"]
        return self._observation(), reward, blackout, done and not blackout, {"blackout": blackout}

    def close(self) -> None:
        self._grid.close()

    def _orders(self, action: np.ndarray) -> Any:
        grid, generators = self._grid, self._generators
        offset, curtail, storage = np.split(
            action, np.cumsum([len(generators), len(self._renewables)])
        )
        # Orders add up and soon become illegal, so order only the way to the wanted offset.
        wanted = offset * self._settings["largest_offset"] * grid.gen_pmax[generators]
        change = np.clip(
            wanted - self._state.target_dispatch[generators],
            -grid.gen_max_ramp_down[generators],
            grid.gen_max_ramp_up[generators],
        )
        orders: dict[str, Any] = {"redispatch": list(zip(generators, change, strict=True))}
        if len(curtail):
            orders["curtail"] = list(zip(self._renewables, 1 - curtail.clip(0, 1), strict=True))
        if len(storage):
            limit = np.where(storage > 0, grid.storage_max_p_absorb, grid.storage_max_p_prod)
            orders["set_storage"] = list(enumerate(storage * limit))
        return grid.action_space(orders)

    def _observation(self) -> np.ndarray:
        names = self._settings["observations"]
        if names == "all":
            return self._state.to_vect().astype(np.float32)
        return np.concatenate([getattr(self._state, name) for name in names], dtype=np.float32)

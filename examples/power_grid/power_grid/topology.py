"""Keeping Grid2Op's 5-bus grid alive for a week, by choosing how its substations are split."""

import warnings
from typing import Any

import grid2op
import gymnasium as gym
import numpy as np
from grid2op.Chronics import MultifolderWithCache
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from lightsim2grid import LightSimBackend

SCENARIOS = {"train": range(15), "held-out": range(15, 20)}
WEEK = 2016  # steps of five minutes, the length of a scenario
DANGER = 0.9  # of a line's thermal limit
LOWER_LIMITS = {0: 150, 1: 110}  # amperes, of two lines at the wind farm; Grid2Op has 600 and 220

Observation = dict[str, np.ndarray]


class Topology(gym.Env):
    """Action 0 does nothing, and each other one sets the buses of one substation.

    The policy is asked only while some line is in danger. Between its turns the grid runs by
    itself, and a line that has tripped is reconnected as soon as that is allowed. The reward is the
    share of the week that has passed since the last turn, so a return is the share survived.

    With `hours`, an episode is a random stretch of that length, which shows more crises in less
    time. Without `tight`, the lines have Grid2Op's own limits, and one fixed topology will do.
    """

    def __init__(
        self, scenarios: str = "train", hours: int | None = None, tight: bool = True
    ) -> None:
        cached = {"chronics_class": MultifolderWithCache} if hours else {}
        with warnings.catch_warnings(action="ignore"):  # Grid2Op warns of every test scenario
            self.grid = grid = grid2op.make(
                "rte_case5_example", test=True, backend=LightSimBackend(), **cached
            )
        if hours:  # episodes are short, so read every scenario once
            grid.chronics_handler.real_data.set_filter(lambda path: True)
            grid.chronics_handler.real_data.reset()
            grid.deactivate_forecast()
        limits, parameters = grid.get_thermal_limit(), grid.parameters
        if tight:
            limits[list(LOWER_LIMITS)] = list(LOWER_LIMITS.values())
        grid.set_thermal_limit(limits)
        parameters.NB_TIMESTEP_COOLDOWN_SUB = 1
        parameters.HARD_OVERFLOW_THRESHOLD = 10  # a line trips in its third step over the limit
        grid.change_parameters(parameters)
        self._scenarios, self._steps = SCENARIOS[scenarios], 12 * hours if hours else WEEK
        space = grid.action_space
        splits = [space({}), *space.get_all_unitary_topologies_set(space)]
        self._buses = np.array([split.set_bus for split in splits])
        self._substations = np.array([split.get_topological_impact()[1] for split in splits])
        self.state = grid.reset()
        self.action_space = Discrete(len(splits))
        self.observation_space = Dict(
            grid=Box(-np.inf, np.inf, self._observation()["grid"].shape),
            action_mask=MultiBinary(len(splits)),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, Any]:
        super().reset(seed=seed)
        # Evaluation's seeds are consecutive, so as many episodes as scenarios play each once.
        number = int(self.np_random.integers(2**31)) if seed is None else seed
        chosen = {"time serie id": self._scenarios[number % len(self._scenarios)]}
        if self._steps < WEEK:
            chosen["init ts"] = int(self.np_random.integers(1, WEEK - self._steps))
        self.state = self.grid.reset(seed=seed, options=chosen)
        self._survived = self._paid = 0
        self._blackout = False
        self._run_while_safe()
        return self._observation(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not self._is_over():
            self._advance(self.order(action))
        loading = float(self.state.rho.max())
        self._run_while_safe()
        reward, self._paid = (self._survived - self._paid) / WEEK, self._survived
        info = {"blackout": self._blackout, "loading": loading}
        return self._observation(), reward, self._blackout, self._survived == self._steps, info

    def close(self) -> None:
        self.grid.close()

    def order(self, action: int) -> Any:
        """Grid2Op's action. A split leaves open lines open, and doing nothing reconnects one."""
        state, space = self.state, self.grid.action_space
        if action:
            return space({"set_bus": np.where(state.topo_vect > 0, self._buses[action], 0)})
        ready = np.flatnonzero(~state.line_status & (state.time_before_cooldown_line == 0))
        return space({"set_line_status": [(int(ready[0]), 1)]} if len(ready) else {})

    def _legal(self) -> np.ndarray:
        """A substation must rest after a change, and a split must change something."""
        buses = self.state.topo_vect
        cooling = self._substations @ (self.state.time_before_cooldown_sub > 0)
        mask = ((self._buses > 0) & (buses > 0) & (self._buses != buses)).any(1) & ~cooling
        mask[0] = True
        return mask

    def _is_over(self) -> bool:
        return self._blackout or self._survived == self._steps

    def _advance(self, order: Any) -> None:
        self.state, _, done, _ = self.grid.step(order)
        self._blackout = done and self.state.current_step < self.state.max_step
        self._survived += not self._blackout

    def _run_while_safe(self) -> None:
        while not self._is_over() and self.state.rho.max() < DANGER:
            self._advance(self.order(0))

    def _observation(self) -> Observation:
        state = self.state
        parts = [state.rho, state.gen_p / 10, state.load_p / 10, state.topo_vect == 2]
        parts += [state.line_status, state.timestep_overflow / 2]
        return {
            "grid": np.concatenate(parts, dtype=np.float32),
            "action_mask": self._legal().astype(np.int8),
        }


def relief(info: dict[str, Any]) -> float:
    """A reward to train on: how far the turn left the worst line from danger, or a blackout."""
    return -2.0 if info["blackout"] else max(DANGER - info["loading"], -1.0)

"""Two simulators of other people's, each with its best rule, for judging.py.

They need: pip install --no-deps sumo-rl ev2gym; pip install eclipse-sumo libsumo traci pandas
networkx pandapower numba multicopula seaborn
"""

import contextlib
import importlib.util
import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np


def folder_of(package: str) -> Path:
    return Path(importlib.util.find_spec(package).origin).parent


def junction() -> gym.Env:
    """sumo-rl's cologne1, for one hour of its morning. A step pays minus the stopped cars."""
    os.environ.update(SUMO_HOME=str(folder_of("sumo")), LIBSUMO_AS_TRACI="1")
    from sumo_rl import SumoEnvironment

    files = folder_of("sumo_rl") / "nets" / "RESCO" / "cologne1" / "cologne1"
    return SumoEnvironment(
        f"{files}.net.xml",
        f"{files}.rou.xml",
        begin_time=25_200,
        num_seconds=3600,
        single_agent=True,
        reward_fn="queue",
        add_per_agent_info=False,
        sumo_warnings=False,
    )


def fullest_lanes(observation: np.ndarray, env: Any) -> int:
    """Green for the phase whose lanes hold the most stopped cars."""
    (signal,) = env.unwrapped.traffic_signals.values()
    lanes = signal.sumo.trafficlight.getControlledLanes(signal.id)
    stopped = {lane: signal.sumo.lane.getLastStepHaltingNumber(lane) for lane in lanes}
    served = (
        {lane for lane, light in zip(lanes, phase.state, strict=True) if light in "Gg"}
        for phase in signal.green_phases
    )
    return int(np.argmax([sum(map(stopped.get, each)) for each in served]))


class CarPark(gym.Wrapper):
    """ev2gym's 25 chargers at a workplace, for a day. A step pays its profit in euros.

    `unserved` is what the cars that leave lack, each as a share of the charge that it asked for.
    """

    def __init__(self) -> None:
        from ev2gym.models.ev2gym_env import EV2Gym
        from ev2gym.rl_agent.state import V2G_profit_max

        self._home = folder_of("ev2gym").parent  # its files are named from there
        with contextlib.chdir(self._home):
            config = "ev2gym/example_config_files/V2GProfitMax.yaml"
            env = EV2Gym(config, state_function=V2G_profit_max, reward_function=self._profit)
        super().__init__(env)

    def _profit(self, env: Any, profit: float, satisfactions: list[float], *_: Any) -> float:
        self._unserved = sum(1 - each for each in satisfactions)
        return profit

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        with contextlib.chdir(self._home):
            return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        return *self.env.step(np.array(action))[:4], {"unserved": self._unserved}


def at_once(observation: np.ndarray, env: Any) -> np.ndarray:
    return np.ones(env.action_space.shape)


RUNS: dict[str, dict[str, Any]] = {
    "junction": {"algorithm": "sac", "env": junction, "init_from": fullest_lanes, "steps": 200_000}
    | {"env_copies": 1, "minimize": "system_total_stopped:mean"},
    "car-park": {"algorithm": "sac", "env": CarPark, "init_from": at_once, "steps": 200_000}
    | {"limit": {"unserved": 0.2}},
}

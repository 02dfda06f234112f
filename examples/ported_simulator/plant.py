"""The environment around `server.py`. Each copy has a port, a child process and a folder.

covey train ppo plant.py:Plant --env-index number --max-episode-steps 50
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

SERVER = Path(__file__).resolve().with_name("server.py")


class Plant(gym.Env):
    """Keep a leaking tank half full."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(0, 0.2, (1,))

    def __init__(self, number: int, first_port: int = 23_000) -> None:
        Path("work", str(number)).mkdir(parents=True, exist_ok=True)
        os.chdir(Path("work", str(number)))
        command = [sys.executable, SERVER, str(first_port + number)]
        self.server = subprocess.Popen(command, stdout=subprocess.PIPE)
        if not self.server.stdout.readline():
            raise RuntimeError(f"The simulator could not listen on port {first_port + number}.")
        self.line = socket.create_connection(("127.0.0.1", first_port + number)).makefile("rw")

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self._ask(level=self.np_random.uniform()), {}

    def step(self, action: np.ndarray) -> Any:
        level = self._ask(inflow=float(action[0]))
        return level, -abs(level[0] - 0.5), False, False, {}

    def get_state(self) -> float:
        return json.loads(Path("state.json").read_text())

    def set_state(self, state: float) -> None:
        self._ask(level=state)

    def close(self) -> None:
        self.line.close()
        self.server.terminate()
        self.server.communicate()

    def _ask(self, **request: float) -> np.ndarray:
        print(json.dumps(request), file=self.line, flush=True)
        return np.float32([json.loads(self.line.readline())])

"""The rate at which an environment steps with random actions and no learner."""

import subprocess
import sys
import time

from covey.envs.sources.copies import SideEffects
from covey.envs.sources.factory import EnvFactory

SECONDS = 5


def rate(env: str, cores: list[int]) -> float:
    """What those cores give together, each stepping 8 copies in a process of its own."""
    commands = (["taskset", "--cpu-list", str(c), sys.executable, __file__, env] for c in cores)
    started = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    return sum(float(process.communicate()[0].splitlines()[-1]) for process in started)


def _over(result: tuple) -> bool:
    return any(all(flag.values()) if isinstance(flag, dict) else flag for flag in result[2:4])


if __name__ == "__main__":
    envs = [EnvFactory(sys.argv[1], side_effects=SideEffects(False))() for _ in range(8)]
    space = envs[0].action_space
    envs = [getattr(env.unwrapped, "parallel", env) for env in envs]
    actions = [space.sample() for _ in range(1000)]
    for env in envs:
        env.reset(seed=0)
    began, steps = time.monotonic(), 0
    while time.monotonic() - began < SECONDS:
        env = envs[steps % len(envs)]
        if _over(env.step(actions[steps % len(actions)])):
            env.reset()
        steps += 1
    print(steps / (time.monotonic() - began))

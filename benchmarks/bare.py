"""Step 8 copies of an environment with random actions and no learner, and print the rate."""

import sys
import time

import gymnasium as gym

SECONDS = 5

if __name__ == "__main__":
    envs = [gym.make(sys.argv[1], disable_env_checker=True) for _ in range(8)]
    actions = [envs[0].action_space.sample() for _ in range(1000)]
    for env in envs:
        env.reset(seed=0)
    began, steps = time.monotonic(), 0
    while time.monotonic() - began < SECONDS:
        env = envs[steps % len(envs)]
        if any(env.step(actions[steps % len(actions)])[2:4]):
            env.reset()
        steps += 1
    print(steps / (time.monotonic() - began))

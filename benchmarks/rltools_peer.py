"""Time RLtools' SAC or PPO, in its own environment, on a job as `peer.py` takes it."""

import json
import os
import sys
import time

import gymnasium as gym
import numpy as np

job = json.loads(sys.argv[1])
os.environ |= {"OPENBLAS_NUM_THREADS": str(job["threads"]), "MKL_NUM_THREADS": str(job["threads"])}
os.environ |= {} if job["blas"] == "MKL" else {"RL_TOOLS_DISABLE_MKL": "1"}

import rltools  # noqa: E402  it reads those variables


def make() -> gym.Env:
    """It takes only actions within ±1."""
    env = gym.make(job["env"], disable_env_checker=True)
    if (env.action_space.high == 1).all():
        return env
    scale, ones = env.action_space.high, np.ones_like(env.action_space.high)
    return gym.wrappers.TransformAction(env, lambda x: scale * x, gym.spaces.Box(-ones, ones))


settings = job["rltools"]
each = settings.get("N_ENVIRONMENTS", 1) * settings.get("ON_POLICY_RUNNER_STEPS_PER_ENV", 1)
warm, timed = (job[part] // each for part in ("warm_steps", "timed_steps"))
name = f"{job['env'].partition('-')[0]}_{job['blas']}"
module = getattr(rltools, job["algorithm"])(
    make, enable_evaluation=False, interface_name=name, STEP_LIMIT=warm + timed + 1, **settings
)
state = module.State(job["seed"])
for _ in range(warm):
    state.step()
began = time.monotonic()
for _ in range(timed):
    state.step()
print(json.dumps({"steps_per_second": timed * each / (time.monotonic() - began)}))

"""Train Stable-Baselines3 or SBX once and print one JSON object.

This runs in the peers' own environment. `compare.py` passes the job as a JSON argument:

    library, algorithm, env, seed, envs, normalize, atari, settings   what to train
    threads, subprocesses, changes (to the settings)                  how to run it
    warm_steps, timed_steps                                           measure throughput, or
    target, steps, eval_every, eval_episodes, time_limit              race to a score, or
    project, steps, episodes                                          MaskablePPO on the knapsack
"""

import importlib
import json
import os
import signal
import sys
import time
from typing import Any


class Stopwatch:
    """Seconds since start-up. Ctrl-Z stops it, so an hour-long race can give way to other work."""

    def __init__(self) -> None:
        self.origin = time.monotonic()
        signal.signal(signal.SIGTSTP, self._suspend)

    def _suspend(self, *_: object) -> None:
        before = time.monotonic()
        os.kill(os.getpid(), signal.SIGSTOP)
        self.origin += time.monotonic() - before

    def __call__(self) -> float:
        return time.monotonic() - self.origin


def build(job: dict[str, Any]) -> Any:
    import torch
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

    torch.set_num_threads(job["threads"])
    vector = SubprocVecEnv if job.get("subprocesses") else None
    arguments = {"env_id": job["env"], "n_envs": job["envs"], "seed": job["seed"]}
    env: Any
    if job.get("atari"):
        arguments["env_id"] = f"ale_py:{job['env']}"
        env = VecFrameStack(make_atari_env(**arguments, vec_env_cls=vector), 4)
    else:
        env = make_vec_env(**arguments, vec_env_cls=vector)
    if job.get("normalize"):
        env = VecNormalize(env)
    algorithm = getattr(importlib.import_module(job["library"]), job["algorithm"])
    settings = job["settings"] | job.get("changes", {})
    return algorithm(
        "CnnPolicy" if job.get("atari") else "MlpPolicy",
        env,
        seed=job["seed"],
        device="cpu",
        **settings,
    )


def throughput(job: dict[str, Any], clock: Stopwatch) -> dict[str, Any]:
    model = build(job)
    model.learn(job["warm_steps"])
    steps, start = model.num_timesteps, clock()
    model.learn(job["timed_steps"], reset_num_timesteps=False)
    return {"steps_per_second": (model.num_timesteps - steps) / (clock() - start)}


def race(job: dict[str, Any], clock: Stopwatch) -> dict[str, Any]:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

    model = build(job)
    # One environment for each episode, as Covey evaluates: the policy is called on a batch.
    test_env: Any = make_vec_env(job["env"], job["eval_episodes"], seed=job["seed"] + 10_000)
    if job.get("normalize"):
        test_env = VecNormalize(test_env, training=False, norm_reward=False)
    curve: list[dict[str, float]] = []

    def keep_going(*_: object) -> bool:
        if model.num_timesteps >= (len(curve) + 1) * job["eval_every"]:
            if job.get("normalize"):
                sync_envs_normalization(model.get_env(), test_env)
            score, _spread = evaluate_policy(model, test_env, job["eval_episodes"])
            curve.append({"step": model.num_timesteps, "time": clock(), "return": float(score)})
            print(curve[-1], file=sys.stderr, flush=True)
            if score >= job["target"]:
                return False
        return clock() < job["time_limit"]

    model.learn(job["steps"], callback=keep_going)
    return {
        "reached": bool(curve) and curve[-1]["return"] >= job["target"],
        "steps": model.num_timesteps,
        "seconds": clock(),
        "curve": curve,
    }


def masked(job: dict[str, Any], clock: Stopwatch) -> dict[str, Any]:
    import torch
    from sb3_contrib import MaskablePPO

    sys.path.insert(0, job["project"])
    env = importlib.import_module("knapsack").Knapsack()
    torch.set_num_threads(1)
    model = MaskablePPO("MultiInputPolicy", env, seed=job["seed"], device="cpu").learn(job["steps"])
    seconds, total = clock(), 0.0
    for seed in range(job["episodes"]):
        observation, over = env.reset(seed=seed)[0], False
        while not over:
            action, _ = model.predict(
                observation, action_masks=env.action_masks(), deterministic=True
            )
            observation, reward, over, *_ = env.step(int(action))
            total += reward
    return {"score": total / job["episodes"], "seconds": seconds}


if __name__ == "__main__":
    stopwatch, request = Stopwatch(), json.loads(sys.argv[1])
    measure = masked if "project" in request else race if "target" in request else throughput
    print(json.dumps(measure(request, stopwatch)))

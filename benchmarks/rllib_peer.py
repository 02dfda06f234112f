"""Measure RLlib's IMPALA once, and print one JSON object.

`compare.py` runs this in RLlib's own environment and in a network namespace with no route out,
since Ray would otherwise probe cloud metadata addresses. The job is a JSON argument.
"""

import json
import sys
import time

import ray
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

SECONDS = 15

if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    ray.init(num_cpus=job["runners"] + 1, include_dashboard=False)
    algorithm = (
        IMPALAConfig()
        .environment(job["env"])
        .env_runners(
            num_env_runners=job["runners"],
            num_envs_per_env_runner=job["envs"] // max(job["runners"], 1),
            rollout_fragment_length=job["batch_size"] // job["envs"],
        )
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=job["batch_size"])
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
        .reporting(min_time_s_per_iteration=5)
        .build_algo()
    )
    # Steps that were sampled, whether or not its learner kept up with them.
    marks: list[tuple[float, int]] = []
    while len(marks) < 3 or marks[-1][0] - marks[1][0] < SECONDS:
        steps = algorithm.train()["num_env_steps_sampled_lifetime"]
        marks.append((time.monotonic(), steps))
    algorithm.stop()
    ray.shutdown()
    (began, before), (ended, after) = marks[1], marks[-1]
    print(json.dumps({"steps_per_second": (after - before) / (ended - began)}))

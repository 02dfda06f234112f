"""Small runs, and ways to compare them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import covey
from covey.acting.actor import Actor
from covey.acting.compiled import CompiledPolicy
from covey.experience import Observation, Rollout
from covey.runs.config import parse_config
from covey.runs.folder import RunFolder
from covey.runs.metadata import Metadata
from covey.runs.run import latest_checkpoint
from covey.runs.settings import Call
from covey.system import storage
from covey.training.setup import set_up
from covey.training.warm_start import initial_state, with_source_defaults

TESTS = Path(__file__).parent
COVEY = [sys.executable, "-m", "covey"]
CHILD_ENV = os.environ | {"PYTHONPATH": str(TESTS)}

_REPLAY = {"envs": 4, "rollout_length": 8, "batch_size": 8, "hidden": [8]}
_REPLAY |= {"warmup_steps": 64, "replay_capacity": 200}
SMALL = {
    "ppo": {"envs": 4, "rollout_length": 16, "batch_size": 32, "epochs": 2, "hidden": [8]},
    "impala": {"envs": 4, "rollout_length": 8, "batch_size": 16, "hidden": [8]},
    "sac": _REPLAY,
    "td3": _REPLAY,
    "ddpg": _REPLAY,
    "dqn": _REPLAY | {"target_every": 40},
    "maddpg": _REPLAY | {"updates_per_step": 0.25},
    "mappo": {"envs": 4, "rollout_length": 16, "batch_size": 32, "epochs": 2, "hidden": [8]},
    "ippo": {"envs": 4, "rollout_length": 16, "batch_size": 32, "epochs": 2, "hidden": [8]},
    "qmix": _REPLAY | {"updates_per_step": 0.25, "target_every": 40},
    "apex": _REPLAY | {"target_every": 40},
}


def small(algorithm="ppo", **options):
    """Options for a run of a second or two. Runs that share shapes also share compilation."""
    return SMALL[algorithm] | {"actors": 2, "steps": 256, "eval_episodes": 1} | options


def train(env, out, algorithm="ppo", **options):
    options = {"workers": 0, "quiet": True} | small(algorithm, **options)
    return covey.train(algorithm, env, out=out, **options)


def started(env, algorithm="ppo", **options):
    """A small run's parts before its first step."""
    config = parse_config({"algorithm": algorithm, "env": env} | small(algorithm, **options))
    setup = set_up(with_source_defaults(config), Call(workers=0))
    return setup, initial_state(setup)


def collected(env, algorithm, **options):
    """A small run's first rollout of one environment, with its setup and its state."""
    setup, train_state = started(env, algorithm, **{"envs": 1, "actors": 1} | options)
    policy = CompiledPolicy(train_state.policies[0], setup.metadata.spaces.spec)
    actor = Actor(setup.worker_config, 0, [None] * setup.worker_config.envs)
    return actor.collect(policy, (0,)), setup, train_state


def resume(run, **options):
    return covey.resume(run, **{"workers": 0, "quiet": True} | options)


def start(*arguments, **popen):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": CHILD_ENV}
    return subprocess.Popen([*COVEY, *map(str, arguments)], **pipes | popen)


def start_training(env, out, algorithm="ppo", **options):
    config = Path(f"{out}.yaml")
    config.write_text(
        json.dumps({"algorithm": algorithm, "env": env} | small(algorithm, **options))
    )
    return start("train", "--config", config, "--out", out, "--json")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def records(run):
    """A run's metrics, without those that depend on the clock."""
    kept = covey.Run(Path(run), 0, 0, None).metrics
    return [{k: v for k, v in r.items() if k != "time" and "speed/" not in k} for r in kept]


def logged_step(run):
    return max((record["step"] for record in records(run)), default=0)


def stored(run):
    return latest_checkpoint(RunFolder(run))


def weights(run):
    """Every bit of the algorithm's state, optimiser and statistics included."""
    arrays = stored(run).arrays
    return {name: array.tobytes() for name, array in arrays.items() if name.startswith("state/")}


def state(run):
    checkpoint = stored(run)
    template, _ = Metadata.from_header(checkpoint.header).templates()
    return storage.filled("state", template, checkpoint.arrays)


def rollout_of(reward, last=(), terminal=(), observation=None, action=None):
    """One environment's rollout, with `last` and `terminal` as row numbers."""
    rows = np.arange(len(reward) + 1)[:, None]
    is_last = np.isin(rows, [*last, *terminal])
    return Rollout(
        observation=Observation(
            ("observation",),
            [rows[..., None].astype(np.float32) if observation is None else observation],
        ),
        action=np.zeros((len(reward), 1, 1), np.float32) if action is None else action,
        reward=np.array(reward, np.float32)[:, None],
        first=np.vstack([[True], is_last[:-1]]),
        last=is_last,
        terminal=np.isin(rows, terminal),
        extras={},
        env=np.zeros(1, np.int32),
    )

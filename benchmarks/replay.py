"""The replay buffer: its memory, its checkpoints, and prioritized sampling. Run nothing else."""

import time
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

import covey
from covey.buffers.replay import Replay
from covey.experience import OffPolicy, blank
from covey.runs import checkpoints
from covey.runs.config import parse_config
from covey.runs.settings import Call
from covey.spec import Continuous, Field, Spec
from covey.training.setup import set_up
from covey.training.warm_start import initial_state

import measuring

OBSERVATIONS, ACTIONS, ROWS = 3272, 108, 100_000


class Wide(gym.Env):
    """A large grid's shapes at no cost, which is the worst case for the checkpoints' share."""

    observation_space = gym.spaces.Box(0, 1, (OBSERVATIONS,))
    action_space = gym.spaces.Box(-1, 1, (ACTIONS,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action: Any) -> Any:
        return self.np_random.random(OBSERVATIONS, np.float32), 0.0, False, False, {}


def filled(observations: int, actions: int, rows: int, **options: Any) -> Replay:
    spec = Spec((Field((observations,), "float32"),), Continuous(actions, bounded=True))
    wanted = OffPolicy(rows, 512, 1, warmup_steps=0, n_step=3, gamma=0.99, lag=0, **options)
    replay, rollout = Replay(wanted, spec, 4, 1), blank(spec.seen, spec, 250, range(4))
    while replay.ring.end < rows:
        replay.add(rollout)
    return replay


def memory() -> dict[str, Any]:
    """How much the process grows when the ring is written to the end."""
    before = psutil.Process().memory_info().rss
    replay = filled(OBSERVATIONS, ACTIONS, ROWS)
    gigabytes = (psutil.Process().memory_info().rss - before) / 1e9
    return {"rows": replay.ring.capacity, "gigabytes": gigabytes}


def atari() -> dict[str, Any]:
    """The same for a million steps of 84×84 frames, stacked four deep and drawn by priority."""
    setup = set_up(
        parse_config({"algorithm": "apex", "env": "ALE/Pong-v5", "replay_capacity": 10**6}), Call()
    )
    before = psutil.Process().memory_info().rss
    train_state = initial_state(setup)
    rollout = setup.metadata.example(train_state.policies[0])
    for _ in range(10**6 // rollout.valid.size + 1):
        train_state.buffer.add(rollout)
    return {"gigabytes": (psutil.Process().memory_info().rss - before) / 1e9}


def checkpointing() -> dict[str, Any]:
    """A DDPG run that fills the ring and wraps around, with the default checkpoints."""
    write, seconds = checkpoints.write, []

    def timed(*arguments: Any) -> None:
        began = time.monotonic()
        write(*arguments)
        seconds.append(time.monotonic() - began)

    checkpoints.write = timed
    with measuring.scratch_run() as out:
        ddpg = covey.DDPG(replay_capacity=ROWS, batch_size=10)
        options = {"max_episode_steps": 288, "eval_episodes": 0, "quiet": True}
        run = covey.train(ddpg, Wide, steps=1.05 * ROWS, out=out, **options)
    return {"seconds": run.seconds, "checkpoints": seconds, "share": sum(seconds) / run.seconds}


def priorities() -> dict[str, Any]:
    """Milliseconds to draw 512 three-step transitions of Hopper's size and update them."""
    rng, sizes = np.random.default_rng(0), (100_000, 1_000_000)
    replays = {n: filled(11, 3, n, priority_exponent=0.6, importance_exponent=0.4) for n in sizes}
    found: dict[int, list[float]] = {size: [] for size in sizes}
    for size in [size for _ in range(10) for size in sizes for _ in range(100)]:
        errors, began = rng.exponential(size=512), time.perf_counter()
        ids, _ = replays[size].sample(rng, 1, 512)
        replays[size].prioritize(ids, errors)
        found[size].append(1000 * (time.perf_counter() - began))
    return {f"{size} rows": median(times) for size, times in found.items()}


if __name__ == "__main__":
    measures = {
        "memory": memory,
        "atari": atari,
        "checkpoints": checkpointing,
        "priorities": priorities,
    }
    measuring.run_chosen(__doc__, measures, "replay-")

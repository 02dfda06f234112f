"""Compile each algorithm's update, and a JAX environment's rollout, for an H100 that is not there.

It needs the extra `cuda`. This shows that XLA accepts the programs, and nothing of how they run.
"""

import functools
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import jax
import numpy as np
from jax.experimental import topologies

from covey.acting.scan import ScanCollector
from covey.algorithms import registry
from covey.algorithms.protocol import Progress
from covey.buffers.queue import Queue
from covey.training import self_play, update

import harness
import jax_games

DEVICE = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "cuda_compute_capability": "{major: 9}",
}
H100 = f"gpu_device_info {{{' '.join(f'{name}: {value}' for name, value in DEVICE.items())}}}"
H100 += ' platform_name: "CUDA" dnn_version_info {major: 9 minor: 10}'
(GPU,) = topologies.get_topology_desc("one", "cuda", target_config=H100, topology="1x1x1").devices


def there(tree: Any) -> Any:
    home = jax.NamedSharding(jax.sharding.Mesh([GPU], "one"), jax.P())
    shapes = jax.eval_shape(lambda x: x, tree)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=home), shapes)


def of_update(name: str, mapped_runs: int = 1) -> Any:
    kind = registry.find(name)
    env = "Pendulum-v1" if name in ("sac", "td3", "ddpg", "td3bc") else "CartPole-v1"
    like = {"bc": "ppo", "iql": "dqn", "td3bc": "td3"}.get(name, name)  # which need no dataset
    setup, state = harness.started(jax_games.Pair if kind.multi_agent else env, like, actors=None)
    algorithm, spec = setup.config.algorithm, setup.metadata.spaces.spec
    rollout, own, buffer = setup.metadata.example(state.policies[0]), state.algorithm, state.buffer
    if kind.offline:
        algorithm = kind(hidden=[8]).fitted(spec)
        own, buffer = algorithm.init(spec, np.random.default_rng(0)), Queue(algorithm.data())
    progress = Progress(np.float32(0), np.float32(0), np.bool_(False))
    work = there(update.Work(own, buffer.example(rollout), np.zeros(2, np.uint32), progress))
    functions = update.compiled(algorithm, threads=0, mapped_runs=mapped_runs)
    results = tuple(range(len(jax.tree.leaves(functions.steps.eval_shape(work)))))
    return functions.large_share.lower(update._Share(results, results[:1]), work)


def of_rollout() -> Any:
    setup, state = harness.started(jax_games.Nim, "ippo", actors=None, self_play=True)
    collector = ScanCollector(setup.worker_config, GPU)
    collector.request(0, self_play.acting(state))
    given = collector._players, collector._first(), np.zeros(2, np.uint32), None
    return collector._scans.collect.lower(*there(given))


if __name__ == "__main__":
    programs = {name: functools.partial(of_update, name) for name in registry.BUILT_IN}
    programs |= {"rollout": of_rollout, "mapped ppo": functools.partial(of_update, "ppo", 4)}
    for name, program in programs.items():
        began, lowered = time.monotonic(), program()
        kernels = len(re.findall(r"kind=k(?:Loop|Input|Custom)", lowered.compile().as_text()))
        assert kernels, f"{name} has no kernel"
        print(f"{name}: {kernels} kernels, in {time.monotonic() - began:.0f} s", flush=True)

"""The time that a team's algorithm takes to compile, against the size of the team."""

import functools
import multiprocessing
from typing import Any

import measuring


def compile_seconds(algorithm: str, agents: int) -> float:
    """The time in which JAX traces, lowers or compiles, during a short run in this process."""
    import jax

    import covey

    spans = []
    jax.monitoring.register_event_time_span_listener(lambda _, *span, **__: spans.append(span))
    small = {"envs": 2, "rollout_length": 8, "batch_size": 16, "steps": 64, "eval_episodes": 0}
    small |= {"warmup_steps": 16} if algorithm == "maddpg" else {}
    with measuring.scratch_run() as out:
        game = {"env": "mpe2.simple_spread_v4", "env_arg": {"N": agents}}
        covey.train(algorithm, **game, **small, workers=0, quiet=True, out=out)
    total = covered = 0.0
    for start, end in sorted(spans):  # they nest
        total += max(end - max(start, covered), 0)
        covered = max(covered, end)
    return total


def compiling(algorithm: str) -> dict[str, Any]:
    seconds = {}
    for agents in (3, 30):
        with multiprocessing.get_context("spawn").WorkerCollector(1) as fresh:
            seconds[agents] = fresh.apply(compile_seconds, (algorithm, agents))
    return {"seconds": seconds, "ratio": seconds[30] / seconds[3]}


if __name__ == "__main__":
    measures = {name: functools.partial(compiling, name) for name in ("maddpg", "mappo")}
    measuring.run_chosen(__doc__, measures, "teams-compile-")

"""Teams: MADDPG's rate against the bare environments', and compile time against team size."""

import functools
import multiprocessing
from statistics import median
from typing import Any

import bare
import compare
import measuring

REPEATS = 3


def against_bare() -> dict[str, Any]:
    work, ours, theirs = compare.THROUGHPUTS["maddpg-spread"], [], []
    for _ in range(REPEATS):
        ours.append(measuring.throughput(work.flags, work.job["warm_steps"], 30_000))
        theirs.append(bare.rate(work.job["env"], measuring.cores()))
    return {"covey": ours, "bare": theirs, "share": median(ours) / median(theirs)}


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
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            seconds[agents] = fresh.apply(compile_seconds, (algorithm, agents))
    return {"seconds": seconds, "ratio": seconds[30] / seconds[3]}


if __name__ == "__main__":
    measures = {f"compile-{n}": functools.partial(compiling, n) for n in ("maddpg", "mappo")}
    measuring.run_chosen(__doc__, {"bare": against_bare} | measures, "teams-")

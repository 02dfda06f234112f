"""The preset's cost, resumes of long runs, and many calls in a process."""

import gc
import json
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

import compare
import measuring


def preset() -> dict[str, Any]:
    """Steps a second of the sample-efficient preset, and of SAC with its paper's settings."""
    lines = {
        "preset": "sac Hopper-v5 --preset sample-efficient --warmup-steps 100 --log-every 32",
        "paper": compare.THROUGHPUTS["sac-hopper"].flags,
    }
    turns = [
        {name: measuring.throughput(line, 200, 2400) for name, line in lines.items()}
        for _ in range(3)
    ]
    ratio = statistics.median(turn["paper"] / turn["preset"] for turn in turns)
    return {"turns": turns, "time_ratio": ratio}


def endless() -> dict[str, Any]:
    """One episode of a million steps, with `get_state`, and then a resume for one round."""
    line = "train ppo stand_ins:Endless --envs 1 --rollout-length 2048 --epochs 1 --decay-steps 1e6"
    line += " --eval-episodes 0 --learner-threads 1 --quiet"
    with measuring.scratch_run() as directory:

        def covey(line: str, run: str) -> dict[str, Any]:
            result = measuring.covey(f"{line} {directory / run}", cwd=measuring.HERE)
            checkpoint = max((directory / run).glob("checkpoints/*"))
            content = checkpoint.read_bytes()
            return result | {
                "bytes": len(content),
                "arrays": content[8 + int.from_bytes(content[:8], "little") :],
            }

        steps = 489 * 2048  # the first whole round past a million
        with ThreadPoolExecutor(2) as pool:
            lines = [f"{line} --workers 0 --steps {n} --out" for n in (steps, steps + 1, 10_000)]
            long, twin, short = pool.map(covey, lines, ["run", "twin", "short"])
        resumed = covey(f"resume --quiet --steps {steps + 1}", "run")
    return {
        "steps": long["steps"],
        "resume_seconds": round(resumed["wall_seconds"], 2),
        "exact": resumed["arrays"] == twin["arrays"],
        "checkpoint_bytes": {"10k": short["bytes"], "1M": long["bytes"]},
    }


def long_metrics() -> dict[str, Any]:
    """A resume for one round, after a hundred records of metrics and after a million."""
    small = "--envs 2 --rollout-length 32 --hidden 16 --eval-episodes 1 --workers 0 --quiet"
    found = {}
    for count in (100, 1_000_000):
        with measuring.scratch_run() as run:
            measuring.covey(f"train ppo CartPole-v1 --steps 128 {small} --out {run}")
            path, filler = run / "metrics.jsonl", measuring.records(run)[-1] | {"step": 1}
            own = path.read_text()
            with path.open("w") as file:
                file.writelines([*[json.dumps(filler) + "\n"] * count, own])
            began, line = time.monotonic(), f"resume {run} --steps 256 --workers 0 --quiet"
            process = subprocess.Popen([*measuring.COVEY, *line.split()], env=measuring.ENVIRON)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            seconds = round(time.monotonic() - began, 2)
            found[str(count)] = {"seconds": seconds, "megabytes": usage.ru_maxrss >> 10}
    return found


def many_calls() -> dict[str, Any]:
    """200 runs in this process, each with another learning rate."""
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    import covey

    tiny = {"steps": 128, "envs": 4, "rollout_length": 32, "epochs": 1, "hidden": [8]}
    tiny |= {"workers": 0, "quiet": True, "eval_episodes": 1}
    process, found = psutil.Process(), {}
    for call in range(1, 201):
        with measuring.scratch_run() as out:
            covey.train("ppo", "Pendulum-v1", out=out, learning_rate=1e-3 + call * 1e-6, **tiny)
        if call in (1, 20, 50, 100, 150, 200):
            gc.collect()
            megabytes, maps = round(process.memory_info().rss / 1e6), process.memory_maps(False)
            found[str(call)] = {"megabytes": megabytes, "mappings": len(maps)}
    return found


if __name__ == "__main__":
    measures = preset, endless, long_metrics, many_calls
    measuring.run_chosen(__doc__, {each.__name__: each for each in measures})

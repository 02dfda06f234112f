"""Covey by itself: start-up, the gain from a second core, and memory. Run nothing else."""

import subprocess
import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

import bare
import measuring

REPEATS = 5


@contextmanager
def training(
    line: str, environ: dict[str, str] = measuring.ENVIRON
) -> Iterator[tuple[psutil.Popen, Path]]:
    with measuring.scratch_run() as run:
        command = [*measuring.COVEY, "train", *line.split(), "--quiet", "--out", str(run)]
        with psutil.Popen(command, env=environ) as process:
            try:
                yield process, run
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()


def wait_for_step(process: psutil.Popen, run: Path, step: int, poll: float) -> None:
    while not any(record["step"] >= step for record in measuring.records(run)):
        if process.poll() is not None:
            raise RuntimeError(f"the run ended before step {step}")
        time.sleep(poll)


def startup() -> dict[str, Any]:
    """From the start of the process: with nothing compiled beforehand, and in a later run."""

    def answer_help() -> None:
        subprocess.check_output([*measuring.COVEY, "--help"], env=measuring.ENVIRON)

    def first_update(environ: dict[str, str]) -> float:
        began = time.monotonic()
        with training("ppo Hopper-v5 --log-every 1", environ) as (process, run):
            wait_for_step(process, run, 1, poll=0.05)
            return time.monotonic() - began

    first_update(measuring.WARM)
    return {
        "help_seconds": median(timeit.repeat(answer_help, number=1, repeat=REPEATS)),
        "first_update_seconds": median(first_update(measuring.ENVIRON) for _ in range(REPEATS)),
        "later_run_seconds": median(first_update(measuring.WARM) for _ in range(REPEATS)),
    }


def cores() -> dict[str, Any]:
    """The default PPO on Hopper on one core and on two, beside the bare environments' gain."""
    available = measuring.cores()
    rates: dict[str, list[float]] = {
        f"{who} on {n}": [] for who in ("covey", "bare") for n in (1, 2)
    }
    for count in (1, 2) * REPEATS:
        pinned = ["taskset", "--cpu-list", ",".join(map(str, available[:count]))]
        rates[f"covey on {count}"].append(
            measuring.throughput("ppo Hopper-v5", 4000, 30_000, pinned)
        )
        rates[f"bare on {count}"].append(bare.rate("Hopper-v5", available[:count]))
    return rates | {
        f"{who} ratio": median(rates[f"{who} on 2"]) / median(rates[f"{who} on 1"])
        for who in ("covey", "bare")
    }


def memory() -> dict[str, Any]:
    """Resident megabytes and open files, of the learner and then of each worker."""
    found = {}
    with training("ppo Hopper-v5 --steps 1.1e6") as (process, run):
        for step in (100_000, 500_000, 1_000_000):
            wait_for_step(process, run, step, poll=1)
            family = [process, *process.children()]
            found[f"step {step}"] = [round(each.memory_info().rss / 1e6) for each in family]
            found[f"files at step {step}"] = [each.num_fds() for each in family]
    return found


if __name__ == "__main__":
    measuring.run_chosen(__doc__, {"startup": startup, "cores": cores, "memory": memory})

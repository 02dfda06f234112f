"""Clusters of network namespaces on this machine, and several seeds. Run nothing else, as root."""

import functools
import os
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Any, NamedTuple

import lab as labs
import measuring
from measuring import HERE

SLEEP, ACTORS, SECONDS = 0.02, 24, 15
SLEEPY = f"CartPole-v1 --wrapper stand_ins.py:slow --envs {ACTORS} --actors {ACTORS}"


class Cluster(NamedTuple):
    lab: labs.Lab
    head: labs.Machine
    address: str

    def join(self, cpus: int) -> labs.Machine:
        machine = self.lab.machine()
        machine.covey(f"cluster join {self.address} --cpus {cpus}")
        return machine

    @contextmanager
    def training(self, line: str, cwd: Path = HERE) -> Iterator["Training"]:
        with measuring.scratch_run() as run:
            line += f" --cluster {self.address} --eval-episodes 0 --log-every 1 --quiet --out {run}"
            process = self.head.begin(f"train {line}", cwd)
            yield Training(process, run)
            process.terminate()
            process.communicate()


class Training(NamedTuple):
    process: Popen[str]
    run: Path

    def progress(self) -> tuple[int, float]:
        """Wait for the next record, and give its step and time."""
        count = len(measuring.records(self.run))
        while len(records := measuring.records(self.run)) == count:
            if self.process.poll() is not None:
                raise RuntimeError(self.process.communicate()[1])
            time.sleep(0.2)
        return records[-1]["step"], records[-1]["time"]

    def rate(self, seconds: float = SECONDS) -> float:
        step, began = self.progress()
        time.sleep(seconds)
        later, ended = self.progress()
        return (later - step) / (ended - began)

    def seconds_to(self, wanted: float) -> float:
        """Until the end of the first round that reaches this rate."""
        began = time.monotonic()
        while self.rate(0) < wanted and time.monotonic() - began < 120:
            pass
        return time.monotonic() - began


@contextmanager
def cluster(cpus: int) -> Iterator[Cluster]:
    with labs.opened() as lab:
        head = lab.machine()
        yield Cluster(lab, head, head.covey(f"cluster start --cpus {cpus}")["address"])


def scaling(algorithm: str) -> dict[str, Any]:
    with cluster(ACTORS // 3) as nodes:
        for _ in range(2):
            nodes.join(ACTORS // 3)
        with nodes.training(f"{algorithm} {SLEEPY}") as training:
            training.seconds_to(0.7 * ACTORS / SLEEP)
            training.rate(8)  # Ape-X's warm-up, in which nothing is learned
            rate = training.rate()
    return {"steps_per_second": rate, "share_of_ideal": rate * SLEEP / ACTORS}


def evaluating() -> dict[str, Any]:
    """With 1000-step episodes and the default evaluation, over two periods of that."""
    line = f"impala Pendulum-v1 --max-episode-steps 1000 {SLEEPY.partition(' ')[2]}"
    with cluster(ACTORS // 3) as nodes, measuring.scratch_run() as run:
        for _ in range(2):
            nodes.join(ACTORS // 3)
        process = nodes.head.begin(
            f"train {line} --cluster {nodes.address} --log-every 1 --quiet --out {run}", HERE
        )
        while len(evaluated := measuring.curve(run)) < 3 and process.poll() is None:
            time.sleep(1)
        process.terminate()
        process.communicate()
    first, _, last = evaluated
    rate = (last["step"] - first["step"]) / (last["time"] - first["time"])
    return {"steps_per_second": rate, "share_of_ideal": rate * SLEEP / ACTORS}


def elasticity() -> dict[str, Any]:
    """Four actors on two workers. Seconds count from the `join` command, or from the fault."""
    found, half = {}, 2 / SLEEP
    with cluster(2) as nodes, nodes.training(f"impala {SLEEPY} --envs 4 --actors 4") as training:
        for fault in ("killed", "cut off", "hung"):
            training.rate(1)
            began, machine = time.monotonic(), nodes.join(2)
            training.seconds_to(1.5 * half)
            found.setdefault("joined", []).append(time.monotonic() - began)
            training.rate(2)
            began, (step, _) = time.monotonic(), training.progress()
            if fault == "cut off":
                machine.unplug()
            else:
                machine.signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            while training.progress()[0] < step + 4 * 4 * 32:  # past the rounds that were ready
                pass
            found[fault] = time.monotonic() - began
    return found


def overhead() -> dict[str, Any]:
    """PPO on Hopper, with as many workers through Ray as there are local ones."""
    count, line = len(os.sched_getaffinity(0)), "ppo Hopper-v5"
    local = measuring.throughput(line, 10_000, 80_000)
    with cluster(0) as nodes:
        nodes.join(count)
        with nodes.training(line) as training:
            training.rate(2)
            remote = training.rate()
    return {"local": local, "cluster": remote, "ratio": remote / local}


def ceiling() -> dict[str, Any]:
    """What one learner takes in from actors that cost nothing, with the defaults."""
    found = {}
    with cluster(0) as nodes:
        nodes.join(1)
        for algorithm, size in [("impala", 16), ("apex", 16), ("impala", 4096)]:
            line = f"{algorithm} stand_ins.py:canned --env-arg size={size} --steps 1e9"
            with nodes.training(line) as training:
                training.rate(3)
                rate = training.rate(8)
            found[f"{algorithm}, {size} floats"] = {"rows": rate, "bytes": rate * 4 * size}
    return found


def grid() -> dict[str, Any]:
    line = "--config 118_buses.yaml --envs 11 --actors 11 --ship grids --eval-episodes 0"
    with cluster(6) as nodes, measuring.scratch_run() as run:
        nodes.join(5)
        line = f"train {line} --cluster {nodes.address} --out {run}"
        result = nodes.head.covey(line, HERE.parent / "examples/power_grid")
    return {key: result[key] for key in ("steps", "seconds")}


def seeds() -> dict[str, Any]:
    """Four seeds side by side, against their own settings in turn on one core."""
    with measuring.scratch_run() as directory:
        out = shlex.quote(str(directory))
        together = measuring.covey(
            f"train ppo CartPole-v1 --steps 1e5 --seeds 4 --quiet --out {out}"
        )
        one_core, in_turn, equal = ["taskset", "-c", str(min(os.sched_getaffinity(0)))], 0.0, []
        for seed in range(4):
            line = f"train --config {out}/seed-{seed}/config.yaml --quiet --out {out}/solo-{seed}"
            in_turn += measuring.covey(line, one_core)["wall_seconds"]
            pair = [directory / f"{name}-{seed}/best.safetensors" for name in ("seed", "solo")]
            equal.append(pair[0].read_bytes() == pair[1].read_bytes())
    seconds = together["wall_seconds"]
    return {"together": seconds, "in_turn": in_turn, "ratio": in_turn / seconds, "equal": equal}


if __name__ == "__main__":
    measures = {name: functools.partial(scaling, name) for name in ("impala", "apex")}
    others = {
        each.__name__: each for each in (evaluating, elasticity, overhead, ceiling, grid, seeds)
    }
    measuring.run_chosen(__doc__, measures | others, "cluster-")

"""Kill small runs of every algorithm at random, and compare each with its undisturbed twin."""

import json
import random
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import safetensors.numpy
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import measuring

KILLS, STEPS = 100, 6000
VICTIMS = ("learner", "worker", "checkpoint", "worker", "start-up")

_ALL = {"envs": 4, "actors": 2, "rollout_length": 16, "hidden": [16], "learner_threads": 1}
_ALL |= {"checkpoint_every": 128, "log_every": 1, "eval_every": 1000, "eval_episodes": 2}
_REPLAY = {"batch_size": 16, "warmup_steps": 200, "replay_capacity": 1000}
_TEAM = {"env": "mpe2.simple_push_v3"}
RUNS: dict[str, dict[str, Any]] = {
    "ppo": {"env": "Pendulum-v1", "batch_size": 32, "epochs": 2},
    "impala": {"env": "CartPole-v1", "batch_size": 32, "recurrent": True},
    "sac": {"env": "Pendulum-v1"} | _REPLAY,
    "td3": {"env": "Pendulum-v1", "normalize_observations": True} | _REPLAY,
    "ddpg": {"env": "Pendulum-v1", "prioritized": True} | _REPLAY,
    "dqn": {"env": "CartPole-v1", "frame_stack": 2} | _REPLAY,
    "apex": {"env": "CartPole-v1"} | _REPLAY,
    "maddpg": _TEAM | _REPLAY,
    "mappo": _TEAM | {"batch_size": 32, "epochs": 2},
}


def campaign(algorithm: str, kills: int, steps: int, directory: Path) -> Counter[str]:
    """Raises if anything was lost or left behind. Gives the kills by their kind."""
    rng, config, run = random.Random(algorithm), directory / "settings.yaml", directory / "run"
    config.write_text(json.dumps({"algorithm": algorithm, "steps": steps} | _ALL | RUNS[algorithm]))
    shared_memory, seen, done = set(Path("/dev/shm").iterdir()), set(), Counter[str]()

    def start(out: Path, workers: int) -> psutil.Popen:
        begun = (out / "config.yaml").exists()
        line = ["resume", out] if begun else ["train", "--config", config, "--out", out]
        command = [*measuring.COVEY, *map(str, line), f"--workers={workers}", "--quiet"]
        return psutil.Popen(command, stderr=subprocess.PIPE, text=True)

    def finish(process: psutil.Popen) -> None:
        _, err = process.communicate()
        assert process.returncode == 0, err

    def wait_until(condition: Callable[[], object], pause: float = 0.005) -> None:
        while not condition():
            assert process.poll() is None, f"it ended before its kill: {process.communicate()[1]}"
            time.sleep(pause)

    def half_written() -> bool:
        return any(run.glob("*/*.partial"))

    finish(start(directory / "twin", 0))
    process = start(run, 2)
    for index, step in enumerate(sorted(rng.sample(range(steps * 2 // 3), kills))):
        victim = VICTIMS[index % len(VICTIMS)]
        if victim == "start-up":
            seen |= _kill(process)
            done["learner"] += 1
            process = start(run, 2)
            time.sleep(rng.uniform(0.5, 3))
        else:
            # A record later than this moment shows that the process is training.
            written = run / "metrics.jsonl"
            wait_until(lambda step=step: _step(run) > step)
            size = written.stat().st_size
            wait_until(lambda: written.stat().st_size > size)  # noqa: B023
            time.sleep(rng.uniform(0, 0.02))
        if victim == "worker":
            seen |= set(workers := process.children())
            rng.choice(workers).kill()
        else:
            if victim == "checkpoint":
                wait_until(half_written, pause=0)
            seen |= _kill(process)
            victim = "learner" if victim == "checkpoint" and not half_written() else victim
            process = start(run, rng.choice([1, 2]))
        done[victim] += 1
    finish(process)

    assert _outcome(run) == _outcome(directory / "twin")
    assert not any(run.rglob("*.partial"))
    assert not [each for each in psutil.wait_procs(seen, 10)[1] if each.status() != "zombie"]
    assert set(Path("/dev/shm").iterdir()) <= shared_memory
    return done


def _kill(process: psutil.Popen) -> set[psutil.Process]:
    """Gives the workers that it leaves."""
    process.suspend()
    workers = set(process.children(recursive=True))
    process.kill()
    process.wait()
    process.stderr.close()
    return workers


def _step(run: Path) -> int:
    return max((record["step"] for record in measuring.records(run)), default=-1)


def _outcome(run: Path) -> tuple[Any, ...]:
    """All that must be equal: the state, the best policy, the metrics and the events."""
    arrays = safetensors.numpy.load_file(max(run.glob("checkpoints/*.safetensors")))
    records = [
        {key: value for key, value in record.items() if not key.startswith(("time", "speed/"))}
        for record in measuring.records(run)
    ]
    board = EventAccumulator(str(run), size_guidance={"tensors": 0}).Reload()
    shown = [event.step for event in board.Tensors("train/return")]
    assert shown == [record["step"] for record in records if "train/return" in record]
    state = {name: array.tobytes() for name, array in arrays.items()}
    return state, (run / "best.safetensors").read_bytes(), records


def main() -> None:
    names = measuring.parser_for(__doc__, RUNS).parse_args().only

    def one(algorithm: str) -> Counter[str]:
        with measuring.scratch_run() as directory:
            done = campaign(algorithm, KILLS // len(RUNS), STEPS, directory)
        print(f"{algorithm}: the same after {dict(done)}", flush=True)
        return done

    with ThreadPoolExecutor(len(measuring.cores())) as pool:
        found = dict(zip(names, pool.map(one, names), strict=True))
    measuring.store("faults", found | {"total": sum(found.values(), Counter())})


if __name__ == "__main__":
    main()

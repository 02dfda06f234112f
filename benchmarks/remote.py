"""Simulators in other processes, and policies as C.

`safety` needs SAFETY_PYTHON, a Python with safety-gymnasium; `sumo` what simulators.py names; and
`c` needs g++, gcc-arm-none-eabi, and RLTOOLS_PYTHON, a Python with rltools.
"""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import jax
import numpy as np
import psutil

import covey

import measuring

EXAMPLES = measuring.HERE.parent / "examples"
ROOM = "fmu:room.fmu --env-arg observe=temperature --env-arg step_size=600 --env-arg duration=6000"
ROOM += f" --env-arg 'outside=[270, 285]' --reward {EXAMPLES}/fmu/room.py:comfort"


def sh(line: str) -> str:
    return subprocess.check_output(shlex.split(line), text=True)


@contextmanager
def with_tank() -> Iterator[None]:
    with measuring.scratch_run() as folder, chdir(folder):
        sh(f"cc -O2 {EXAMPLES}/other_languages/tank.c -o tank -lm")
        yield


def are_alike(*runs: str) -> bool:
    first, *others = (jax.tree.leaves(covey.load(run, "latest")._network) for run in runs)
    return all(np.array_equal(a, b) for own in others for a, b in zip(first, own, strict=True))


def begun(line: str, **options: Any) -> subprocess.Popen[bytes]:
    command = [*measuring.COVEY, *shlex.split(line)]
    return subprocess.Popen(command, env=measuring.ENVIRON, stdout=subprocess.DEVNULL, **options)


def twins() -> dict[str, Any]:
    common = "--steps 6e4 --actors 2 --quiet --checkpoint-every 4000 --out"
    with with_tank():
        twin = f"{EXAMPLES}/other_languages/tank.py:Tank"
        measuring.covey(f"train ppo {twin} --workers 0 {common} twin")
        measuring.covey(f"train ppo exec:./tank --workers 0 {common} one")
        process = begun(f"train ppo exec:./tank --workers 2 {common} killed")
        while (step := max([0, *(x["step"] for x in measuring.records(Path("killed")))])) < 2e4:
            time.sleep(0.01)
        process.kill()
        process.wait()
        measuring.covey("resume killed --workers 2 --quiet")
        return {"killed_at": step, "same_weights": are_alike("twin", "one", "killed")}


def rate() -> dict[str, Any]:
    def bare(count: int = 100_000) -> float:
        """A Python loop that only writes a line and reads one."""
        with subprocess.Popen("./tank", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tank:
            tank.stdout.readline()
            began = time.perf_counter()
            for _ in range(count):
                os.write(tank.stdin.fileno(), b'{"action": [0.1]}\n')
                tank.stdout.readline()
            return count / (time.perf_counter() - began)

    with with_tank():
        turns = [(bare(), measuring.throughput("ppo exec:./tank", 20_000, 150_000)) for _ in "123"]
    trips, steps = map(median, zip(*turns, strict=True))
    return {"round_trips": round(trips), "steps": round(steps), "share": round(steps / trips, 2)}


def safety() -> dict[str, Any]:
    line = f"safety_gymnasium:SafetyHopperVelocity-v1 --env-python {os.environ['SAFETY_PYTHON']}"
    return _outside(f"ppo {line} --limit cost=25 --steps 1.5e5", 10)


def sumo() -> dict[str, Any]:
    """Copies are isolated with no flag."""
    return _outside(f"ppo {measuring.HERE}/simulators.py:junction --envs 2 --steps 1e4", 2)


def _outside(line: str, episodes: int) -> dict[str, Any]:
    with measuring.scratch_run() as run:
        found = measuring.covey(f"train {line} --eval-episodes 2 --quiet --out {run}")
        judged = measuring.covey(f"eval {run} --episodes {episodes} --against random")
        return {
            "seconds": round(found["wall_seconds"]),
            "isolated": "isolate: true" in (run / "config.yaml").read_text(),
            **{key: judged.get(key) for key in ("mean", "limits")},
            "random": judged["against"]["mean"],
        }


def fmu() -> dict[str, Any]:
    """Episodes have 10 steps, and one step in 5,000 ends the model's process."""
    line = f"train ppo {ROOM} --envs 2 --actors 1 --workers 0 --steps 5e4 --eval-episodes 0"
    with measuring.scratch_run() as folder, chdir(folder):
        sh(f"{sys.executable} {EXAMPLES}/fmu/room.py")
        measuring.covey(f"{line} --quiet --out calm")
        with Path("log").open("w") as log:
            process = begun(f"{line} --env-arg crashes=2e-4 --out rough", stderr=log)
        own, held = psutil.Process(process.pid), []
        while process.poll() is None:
            try:
                every = [own, *own.children(recursive=True)]
                megabytes = sum(x.memory_info().rss for x in every) / 1e6
                if measuring.records(Path("rough")):
                    held.append([megabytes, sum(x.num_fds() for x in every), len(every)])
            except psutil.Error:
                pass
            time.sleep(0.1)
        first, *_, last = (np.median(x, 0).round().tolist() for x in np.array_split(held, 4))
        said = Path("log").read_text()
        assert not process.returncode, said
        return {
            "restarts": said.count("is restarted after"),
            "megabytes_files_processes": {"first_quarter": first, "last_quarter": last},
            "same_weights": are_alike("calm", "rough"),
        }


_TIMED = """
#include <chrono>
#include <cstdio>
int main() {
    float x[3] = {0.3f, 0.5f, 0.1f}, y[1];
    auto began = std::chrono::steady_clock::now();
    for (int i = 0; i < 300000; i++) { policy_act(x, y); x[2] = y[0] + i % 7 * 0.1f; }
    std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    printf("%f %f", taken.count() / 0.3, x[2]);
}
"""
_THEIR_TRAINING = """
import gymnasium as gym, pathlib, rltools
def make():
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)
    env.reset(seed=0)
    return env
state = rltools.SAC(make, enable_evaluation=False, STEP_LIMIT=300).State(0)
while not state.step(): pass
pathlib.Path("checkpoint.h").write_text(state.export_policy())
headers = pathlib.Path(rltools.__file__).parent / "external/rl_tools/include"
pathlib.Path("include").symlink_to(headers)
"""
_THEIR_CALL = """
#include <rl_tools/operations/cpu.h>
#include <rl_tools/nn/layers/dense/operations_generic.h>
#include <rl_tools/nn/layers/sample_and_squash/operations_generic.h>
#include <rl_tools/nn_models/mlp/operations_generic.h>
#include <rl_tools/nn_models/sequential/operations_generic.h>
#include "checkpoint.h"
namespace rlt = rl_tools;
using Model = decltype(policy::module);
rlt::devices::DefaultCPU device;
rlt::devices::DefaultCPU::SPEC::RANDOM::ENGINE<> rng;
Model::Buffer<false> buffer;
rlt::Tensor<rlt::tensor::Specification<float, size_t, Model::INPUT_SHAPE, false>> input;
rlt::Tensor<rlt::tensor::Specification<float, size_t, Model::OUTPUT_SHAPE, false>> output;
void policy_act(const float *x, float *y) {
    for (int i = 0; i < 3; i++) rlt::set(device, input, x[i], 0, 0, i);
    rlt::evaluate(device, policy::module, input, output, buffer, rng, rlt::Mode<rlt::mode::Evaluation<>>{});
    y[0] = rlt::get(device, output, 0, 0, 0);
}
"""  # noqa: E501


def c() -> dict[str, Any]:
    """Microseconds of a call of SAC's actor for Pendulum, with two ReLU layers of 64."""
    with measuring.scratch_run() as folder, chdir(folder):
        measuring.covey("train sac Pendulum-v1 --hidden 64 64 --steps 2000 --quiet --out run")
        measuring.covey("export run --c policy.c")
        subprocess.run([os.environ["RLTOOLS_PYTHON"], "-c", _THEIR_TRAINING], check=True)
        Path("ours.cpp").write_text(f'#include "policy.h"{_TIMED}')
        Path("theirs.cpp").write_text(_THEIR_CALL + _TIMED)
        found: dict[str, Any] = {}
        for flags in ("-O2", "-O3 -march=native -ffast-math"):
            sh(f"cc -std=c99 {flags} -c policy.c")
            sh(f"g++ {flags} ours.cpp policy.o -o covey")
            sh(f"g++ -std=c++17 {flags} -Iinclude theirs.cpp -o rltools")
            turns = [
                [float(sh(f"./{x}").split()[0]) for x in ("covey", "rltools")] for _ in "12345"
            ]
            found[flags] = dict(
                zip(("covey", "rltools"), np.median(turns, 0).round(2).tolist(), strict=True)
            )
        board = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -Os -fstack-usage"
        sh(f"arm-none-eabi-gcc -std=c99 -Wall -Wextra -Werror {board} -c policy.c")
        flash = int(sh("arm-none-eabi-size policy.o").splitlines()[1].split()[0])
        stack = sum(int(x.split()[1]) for x in Path("policy.su").read_text().splitlines())
        return found | {"cortex_m4_bytes": {"flash": flash, "stack": stack}}


if __name__ == "__main__":
    works = {each.__name__: each for each in (twins, rate, safety, sumo, fmu, c)}
    measuring.run_chosen(__doc__, works, "remote-")

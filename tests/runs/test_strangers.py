"""Absurd sizes and lying headers, in a process that could not allocate what they ask for."""

import json
import subprocess
import sys

import pytest

from covey.system import storage

import harness

PROGRAM = """
import json, pickle, resource, sys
from covey.cli.main import main

resource.setrlimit(resource.RLIMIT_AS, (6_000_000_000,) * 2)
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("it unpickled"))
for line in json.load(sys.stdin):
    assert main(line.split()) == 2, line
"""
LIES = {
    "The stored array policy/": lambda header: header["hyperparameters"].update(hidden=[99]),
    "those layers have over": lambda header: header["hyperparameters"].update(hidden=[16384] * 32),
    "A space of": lambda header: header["spaces"]["observation"].update(shape=[10**6, 10**6]),
    "header is damaged": lambda header: header.pop("spaces"),
}
SIZES = {
    "A round of": "train ppo CartPole-v1 --envs 16384 --rollout-length 1e6",
    "A replay buffer of": "train dqn CartPole-v1 --replay-capacity 3e8",
}


@pytest.mark.slow
def test_they_are_refused_under_a_memory_cap():
    run, lines = harness.train("CartPole-v1", "run"), list(SIZES.values())
    for number, lie in enumerate(LIES.values()):
        arrays, header, _ = storage.read(run.path / "best.safetensors")
        lie(header)
        storage.write(path := run.path / f"{number}.safetensors", arrays, header)
        lines.append(f"export {path} --onnx policy.onnx")
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, input=json.dumps(lines), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert [message for message in [*SIZES, *LIES] if message not in done.stderr] == []

"""Containers, terminals, signals and GPUs that are not as on a developer's machine."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import covey
from covey.cluster import nodes, switches
from covey.system import memory
from covey.training.resources import Processor

import harness
import probes

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("own", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        ("0::/", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/docker/a",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_control_groups_limit_bounds_the_free_memory(own, folder, names, monkeypatch, tmp_path):
    Path("own").write_text(f"7:cpu:/\n{own}\n")
    Path(folder, "step").mkdir(parents=True)
    Path(folder, "step/memory.max").write_text("max\n")
    Path(folder, names[0]).write_text("5000\n")
    Path(folder, names[1]).write_text("3000\n")
    Path(folder, "memory.stat").write_text(f"anon 2500\n{names[2]} 500\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.free_bytes() == 2500


def test_the_default_actors_follow_a_quota_of_cpus(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib takes it as it takes a container's quota
    assert harness.started("CartPole-v1", actors=None)[0].worker_config.actors == 1


@pytest.mark.parametrize("side", ["observation_space", "action_space"])
def test_one_hots_and_noise_count_against_the_memory(side, monkeypatch):
    huge = type("Huge", (probes.Periodic,), {side: probes.Discrete(10**6)})
    monkeypatch.setattr(memory, "free_bytes", lambda: 10**8)
    with pytest.raises(covey.UsageError, match="A round of 68 rows needs 0.3 GB"):
        harness.started(huge)


@slow
def test_training_goes_on_when_nobody_reads_its_output():
    options = {"env_arg": {"fault": "print", "at": 9}, "workers": 1, "eval_every": 64}
    process = harness.start_training("probes:Troubled", "run", **options)
    process.stdout.close()
    process.stderr.close()
    assert process.wait(120) == 0
    assert harness.stored("run").header["step"] >= 256
    closed = ["sh", "-c", '"$@" >&- 2>&-', "-", *harness.COVEY, "eval", "run", "--json"]
    assert subprocess.run(closed, env=harness.CHILD_ENV).returncode == 0


@slow
def test_ctrl_c_works_during_the_imports_even_in_a_background_job():
    def ignore():
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    process = harness.start("train", "ppo", "CartPole-v1", "--out", "run", preexec_fn=ignore)
    maps = Path(f"/proc/{process.pid}/maps")
    harness.wait_until(lambda: "numpy" in maps.read_text())
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60) == ("", "")
    assert (process.returncode, Path("run").exists()) == (130, False)


BUSY_GPU = """
import json, sys
from jax._src import xla_bridge

def busy():
    raise RuntimeError("CUDA_ERROR_DEVICE_UNAVAILABLE")

xla_bridge.register_backend_factory("busy", busy, priority=500, fail_quietly=False)
import covey, harness

run = harness.train("CartPole-v1", "run", device="cpu")
print(json.dumps([run.steps, covey.load(run).step]))
harness.train("CartPole-v1", "other", device="gpu")
"""


@slow
@pytest.mark.parametrize("platforms", ["", "busy"])
def test_a_gpu_that_cannot_start_leaves_the_cpu_usable(platforms):
    environ = harness.CHILD_ENV | {"JAX_PLATFORMS": platforms}
    ended = subprocess.run(
        [sys.executable, "-c", BUSY_GPU], env=environ, capture_output=True, text=True
    )
    steps, loaded = json.loads(ended.stdout)
    assert steps == loaded >= 256
    assert "could not start it" in ended.stderr.splitlines()[-1]
    assert "DEVICE_UNAVAILABLE" in ended.stderr.splitlines()[-1]


@pytest.mark.parametrize(("visible", "given"), [("", ["0", "1"]), ("5,3", ["5", "3"])])
def test_each_run_of_a_sweep_gets_one_of_the_visible_gpus(visible, given, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    each = Processor(("one", "other"), cpu_threads=0).for_each_run
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in each] == given
    assert {variables["XLA_PYTHON_CLIENT_PREALLOCATE"] for variables in each} == {"false"}


def test_a_cluster_without_tokens_is_asked_for_none(monkeypatch, tmp_path):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "absent"))
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.setattr(sys, "platform", "darwin")
    found = switches.for_ray()
    assert (found["RAY_AUTH_MODE"], found["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]) == ("disabled", "1")
    assert "RAY_AUTH_TOKEN_PATH" not in found


def test_a_nodes_sockets_get_a_short_path(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/var/folders/zz/zyxvpxvq6csfxvn_n0000000000000/T")
    assert nodes._homes()[0] == "/tmp"
    monkeypatch.setenv("RAY_TMPDIR", "/scratch")
    assert nodes._homes()[0] == "/scratch"


@slow
def test_a_node_is_known_after_the_clock_has_been_stepped_and_a_stranger_is_not(tmp_path):
    waiting = [sys.executable, "-c", "import time; time.sleep(99)", f"--temp-dir={tmp_path}"]
    with psutil.Popen(waiting) as process:
        node = nodes.Node("head:1", str(tmp_path), process.pid, process.create_time() - 3600, "")
        harness.wait_until(lambda: node.process)
        assert node._replace(pid=os.getpid()).process is None
        node.stop()
        assert process.wait(10) == -signal.SIGTERM


def test_a_worker_that_ray_kills_for_memory_counts_as_a_crash():
    exceptions = pytest.importorskip("ray.exceptions")
    from covey.cluster.relay import ending_by_ray

    assert "memory" in ending_by_ray(exceptions.OutOfMemoryError("Task was killed"))
    assert ending_by_ray(exceptions.ActorDiedError()) is None

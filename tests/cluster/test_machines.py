"""Real Ray nodes, each in a network namespace that cannot see the project's folder."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import harness
import lab as labs

pytestmark = pytest.mark.slow

PROJECT = {
    ".gitignore": "*.so\n",
    "gains.csv": "0.5,2.0\n",
    "drag.c": "double drag(double x) { return 0.9 * x; }\n",
    "sim/__init__.py": "",
    "sim/parts/__init__.py": "",
    "sim/parts/gains.py": "GAINS = [float(x) for x in open('gains.csv').read().split(',')]\n",
    "envs.py": """
import ctypes, os, socket, time
import gymnasium as gym
from sim.parts.gains import GAINS

drag = ctypes.CDLL("./drag.so").drag
drag.argtypes, drag.restype = [ctypes.c_double], ctypes.c_double


class Swing(gym.Wrapper):
    '''In the folder `board`, it signs in with its machine's home and obeys the flags there.'''

    def __init__(self, board):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=20))
        self.board = board

    def step(self, action):
        open(f"{self.board}/at-{os.path.basename(os.environ['HOME'])}", "w").close()
        time.sleep(0.05 * os.path.exists(f"{self.board}/slow"))
        if os.path.exists(f"{self.board}/raise") and not os.path.exists("drag.c"):  # on a node
            raise ValueError("the solver did not converge")
        observation, reward, *rest = self.env.step(GAINS[0] * action)
        return observation, GAINS[1] * drag(reward), *rest
""",
    "data/plant.csv": "1\n",
}
SHIP = "--ship '*.so' --ship gains.csv"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    pytest.importorskip("ray")
    if (obstacle := labs.obstacle()) is not None:
        (pytest.fail if os.environ.get("COVEY_TEST_CLUSTER") else pytest.skip)(obstacle)
    root = tmp_path_factory.mktemp("project")
    for name, text in PROJECT.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    subprocess.run(["cc", "-shared", "-o", "drag.so", "drag.c"], cwd=root, check=True)
    return root


def cluster_in(lab, project, tracer=()):
    """A head without CPUs, and a laptop that has the project."""
    head = lab.machine(project)
    started = labs.finished(
        head.start([*tracer, *labs.COVEY, "cluster", "start", "--cpus=0", "--json"])
    )

    def join(cpus=1, **environ):
        machine = lab.machine(project)
        machine.environ |= environ
        machine.covey(f"{started['join'].removeprefix('covey')} --cpus {cpus}")
        return machine

    return SimpleNamespace(
        lab=lab, head=head, laptop=lab.machine(), join=join, address=started["address"]
    )


@pytest.fixture(scope="module")
def steady(project):
    """A cluster that no test harms. Its head's connections are recorded."""
    with labs.opened() as lab:
        trace = lab.directory / "connections"
        strace = ["strace", "-DDD", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", trace]
        # strace outlives the command, so it must not hold the pipe that is read to its end.
        strace = ["sh", "-c", '"$@" >out 2>&1; cat out', "-", *strace]
        cluster = cluster_in(lab, project, strace if shutil.which("strace") else ())
        cluster.node, cluster.trace = cluster.join(), trace
        yield cluster


@pytest.fixture
def doomed(project):
    with labs.opened() as lab:
        yield cluster_in(lab, project)


@pytest.fixture
def board(tmp_path):
    (tmp_path / "board").mkdir()
    return tmp_path / "board"


@pytest.fixture
def train(project, board, tmp_path):
    """Begins a small run from a machine, on its cluster or inline."""

    def begin(cluster, out, flags=None, **options):
        settings = {"algorithm": "impala", "env": "envs.py:Swing", "env_arg": {"board": str(board)}}
        settings |= harness.small("impala", learner_threads=1, **options)
        (config := tmp_path / f"{out}.yaml").write_text(json.dumps(settings))
        flags = flags or f"--cluster {cluster.address} {SHIP}"
        line = f"train --config {config} --out {tmp_path / out} {flags}"
        return cluster.laptop.begin(line, project)

    return begin


def wait_for_work_on(machine, board, process):
    mark = board / f"at-{machine.home.name}"
    mark.unlink(missing_ok=True)
    harness.wait_until(lambda: mark.exists() or process.poll() is not None)
    assert mark.exists(), process.communicate()[1]


def refusal(process):
    _, err = process.communicate(timeout=60)
    assert process.returncode == 2, err
    assert "Traceback" not in err
    return err


def test_a_project_trains_on_another_node_as_it_does_inline(steady, train, board):
    result = labs.finished(train(steady, "far"))
    assert (board / f"at-{steady.node.home.name}").exists()
    assert "Shipped 6 files" in result["stderr"]
    harness.wait_until(lambda: not steady.laptop.pids())
    labs.finished(train(steady, "near", "--workers 0"))
    assert harness.weights("far") == harness.weights("near")
    assert harness.records("far") == harness.records("near")


def test_a_run_shows_in_the_status_hides_the_token_and_ends_with_its_driver(steady, train, board):
    (board / "slow").touch()
    process = train(steady, "run", steps=10**6)
    wait_for_work_on(steady.node, board, process)
    status = steady.head.covey("cluster status")
    assert [(n["role"], n["cpus"]) for n in status["nodes"]][:2] == [("head", 0), ("worker", 1)]
    assert status["nodes"][1]["running"] == {f"impala on envs.py:Swing ({Path.cwd()}/run)": 1}

    token = steady.head.token.read_text()
    pids = [pid for machine in steady.lab.machines for pid in machine.pids()]
    assert not any(token in " ".join(psutil.Process(pid).cmdline()) for pid in pids)
    search = [
        "grep",
        "-rlsF",
        "--devices=skip",
        "--file",
        steady.head.token,
        steady.lab.directory,
        ".",
    ]
    holders = subprocess.run(search, capture_output=True, text=True).stdout.split()
    assert {Path(path).name for path in holders} == {"auth_token"}

    def workers():
        listed = psutil.process_iter(["pid", "cmdline"])
        ours = {p.pid for p in listed if "covey.acting.worker" in (p.info["cmdline"] or ())}
        return ours.intersection(steady.node.pids())

    assert len(workers()) == 1
    process.kill()
    harness.wait_until(lambda: not steady.laptop.pids() and not workers(), 30)


def test_a_remote_exception_has_the_users_traceback_and_the_node(steady, train, board):
    (board / "raise").touch()
    _, err = (process := train(steady, "run")).communicate()
    assert process.returncode == 1
    assert f"On {steady.node.ip}" in err
    assert re.search(r'envs.py", line \d+, in step\n.*\n.*ValueError: the solver did not', err)


def test_a_wrong_token_or_address_is_refused(steady, project):
    stranger = steady.lab.machine()
    join = f"cluster join {steady.address}"
    train = f"train ppo CartPole-v1 --out run --cluster {steady.address}"
    stranger.token.write_text("0" * 64)
    assert "refused the token" in refusal(stranger.begin(join))
    assert "refused the token" in refusal(stranger.begin(train))
    stranger.token.unlink()
    assert "has no token" in refusal(stranger.begin(join))
    assert "No cluster answers" in refusal(stranger.begin(f"cluster join {steady.head.ip}:7000"))
    assert not (stranger.home / "run").exists()
    assert not stranger.pids()


def test_connect_ships_for_a_users_own_actors(steady, project):
    script = f"""
import json, os, covey
with covey.cluster.connect({steady.address!r}, ship=["gains.csv"]):
    import ray

    @ray.remote(num_cpus=0, resources={{"node:{steady.head.ip}": 0.01}})
    def read():
        from sim.parts.gains import GAINS
        return {{"gains": GAINS, "home": os.environ["HOME"]}}

    print(json.dumps(ray.get(read.remote())))
"""
    found = labs.finished(steady.laptop.start([sys.executable, "-c", script], project))
    assert (found["gains"], found["home"]) == ([0.5, 2.0], str(steady.head.home))


def test_the_pages_command_and_program_run(steady, project, board, tmp_path):
    page = (harness.TESTS.parent / "docs/cluster.md").read_text()
    page = page.replace("10.0.0.1:6379", steady.address).replace("envs.py:Plant", "envs.py:Swing")
    line = re.search(r"laptop\$ covey (.*)", page)[1].replace("32", "2")
    line += f" {SHIP} --env-arg board={board} --steps 100 --eval-episodes 0 --out {tmp_path}/run"
    assert "Shipped 7 files" in steady.laptop.covey(line, project)["stderr"]
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1] + "print('{}')"
    labs.finished(steady.laptop.start([sys.executable, "-c", program], project))


def test_the_head_contacts_nothing_but_its_cluster_and_stop_ends_one_node(steady):
    assert steady.node.covey("cluster stop")["stopped"]
    harness.wait_until(lambda: not steady.node.pids(), 5)
    assert steady.head.covey("cluster status")["cpus"] == 0
    steady.head.covey("cluster stop")
    harness.wait_until(lambda: not steady.head.pids(), 5)
    if not steady.trace.exists():
        pytest.skip("strace is not installed")
    targets = re.findall(
        r'port=htons\((\d+)\).*?"(?:::ffff:)?([\d.:a-f]+)"', steady.trace.read_text()
    )
    assert ("6379", steady.head.ip) in targets
    # Port 53 is a lookup of a route or a name. Reports and metadata would go to 80 or 443.
    ours = (labs.SUBNET, "127.", "::1")
    assert {(port, ip) for port, ip in targets if port != "53" and not ip.startswith(ours)} == set()


def test_nodes_come_and_go_and_the_head_dies_without_changing_the_weights(
    doomed, train, board, project, tmp_path
):
    (board / "slow").touch()
    options = {"steps": 3000, "log_every": 1, "eval_every": 500}
    process = train(doomed, "run", **options)
    while "Waiting for a free CPU" not in (line := process.stderr.readline()):
        assert line
    first = doomed.join()
    wait_for_work_on(first, board, process)
    second = doomed.join()
    wait_for_work_on(second, board, process)
    first.signal()
    third = doomed.join()
    wait_for_work_on(third, board, process)
    second.unplug()
    step = harness.logged_step("run")
    harness.wait_until(lambda: harness.logged_step("run") > step + 100)
    (board / "slow").unlink()
    assert labs.finished(process)["stderr"].count("Lost the node") == 2

    (board / "slow").touch()
    resume = f"resume {tmp_path / 'run'} --steps 4000"
    process = doomed.laptop.begin(f"{resume} --cluster {doomed.address}", project)
    harness.wait_until(lambda: harness.logged_step("run") > 3050)
    doomed.head.signal()
    _, err = process.communicate(timeout=90)
    assert (process.returncode, "Lost the connection" in err) == (1, True), err
    assert harness.stored("run").header["step"] > 3050
    (board / "slow").unlink()
    doomed.laptop.covey(f"{resume} --workers 0", project)
    labs.finished(
        train(doomed, "calm", "--workers 0", **options | {"steps": 4000, "decay_steps": 3000})
    )
    assert harness.weights("run") == harness.weights("calm")


def test_seeds_come_home_from_a_cluster_even_when_their_node_dies(doomed, train, board, project):
    first = doomed.join()
    (board / "slow").touch()
    process = train(doomed, "all", seeds=2, steps=600, checkpoint_every=30, log_every=1)
    harness.wait_until(lambda: harness.logged_step("all/seed-0") > 50)
    first.signal()
    (board / "slow").unlink()
    doomed.join()
    assert [run["steps"] >= 600 for run in labs.finished(process)["runs"]] == [True, True]
    here = Path.cwd()
    doomed.laptop.covey(
        f"train --config {here}/all/seed-0/config.yaml --out {here}/solo --workers 0", project
    )
    assert harness.weights("all/seed-0") == harness.weights("solo")
    assert harness.records("all/seed-0") == harness.records("solo")


def test_another_version_on_a_node_is_named(doomed, train, tmp_path):
    (record := tmp_path / "site/optax-0.0.1.dist-info/METADATA").parent.mkdir(parents=True)
    record.write_text("Name: optax\nVersion: 0.0.1\n")
    node = doomed.join(PYTHONPATH=str(tmp_path / "site"))
    err = refusal(train(doomed, "run"))
    assert re.search(rf"On {node.ip}.*optax is 0.0.1 there, and \d\S+ here", err)

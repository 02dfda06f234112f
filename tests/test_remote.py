"""Simulators in other processes."""

import json
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.envs.probing import faults
from covey.envs.remote import far_side, listening, protocol, simulator
from covey.envs.sources.factory import EnvFactory
from covey.results.judging import inspection
from covey.results.settings import InspectSettings

import harness
import probes

pytestmark = pytest.mark.slow

EXAMPLES = harness.TESTS.parent / "examples"
TWIN = f"{EXAMPLES}/other_languages/tank.py:Tank"
FEW = {"envs": 2, "steps": 400}
GREETING = {"covey": 1, "observation_space": {"box": {"low": [0, None], "high": [1, None]}}}
GREETING |= {"action_space": {"discrete": 3}}

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(inspection, "EPISODES", 3)


def program(*lines):
    """It greets, and then runs those lines of Python."""
    reply = {"observation": [0, 0], "reward": 0, "terminated": False, "truncated": False}
    first = ["import os", f"REPLY = {json.dumps(reply).encode()!r} + b'\\n'"]
    greet = f"print({json.dumps(GREETING)!r}, flush=True)"
    Path("own.py").write_text("\n".join([*first, greet, *lines]))
    return f"exec:{shlex.quote(sys.executable)} own.py"


@needs_compiler
def test_a_program_in_c_trains_to_the_weights_of_its_twin_on_any_workers_and_after_a_stop():
    subprocess.run(["cc", EXAMPLES / "other_languages/tank.c", "-o", "tank", "-lm"], check=True)
    options = FEW | {"env_arg": {"leak": 0.15}, "decay_steps": 400}
    harness.train(TWIN, "twin", **options)
    harness.train("exec:./tank", "own", **options | {"steps": 150})
    harness.resume("own", steps=400, workers=2)
    assert harness.weights("own") == harness.weights("twin")
    found = covey.evaluate("own", episodes=2, against="random", limit={"spilled": 1})
    assert found.returns == covey.evaluate("twin", episodes=2).returns
    assert inspection.inspect("exec:./tank", InspectSettings())["restore"] == "state"
    assert not [x for x in psutil.Process().children(True) if x.name() == "tank"]


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_a_program_in_javascript_has_a_mask():
    found = inspection.inspect(f"exec:node {EXAMPLES}/other_languages/lift.js", InspectSettings())
    assert (found["action_mask"], found["repeatable"], found["warnings"]) == ("info", True, [])


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (
            ["input()", "print('warming up')", "print('{observation: [0, 0]}')"],
            r"not JSON[\s\S]*warming up",
        ),
        (
            ["input()", "print('{\"observation\": [0]}')"],
            r"seed 1. The observation has shape \(1,\)",
        ),
        (["input()", "print('{\"reward\": 1}')"], 'lacks "observation"'),
        (["input()", 'print(\'{"error": "No licence."}\')'], "No licence"),
        (["import sys", "sys.exit('Out of memory.')"], r"ended with status 1[\s\S]*Out of memory"),
        (
            ["print('thinking', flush=True)", "input()", "input()"],
            r"no message for 1 s[\s\S]*thinking",
        ),
        (["while input(): os.write(1, REPLY * 2)"], "not asked for"),
        (
            ["import os, time", "os.fork() and os._exit(3)", "time.sleep(99)"],
            "ended with status 3",
        ),
        (["import sys", "while 1: sys.stdout.write('x' * 99999)"], "line of over 16,000,000 bytes"),
    ],
)
def test_a_program_that_misbehaves_is_named_with_its_last_output(lines, words, monkeypatch):
    monkeypatch.setattr(simulator, "_PATIENCE", 1.0 if "no message" in words else 30)
    monkeypatch.setattr(simulator, "_TIMES", 0)
    with pytest.raises(covey.CoveyError, match=words):
        harness.started(program(*lines))


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("exec:no-such-program -x", {}, "No such file or directory: no-such-program"),
        ("exec:", {}, "needs a command"),
        ("listen:0.0.0.0:5555", {}, "needs a token"),
        ("listen:many", {}, "listen:PORT"),
        ("CartPole-v1", {"env_python": "/no/python"}, "cannot be started"),
        ("nowhere:Env", {"env_python": sys.executable}, "No module named 'nowhere'"),
        ("teams:Nim", {"isolate": True}, "parallel PettingZoo"),
        ("fmu:plant.fmu", {}, "needs a reward"),
        ("ALE/Pong-v5", {"isolate": True}, "Leave out --isolate"),
    ],
)
def test_what_cannot_be_started_is_refused(env, options, words):
    with pytest.raises(covey.UsageError, match=words):
        harness.started(env, **options)


_WORDS = "box low high shape dtype dict tuple discrete multi_discrete multi_binary n sequence graph"
_KEYS = st.sampled_from([*_WORDS.split(), "nodes"])
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda each: st.lists(each, max_size=3) | st.dictionaries(_KEYS, each, min_size=1, max_size=3),
    max_leaves=8,
)


@given(
    st.lists(
        st.binary(max_size=30) | _JSON.map(lambda x: json.dumps({"covey": x}).encode() + b"\n")
    ),
    _JSON,
)
def test_the_reader_gives_a_message_or_a_clear_error_for_anything(chunks, value):
    left = [*filter(None, chunks), b"\n" + b'{"covey":' * 5000 + b"\n", b""]
    line = protocol.Line("It", None, lambda size: left.pop(0), print)
    line.logged = lambda text: None
    with pytest.raises(covey.CoveyError):  # noqa: PT012
        while True:
            assert isinstance(line.receive(), dict)
    for kind in ("box", "discrete", "multi_discrete", "multi_binary", "dict", "tuple", "graph"):
        for data in ({kind: value}, {"box": {"low": value, "high": 1}}):
            try:
                protocol.reader(protocol.space_from(data))(value)
            except covey.UsageError as error:
                assert "is no space" in str(error)  # noqa: PT017


def test_values_cross_to_another_python_unchanged():
    value = {3: (np.float32(0.1), np.arange(6, dtype=">i2").reshape(2, 3)), "$array": [b"\0", {2}]}
    found = json.loads(json.dumps(far_side.encoded(value)), object_hook=far_side.decoded)
    assert repr(found) == repr(value)


def serve(port, stays, token="secret"):
    """The tank as a simulator that connects, and drops out after so many messages."""
    env = EnvFactory(TWIN)()
    box = {"observation_space": {"box": {"low": [0], "high": [2]}}}
    box |= {"action_space": {"box": {"low": [0], "high": [0.2]}}}
    for count in stays:
        with socket.create_connection(("127.0.0.1", port)) as link, link.makefile("rw") as line:
            print(json.dumps({"covey": 1, "token": token} | box), file=line, flush=True)
            for _, asked in zip(range(count), map(json.loads, line), strict=False):
                if "close" in asked:
                    return
                step = "action" in asked
                own = (
                    env.step(np.float32(asked["action"]))
                    if step
                    else env.reset(seed=asked["reset"]["seed"])
                )
                reply = dict(
                    zip(
                        ["observation", "reward", "terminated", "truncated"][: 4 if step else 1],
                        own,
                        strict=False,
                    )
                )
                print(json.dumps(reply, default=np.ndarray.tolist), file=line, flush=True)


def test_a_simulator_that_drops_out_and_returns_does_not_cost_the_run(monkeypatch, caplog):
    monkeypatch.setenv(listening.TOKEN, "secret")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    board = listening.switchboard(f"listen:{port}")
    with socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b'POST / HTTP/1.1\n{"covey": 1, "token": "secret"}\n')
        guests = [([1], "guess"), ([10**6],), ([450, 10**6],)]
        threads = [threading.Thread(target=serve, args=(port, *x), daemon=True) for x in guests]
        for each in threads:
            each.start()
            each.join(0.2)
        harness.train(f"listen:{port}", "own", **FEW | {"steps": 1200}, restore="replay")
    board.close()
    harness.train(TWIN, "twin", **FEW | {"steps": 1200})
    assert harness.weights("own") == harness.weights("twin")
    assert "secret" not in caplog.text
    for words in ("is no message", "token is missing or wrong", "is restarted after"):
        assert words in caplog.text


OLD = """
import numpy as np

class Box:
    low, high, dtype = np.zeros(1, "f"), np.ones(1, "f") * 9, np.dtype("f")

class Discrete:
    n = 2

class Env:
    observation_space, action_space = Box(), Discrete()

    def seed(self, seed):
        self.first = seed % 5

    def reset(self):
        print("It talks.")
        self.t = 0
        return np.float32([self.first])

    def step(self, action):
        self.t += 1
        info = {"TimeLimit.truncated": not action}
        return np.float32([self.t]), action, self.t == 2 + action, info

    def close(self):
        pass
"""


def test_another_python_may_have_the_old_interface_and_no_gymnasium():
    Path("old.py").write_text(OLD)
    with EnvFactory("old.py:Env", python=sys.executable)() as env:
        assert env.reset(seed=13)[0] == [3]
        assert [env.step(0)[2:4] for _ in "12"] == [(False, False), (False, True)]
        env.reset(seed=0)
        assert [env.step(1)[2:4] for _ in "123"][-1] == (True, False)


def test_the_wrapper_for_the_old_interface_goes_inside_gymnasiums_own():
    class Old(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(2)

        def reset(self):
            return 1

        def step(self, action):
            return action, 1.0, False, {}

    run = harness.train(Old, "run", wrapper="covey.parts:old_gym", max_episode_steps=4)
    assert covey.evaluate(run).mean == 4


@pytest.mark.parametrize(
    ("env", "algorithm", "options"),
    [
        ("simulators:Saved", "ppo", {}),
        ("single.py:Team", "mappo", {}),
        ("sets:Heaviest", "ppo", {"act_on": "observation", "entity_layers": 1}),
    ],
)
def test_isolated_copies_give_the_same_weights(env, algorithm, options):
    options |= {"envs": 2, "actors": 1, "decay_steps": 128}
    Path("single.py").write_text(OWN)
    harness.train(env, "here", algorithm, **options, steps=128)
    harness.train(env, "apart", algorithm, **options, steps=64, isolate=True)
    harness.resume("apart", steps=128)
    assert harness.weights("apart") == harness.weights("here")


OWN = """
import gymnasium as gym
import numpy as np
import teams

class Single(gym.Env):
    observation_space, action_space, alive = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3), []

    def __init__(self, leak=0.5):
        assert not self.alive
        self.alive.append(self)

    def reset(self, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        assert action
        return np.float32([0]), 1, False, False, {}

    def action_masks(self):
        return np.array([False, True, True])

    def close(self):
        self.alive.clear()

def limited():
    return gym.wrappers.TimeLimit(Single(), 4)

class Twice(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)

class Team(teams.Shifts):
    state_space = gym.spaces.Box(0, 9, (2,))

    def state(self):
        return np.float32([len(self.agents), 7])

    def action_masks(self):
        return {x: np.arange(self.action_space(x).n) > 0 for x in self.agents}
"""


def test_what_allows_one_copy_in_a_process_is_isolated_with_its_mask_and_its_limit():
    Path("single.py").write_text(OWN)
    run = harness.train("single.py:limited", "run", envs=2, steps=1, max_episode_steps=10)
    assert "isolate: true" in Path("run/config.yaml").read_text()
    assert covey.evaluate(run, episodes=1).mean == 10
    assert covey.evaluate(run, episodes=1, wrapper="single.py:Twice").mean == 5
    varied = EnvFactory("single.py:Single", isolate=True).varying({"leak": "0:1"}, 3)
    assert [x["leak"] for x in varied.variants] == [0, 0.5, 1]


FRAGILE = """
import os, pathlib, gymnasium as gym, numpy as np

class Env(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1e9, (1,), "d"), gym.spaces.Discrete(2)

    def __init__(self, at):
        self.at = at

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.array([1e5]), {}

    def step(self, action):
        self.t += 1
        if self.t == self.at and not (mark := pathlib.Path("crashed")).exists():
            mark.touch()
            os.kill(os.getpid(), 9)
        return np.array([1e5 + 10 * self.t]), action, False, self.t == 9, {}
"""


@pytest.mark.parametrize("at", [1, 3])
def test_a_crash_in_the_first_trial_changes_nothing(at):
    Path("fragile.py").write_text(FRAGILE)
    setup, _ = harness.started("fragile.py:Env", isolate=True, env_arg={"at": at})
    assert (Path("crashed").exists(), setup.config.origins) == (True, {})


def test_copies_that_hang_each_other_are_isolated(monkeypatch):
    monkeypatch.setattr(faults, "_SECONDS_BESIDE_ANOTHER", 0.2)
    world = {}

    class Waiting(probes.Constant):
        def reset(self, **options):
            world["owner"] = self
            return super().reset(**options)

        def step(self, action):
            while world["owner"] is not self:
                pass
            return super().step(action)

    assert harness.started(Waiting, envs=2, max_episode_steps=5)[0].config.isolate


@needs_compiler
@pytest.mark.parametrize("version", [2, 3])
def test_an_fmu_that_crashes_trains_to_the_weights_of_one_that_does_not(version, caplog):
    pytest.importorskip("fmpy")
    covey.system.imports.resolve(f"{EXAMPLES}/fmu/room.py:build")("room.fmu", version)
    settings = {"observe": "temperature", "step_size": 600, "duration": 6000, "outside": [270, 285]}
    if version == 2:
        found = inspection.inspect("fmu:room.fmu", InspectSettings(env_arg=settings))
        assert (found["units"], found["restore"]) == ({"temperature": "K", "power": "W"}, "state")
        assert "Box(0.0, 4000.0" in found["action_space"]
        with pytest.raises(covey.UsageError, match="Did you mean outside"):
            inspection.inspect("fmu:room.fmu", InspectSettings(env_arg=settings | {"outsde": 1}))
    options = {"reward": f"{EXAMPLES}/fmu/room.py:comfort", "envs": 1, "actors": 1, "steps": 200}
    run = harness.train("fmu:room.fmu", "calm", **options, env_arg=settings)
    assert -80 < run.eval_return < 0
    with pytest.raises(covey.UsageError, match="needs a reward"):
        covey.evaluate("random", "fmu:room.fmu", env_arg=settings)
    with pytest.raises(covey.UsageError, match="--env-arg reward_function"):
        harness.resume("calm", steps=300, reward=options["reward"])

    def crash(record, run):
        for child in psutil.Process().children() if record["step"] % 200 > 100 else ():
            if "far_side" in " ".join(child.cmdline()):
                child.kill()

    harness.train(
        "fmu:room.fmu", "rough", **options, env_arg=settings, callback=crash, log_every=100
    )
    assert "is restarted after" in caplog.text
    assert harness.weights("rough") == harness.weights("calm")

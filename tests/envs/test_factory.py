import sys
from pathlib import Path

import pytest

import covey
from covey.envs.probing.probe import probe
from covey.envs.remote import simulator
from covey.envs.sources.factory import EnvFactory
from covey.system import imports

import probes

SOURCE = """
import gymnasium as gym
import probes

class Mine(probes.Constant):
    pass

def make(reward=7.0):
    return Mine(reward)

gym.register("{id}-v0", Mine)
"""


def write(path, id_):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(SOURCE.format(id=id_))


def test_every_way_of_naming_an_environment():
    write("a_package/envs.py", "InPackage")
    write("with space/loose.py", "InFile")
    for name in [
        "a_package.envs:InPackage-v0",
        "a_package.envs:make",
        "a_package.envs:Mine",
        "with space/loose.py:Mine",
        "with space/loose.py:InFile-v0",
    ]:
        assert type(EnvFactory(name)().unwrapped).__name__ == "Mine"
    assert EnvFactory("CartPole-v1")().spec.id == "CartPole-v1"


def test_files_of_the_same_name_stay_apart_and_keep_their_paths():
    write("one/envs.py", "One")
    write("two/envs.py", "Two")
    one, two = imports.resolve("one/envs.py:Mine"), imports.resolve("two/envs.py:Mine")
    assert one is not two
    assert imports.name_of(two) == "two/envs.py:Mine"


@pytest.mark.parametrize("source", ["ProbeCounting-v0", "probes:Counting", probes.Counting])
def test_arguments_limit_and_wrappers_apply(source):
    factory = EnvFactory(source, {"length": 9}, 2, ("probes:halved", probes.halved))
    env = factory()
    env.reset(seed=0)
    assert [env.step(0)[1:4] for _ in range(2)] == [(0.25, False, False), (0.5, False, True)]
    assert probe(factory).episode_limit == 2


class NotGymnasium:
    def step(self, action):
        return 0, 0, False, {}


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("cartpol-v1", {}, "Did you mean CartPole-v1"),
        ("Hopper", {}, "Did you mean Hopper-v5"),
        ("probes:Countin", {}, "Did you mean Counting"),
        ("no_such_module:Env", {}, "no module no_such_module"),
        ("absent.py:Env", {}, "no file .*absent.py"),
        ("absent.py", {}, "absent.py:MyEnv"),
        ("probes:Counting", {"lenth": 3}, "no argument lenth. Did you mean length"),
        ("Pendulum-v1", {"gravity": 3}, "no argument gravity"),
        (lambda size: None, {}, "size.*--env-arg"),
        ("probes:Wordy", {}, "Text"),
        ("probes:OldStep", {}, "(?s)four values.*terminated, truncated"),
        ("ProbeOld-v0", {}, "(?s)four values.*terminated, truncated"),
        (NotGymnasium, {}, "subclass gymnasium.Env"),
    ],
)
def test_a_mistake_is_refused_with_its_cure(source, arguments, message):
    with pytest.raises(covey.UsageError, match=message):
        probe(EnvFactory(source, arguments))


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [
        ("Hopper-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("mpe2.simple_push_v3", "mpe2", "mpe"),
    ],
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, name, package, extra):
    class Absent:
        def find_spec(self, wanted, *_):
            if wanted == package:
                raise ModuleNotFoundError(name=package)

    for module in list(sys.modules):
        if module.startswith((package, f"gymnasium.envs.{extra}")):
            monkeypatch.delitem(sys.modules, module)
    monkeypatch.setattr(sys, "meta_path", [Absent(), *sys.meta_path])
    with pytest.raises(covey.UsageError, match=rf'pip install "covey\[{extra}\]"'):
        EnvFactory(name)()


def test_an_exception_in_the_users_module_shows_its_own_traceback():
    Path("broken.py").write_text("import gymnasium\nimport not_installed_anywhere\n")
    with pytest.raises(covey.RunError, match=r'(?s)broken.py", line 2.*not_installed_anywhere'):
        EnvFactory("broken:Env")()


def test_an_argument_that_cannot_be_sent_leaves_no_process_behind(monkeypatch):
    monkeypatch.setattr(simulator, "Program", lambda *_, **__: pytest.fail("It was started."))
    with pytest.raises(covey.CoveyError, match="cannot be sent to another process"):
        EnvFactory("probes:Counting", {"length": object()}, isolate=True)()


def test_a_long_word_of_a_command_is_no_file_to_ship():
    Path("tank").touch()
    assert simulator.files_of(f"exec:./tank {'x' * 300}") == ["tank"]

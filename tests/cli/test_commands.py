import json
import os
import pty
import re
import shlex
from pathlib import Path

import psutil
import pytest

from covey import UsageError, train
from covey.algorithms import registry
from covey.cli.defaults import by_spaces
from covey.cli.flags import shown
from covey.cli.main import main
from covey.cli.output import _valid
from covey.cli.parsing import _parse_train
from covey.runs import yaml_text
from covey.runs.config import parse_config
from covey.runs.settings import Call, Config

import harness

SMALL = "--envs 4 --rollout-length 16 --batch-size 32 --epochs 2 --hidden 8 --workers 0 --actors 2"


@pytest.fixture
def covey(capfd):
    def call(line, status=0):
        stdout = os.dup(1)  # --json takes it for good
        found = main(line.split())
        os.dup2(stdout, 1)
        os.close(stdout)
        assert found == status
        return capfd.readouterr()

    return call


def test_train_resume_and_eval_print_their_json(covey):
    out, err = covey(
        f"train ppo probes:Counting {SMALL} --env-arg length=3 --steps 1e2 --out r --json"
    )
    assert (found := json.loads(out)).pop("verdict")["mean"] == 6
    assert found | {"seconds": 0} == {"run": "r", "steps": 144, "seconds": 0, "return": 6}
    assert "r/best.safetensors" in err
    assert "covey eval r" in err
    out, err = covey("resume r --steps 1_000 --json --quiet --workers 0")
    assert (json.loads(out)["steps"], err) == (1008, "")
    result = json.loads(
        covey("eval r --episodes 2 --checkpoint latest --env-arg length=4 --json").out
    )
    assert result.pop("step") == 1008
    assert result == {"mean": 10, "std": 0, "returns": [10, 10], "lengths": [4, 4], "info": {}}
    assert re.search(r"return +6 ± 0", covey("eval r").out)


def test_a_runs_config_repeats_it_and_flags_override_the_file(covey):
    covey(f"train ppo probes:Troubled {SMALL} --steps 200 --seed 3 --env-arg at=5 --out first")
    covey("train --config first/config.yaml --out second --workers 0")
    assert harness.weights("second") == harness.weights("first")
    covey("train --config first/config.yaml --out third --workers 0 --seed 4 --env-arg delay=1e-9")
    config = yaml_text.read_settings(Path("third/config.yaml"))
    assert (config["seed"], config["env_arg"]) == (4, {"at": 5, "delay": 1e-9})


def test_inspect_reports_what_is_known_of_cartpole(covey):
    found = json.loads(covey("inspect CartPole-v1 --json").out)
    assert (found["action_space"], found["max_episode_steps"]) == ("Discrete(2)", 500)
    assert 18 < found["random_return"] < 27
    assert found["steps_per_second"] > 0
    assert "ppo" in found["algorithms"]
    assert re.search(r"episode limit +none declared", covey("inspect probes:Match").out)


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_help_describes_every_option(capfd, name):
    with pytest.raises(SystemExit, match="0"):
        main(["train", name, "--help"])
    text = " ".join(capfd.readouterr().out.split())
    for kind in (Config, Call, registry.find(name)):
        for option, field in kind.model_fields.items():
            if option not in (
                "algorithm",
                "env",
                "changes",
                "format",
                "origins",
            ):  # which have no flag
                assert f"--{option.replace('_', '-')}" in text
                assert field.description[:12] in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean train"),
        ("train ppo", "Name an algorithm and an environment"),
        ("train pop CartPole-v1", "Did you mean ppo"),
        ("train ppo CartPol-v1", "Did you mean CartPole-v1"),
        ("train ppo CartPole-v1 --learning-rat 1", "Did you mean --learning-rate"),
        ("train ppo CartPole-v1 --gamma 2", "--gamma"),
        ("train ppo CartPole-v1 --steps -1e3", "--steps"),
        ("train ppo CartPole-v1 --env-arg g", "KEY=VALUE"),
        ("train ppo CartPole-v1 --actors 2 --workers 3", "Raise --actors to 3"),
        ("train ppo CartPole-v1 --actors 9 --envs 8", "Raise --envs to 9"),
        ("train ppo CartPole-v1 --target-return 1 --eval-episodes 0", "needs evaluations"),
        ("train ppo CartPole-v1 --reward probes:Troubled.step", "may take any of"),
        ("train ppo CartPole-v1 --wrapper halved", "module:name"),
        ("train ppo CartPole-v1 --init-from nowhere", "not a run folder"),
        ("train ppo probes:OldStep", "terminated, truncated"),
        ("train ppo probes:Wordy", "does not support"),
        ("train --config absent.yaml", "Cannot read absent.yaml"),
        ("resume nowhere", "not a run folder"),
        ("eval nowhere", "not a run folder"),
        ("inspect Pendulum-v9", "Did you mean Pendulum-v1"),
    ],
)
def test_a_mistake_gets_status_2_and_leaves_nothing(covey, line, message):
    out, err = covey(line, status=2)
    assert message in err
    assert "Traceback" not in err
    assert not out
    assert not list(Path().iterdir())


def test_an_existing_run_is_not_overwritten(covey):
    line = f"train ppo probes:Troubled {SMALL} --steps 64 --out run"
    covey(line)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert "covey resume run" in covey(line, status=2).err
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before


def test_a_failure_in_the_users_code_gets_status_1_and_their_traceback(covey):
    err = covey(f"train ppo probes:Troubled {SMALL} --env-arg fault=raise", status=1).err
    assert re.search(r'probes.py", line \d+, in step', err)


@pytest.mark.slow
def test_a_terminal_gets_a_live_display_and_a_name_stays_text():
    ours, theirs = pty.openpty()
    line = (
        f"train ppo probes:Troubled {SMALL} --steps 3000 --env-arg delay=0.0003 --out [red]x:smile:"
    )
    process = harness.start(*line.split(), stderr=theirs, env=harness.CHILD_ENV | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PT012, PTH123
        while chunk := terminal.read(4096):
            shown += chunk
    process.communicate()
    assert b"\x1b[2K" in shown  # lines are redrawn in place
    for words in [
        "steps/s",
        "left",
        "training return",
        "evaluation",
        "% learning",
        "[red]x:smile:",
    ]:
        assert words in shown.decode()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_has_its_workers_and_no_other_process(workers):
    process = harness.start_training("CartPole-v1", "run", workers=workers, steps=1e9, log_every=1)
    harness.wait_until(lambda: harness.logged_step("run"))
    children = psutil.Process(process.pid).children()
    process.terminate()
    process.communicate()
    assert len(children) == workers


@pytest.mark.slow
def test_all_workers_start_alike_whatever_a_users_file_changes():
    Path("noting.py").write_text("""
import os, pathlib
from probes import Aim
pathlib.Path(f"saw-{os.getpid()}").write_text(os.environ.get("IMPORTED", "nothing"))
os.environ["IMPORTED"] = "once"
""")
    harness.start_training("noting.py:Aim", "run", workers=2).communicate()
    assert [path.read_text() for path in Path().glob("saw-*")] == ["nothing"] * 3


@pytest.mark.parametrize(
    ("typed", "value", "spelling"),
    [
        ("007", 7, "'x=\"007\"'"),
        ("#ff0000", None, "'x=\"#ff0000\"'"),
        ("None", "None", "x=null"),
        ("(1,2)", "(1,2)", "'x=[1, 2]'"),
        ("[1, None]", [1, "None"], "'x=[1, null]'"),
        ("a: b", {"a": "b"}, "'x=\"a: b\"'"),
        ("room #4", "room", "'x=\"room #4\"'"),
    ],
)
def test_a_value_that_yaml_changes_is_refused_with_a_spelling_that_works(typed, value, spelling):
    def read(pair):
        return _parse_train("", ["ppo", "Own-v0", "--env-arg", pair])["env_arg"]["x"]

    with pytest.raises(UsageError) as caught:
        read(f"x={typed}")
    assert str(caught.value).endswith(f"write: --env-arg {spelling}")
    assert read(shlex.split(spelling)[0]) != value


@pytest.mark.parametrize(
    "typed",
    [
        "7",
        "0.5",
        "1e-4",
        "False",
        "null",
        "text",
        "[1, 2]",
        "{a: 1}",
        "'007'",
        "f(x)",
        "'None'",
        "a#b",
    ],
)
def test_a_value_that_means_what_it_says_gets_no_notice(typed, caplog):
    assert "x" in _parse_train("", ["ppo", "Own-v0", "--env-arg", f"x={typed}"])["env_arg"]
    assert not caplog.text


@pytest.mark.parametrize(
    ("algorithm", "name", "hint"),
    [
        ("ppo", "n_steps", "Did you mean (--)?rollout.length"),
        ("sac", "n_steps", "Did you mean (--)?n.step"),
        ("ppo", "lr", "Did you mean (--)?learning.rate"),
        ("sac", "ent_coef", "Did you mean (--)?alpha"),
        ("ppo", "target_kl", "no early stop by KL divergence. See (--)?epochs and (--)?clip"),
    ],
)
def test_stable_baselines_names_get_the_right_hint(algorithm, name, hint):
    with pytest.raises(UsageError, match=hint):
        train(algorithm, "CartPole-v1", **{name: 1})
    with pytest.raises(UsageError, match=hint):
        _parse_train("", [algorithm, "CartPole-v1", f"--{name.replace('_', '-')}", "1"])


def test_counts_and_durations_may_have_units():
    counts = [
        Config(algorithm=None, env="Own-v0", steps=text).steps
        for text in ("100k", "1M", "1.1m", "2.5K")
    ]
    assert counts == [100_000, 1_000_000, 1_100_000, 2500]
    assert [Call(time_limit=text).time_limit for text in ("1h", "1h30m", "45s", "9")] == [
        3600,
        5400,
        45,
        9,
    ]


def test_json_has_null_for_what_is_not_finite():
    assert _valid({"a": [float("nan"), (1.5, float("inf"))]}) == {"a": [None, [1.5, None]]}


@pytest.mark.parametrize("name", ["impala", "sac", "maddpg", "mappo"])
def test_help_shows_the_defaults_that_are_used(name):
    env = {"impala": "CartPole-v1", "sac": "CartPole-v1"}.get(name, "teams:Pennies")
    used = harness.set_up(
        parse_config({"algorithm": name, "env": env}), Call(workers=0)
    ).config.algorithm
    described = by_spaces(type(used))
    for option, field in type(used).model_fields.items():
        if field.default not in (None, "auto"):
            first = described.get(option, shown(field.default)).split(";")[0]
            assert first == shown(getattr(used, option)), option

"""Nothing in a run folder is deleted or overwritten on a guess."""

import errno
import fcntl
import os
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import covey
from covey.cli.main import main
from covey.runs import folder as folders
from covey.system import storage

import disk_faults
import harness
from disk_faults import contents
from harness import resume, train, weights
from simulators import Drift, Scripted


def edit(old, new):
    config = Path("run/config.yaml")
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


@pytest.mark.slow
def test_failures_of_the_file_system_are_survived(tmp_path):
    assert disk_faults.campaign("dqn", tmp_path, stride=5).total() > 20


@pytest.mark.parametrize("lost", ["checkpoints", "replay"])
def test_a_resume_that_cannot_go_on_changes_nothing_and_its_advice_works(lost):
    options = {"keep_every": 64, "checkpoint_every": 64, "eval_every": 10**6}
    first = train(Drift, "run", "sac", normalize_observations=False, **options)
    shutil.rmtree(f"run/{lost}")
    before = contents(Path("run"))
    with pytest.raises(covey.UsageError, match="--init-from run$") as caught:
        resume("run", steps=512)
    assert contents(Path("run")) == before
    advice = shlex.split(str(caught.value).splitlines()[-1])[1:]
    assert main([*advice, "--out", "new", "--steps", "1", "--workers", "0"]) == 0
    assert covey.load("new").act([0.5, 0.5]) == first.policy.act([0.5, 0.5])


def test_what_came_after_a_damaged_checkpoint_is_set_aside():
    train(Drift, "run", "sac", keep_every=32, checkpoint_every=128, eval_every=200)
    newest = max(Path("run/checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-1])
    before = contents(Path("run"))
    resume("run", callback=lambda *_: False)
    kept = {content for name, content in before.items() if name.endswith(".safetensors")}
    assert kept <= set(contents(Path("run")).values())


def test_a_read_error_is_not_damage(monkeypatch):
    train(Drift, "run", checkpoint_every=64)
    before = contents(Path("run"))
    with (
        disk_faults.failing(Path("run/checkpoints"), 1),
        pytest.raises(covey.RunError, match="Cannot read"),
    ):
        resume("run", steps=512)
    assert contents(Path("run")) == before


def test_a_mistake_leaves_no_folder_before_the_first_round_and_is_status_1_after_it(monkeypatch):
    with monkeypatch.context() as patch:
        huge = SimpleNamespace(temp_size_in_bytes=10**15, output_size_in_bytes=0)
        patch.setattr("jax.stages.Compiled.memory_analysis", lambda _: huge)
        Path("run").mkdir()
        Path("run/notes.txt").touch()
        with pytest.raises(covey.UsageError, match="activations") as caught:
            train(Drift, "run")
    assert not isinstance(caught.value, covey.RunError)
    assert os.listdir("run") == ["notes.txt"]  # noqa: PTH208
    with pytest.raises(covey.RunError, match="not a run folder"):
        train(Drift, "run", callback=lambda *_: covey.load("absent"))


class Blows(Drift):
    def __init__(self, what, size):
        super().__init__()
        self.what, self.size, self.steps = what, size, 0

    def step(self, action):
        given, self.steps = list(super().step(action)), self.steps + 1
        if self.steps > 40 and not Path("mended").exists():
            given[self.what] = given[self.what] * 0 + self.size * (-1) ** self.steps
        return given


@pytest.mark.parametrize(
    ("algorithm", "what", "size"),
    [("ppo", 0, 1e30), ("ppo", 1, 1e30), ("sac", 0, 1e30)],
)
def test_a_huge_value_reaches_no_checkpoint_and_the_mended_run_goes_on(algorithm, what, size):
    options = {"env_arg": {"what": what, "size": size}, "checkpoint_every": 1, "eval_episodes": 0}
    with pytest.raises(covey.RunError, match="overflow"):
        train(Blows, "run", algorithm, **options)
    Path("mended").touch()
    run = resume("run", env=Blows)
    assert weights(run) == weights(train(Blows, "twin", algorithm, **options))


def test_an_old_checkpoint_with_overflowed_statistics_gives_way_to_the_one_before(caplog):
    twin = train(Drift, "twin", checkpoint_every=64)
    shutil.copytree("twin", "run")
    newest = max(Path("run/checkpoints").iterdir())
    arrays, header, _ = storage.read(newest)
    arrays["state/model/encoder/moments/std"] = np.float32([np.inf] * 2)
    storage.write(newest, arrays, header)
    assert weights(resume("run")) == weights(twin)
    assert "std is NaN or infinite" in caplog.text


@pytest.mark.parametrize(
    ("old", "new"), [("seed: 0", "seed: 7"), ("frame_stack: 1", "frame_stack: 2")]
)
def test_an_edit_that_the_state_cannot_follow_is_refused(old, new):
    train(Drift, "run")
    edit(old, new)
    with pytest.raises(covey.UsageError, match=old.replace(":", " was")):
        resume("run", steps=512)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("actors: 2", "actors: 4"),
        ("decay_steps: 256", "decay_steps: 999"),
        ("reward: null", "reward: probes:doubled"),
    ],
)
def test_any_other_edit_is_told_once(old, new, caplog):
    train(Drift, "run")
    edit(old, new)
    resume("run", steps=400)
    resume("run", steps=512)
    assert caplog.text.count(f"has been changed since the checkpoint: {old.split(':')[0]} was") == 1


def test_after_an_edit_of_the_task_the_best_policy_is_chosen_afresh(caplog):
    first = train("probes:Constant", "run", max_episode_steps=5)
    best = Path("run/best.safetensors").read_bytes()
    edit("env_arg: {}\neval", "env_arg: {reward: -1}\neval")
    assert resume("run", steps=512).policy.step > first.steps
    assert "env_arg was {}, and is {reward: -1}" in caplog.text
    assert Path("run/set-aside/1-best.safetensors").read_bytes() == best


@pytest.mark.parametrize("line", [b"{}", b"\0" * 30 + b"1.0}", b'{"step": 1, "time": "x"}', b"[1]"])
def test_a_damaged_line_of_metrics_costs_nothing(line, caplog):
    twin = train(Drift, "twin", steps=512, log_every=1, eval_episodes=0)
    metrics = (
        train(Drift, "run", decay_steps=512, log_every=1, eval_episodes=0).path / "metrics.jsonl"
    )
    first, rest = metrics.read_bytes().split(b"\n", 1)
    metrics.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([first, line, b"", rest]))
    assert harness.records(resume("run", steps=512)) == harness.records(twin)
    assert "damaged lines, 1 in all" in caplog.text


def test_without_flock_a_lease_keeps_others_out_and_runs_out(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(folders, "LEASE_SECONDS", 1.0)
    folder = folders.RunFolder("run")
    with folder.locked():
        lease = Path("run/.lease").read_text()
        with pytest.raises(covey.UsageError, match="Another process"), folder.locked():
            pass
    Path("run/.lease").write_text(lease.replace(os.uname().nodename, "another-node"))
    assert train(Scripted, "run").steps >= 256


@pytest.mark.filterwarnings("error")
def test_a_cut_entry_of_the_compilation_cache_is_replaced():
    def compile_anew():
        return jax.jit(lambda x: x * os.getpid())(np.float32(1))

    cache = Path(jax.config.jax_compilation_cache_dir)
    before = set(cache.glob("jit__lambda*"))
    compile_anew()
    whole = {path: path.read_bytes() for path in set(cache.glob("jit__lambda*")) - before}
    for path, content in whole.items():
        path.write_bytes(content[:-9])
    assert compile_anew() == os.getpid()
    assert any(path.stat().st_size > len(whole[path]) - 9 for path in whole)


def test_the_users_own_files_in_the_folder_stay():
    Path("run").mkdir()
    Path("run/run.json").write_text('{"mine": 1}')
    with pytest.raises(covey.UsageError, match="already has a run.json"):
        harness.train("CartPole-v1", "run")
    Path("run/run.json").rename("run/mine.partial")
    harness.resume(harness.train("CartPole-v1", "run", steps=1), steps=100)
    assert Path("run/mine.partial").read_text() == '{"mine": 1}'


def test_a_resume_on_an_environment_of_another_name_chooses_the_best_afresh(caplog):
    first = harness.train("CartPole-v1", "run", steps=1)
    harness.resume(first, env="gymnasium.envs:CartPole-v1")
    assert not caplog.text
    assert harness.resume(first, env="CartPole-v0").eval_return is None
    assert "chosen afresh" in caplog.text

"""Covey as others get it. Only its dependencies come from the environment of the tests."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import harness

pytestmark = pytest.mark.slow

PROGRAM = """
import json, covey
run = covey.train("ppo", "CartPole-v1", **json.loads(input()), workers=2, quiet=True)
found = [covey.__file__, covey.evaluate(run).mean, covey.export(run, "policy.onnx")["outputs"]]
print(json.dumps(found))
"""


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_covey_trains_evaluates_and_exports(source):
    root, pip = harness.TESTS.parent, [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(root / "src", "clone/src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(root / name, "clone")
    alone = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        call(*pip, "wheel", *alone, "./clone")
        (wanted,) = Path().glob("*.whl")
    else:
        git = ["git", "-C", "clone", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for line in ("init --quiet", "add .", "commit --quiet --message=Covey"):
            call(*git, *line.split())
        wanted = f"git+{Path('clone').absolute().as_uri()}"
    call(*pip, "install", *alone, "--target", "site", wanted)
    shutil.rmtree("clone")
    environ = harness.CHILD_ENV | {"PYTHONPATH": str(Path("site").absolute())}
    out = call(
        sys.executable, "-c", PROGRAM, input=json.dumps({"steps": 40_000, "actors": 2}), env=environ
    )
    file, mean, outputs = json.loads(out.splitlines()[-1])
    assert Path(file).is_relative_to(Path("site").absolute())
    assert mean > 195  # at random it scores 22
    assert outputs == [{"name": "action", "shape": [], "dtype": "int64"}]

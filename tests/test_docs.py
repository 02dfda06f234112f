"""The commands and programs in the docs work as written, at small step counts."""

import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import covey
from covey.algorithms import registry
from covey.cli.main import main
from covey.runs import yaml_text

import harness

ROOT = harness.TESTS.parent
PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")])]
NAMES = [str(page.relative_to(ROOT)) for page in PAGES]
# The cluster's tests follow its page.
WITH_CODE = [n for n in NAMES if "```" in (ROOT / n).read_text() and n != "docs/cluster.md"]

# Added to a page's commands that begin so, which would otherwise take minutes.
SHORTER = {
    "README.md": {"covey train": "--steps 100"},
    "docs/fewer-steps.md": {"covey train": "--max-episode-steps 20 --eval-episodes 1 --hidden 8"},
    "docs/several-agents.md": {"covey train": "--eval-episodes 1 --envs 2 --hidden 8"},
    "docs/controller.md": {
        "covey train": "--max-episode-steps 10 --eval-episodes 1 --hidden 8",
        "covey export": "--checkpoint best",
    },
    "docs/entities.md": {
        "covey train": "--envs 2 --rollout-length 16 --eval-episodes 1 --entity-layers 0",
        "covey eval": "--episodes 2",
    },
    "docs/other-simulators.md": {"covey train": "--envs 1 --rollout-length 16 --eval-episodes 1"},
    "docs/logs.md": {"covey train": "--updates 50"},
    "docs/batched.md": {"covey train": "--eval-episodes 1 --envs 4"},
    "docs/experiments.md": {
        "covey tune": "--leaders 1 --workers 1 --envs 2 --eval-episodes 1",
        "covey train": "--envs 1 --rollout-length 32 --eval-episodes 1",
    },
    "examples/connect_four/README.md": {"covey train": "--steps 100 --eval-episodes 0 --envs 2"},
    "docs/results.md": {"covey play": "--max-episode-steps 9"},
    "examples/pong/README.md": {
        "covey train": "--steps 80 --envs 2 --max-episode-steps 70 --eval-episodes 1"
    },
    "examples/power_grid/README.md": {
        "covey train": "--steps 16 --envs 1 --rollout-length 8 --warmup-steps 8"
        " --max-episode-steps 6 --eval-episodes 0",
        "python baselines.py": "--levels 0",
        "python topology_baselines.py": "--weeks 1 --splits 1 --turns 1",
    },
}
RECIPE_ENVS = {"maddpg": "teams:Mixed", "sac": "Pendulum-v1", "ddpg": "Pendulum-v1"}


def shrunk(block):
    code = re.sub(r"(steps?[ =:]+)(\d)[\d_e]+", r"\g<1>\g<2>00", block)
    code = re.sub(r"(episodes|trials|seeds)([ =])\d+", r"\1\g<2>2", code)
    return re.sub(r"(check_learns\(A2C\()", r"\1learning_rate=0.01, gamma=0.9", code)


def _learning_soon(arguments):
    """Flags with which an off-policy recipe gets past its warm-up in a hundred steps."""
    name = arguments[1] if arguments[0] == "train" else None
    if name == "--config":
        name = yaml_text.read_settings(Path(arguments[2]))["algorithm"]
    if not name or "warmup_steps" not in registry.find(name).model_fields:
        return []
    flags = {"--warmup-steps": "8", "--rollout-length": "8", "--batch-size": "32", "--envs": "2"}
    flags["--updates-per-step"] = "0.125"
    return [word for pair in flags.items() if pair[0] not in arguments for word in pair]


def run_line(line, shorter, monkeypatch):
    line += "".join(f" {flags}" for start, flags in shorter.items() if line.startswith(start))
    match shlex.split(line):
        case ["covey", *arguments]:
            inline = arguments[0] in ("train", "resume") and "--workers" not in arguments
            before = set(Path().rglob("metrics.jsonl"))
            assert main(arguments + ["--workers", "0"] * inline + _learning_soon(arguments)) == 0, (
                line
            )
            for new in (
                set(Path().rglob("metrics.jsonl")) - before if arguments[0] == "train" else ()
            ):
                assert '"learn/' in new.read_text(), f"this took no gradient step: {line}"
        case ["python", *arguments]:
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        case ["cd", folder]:
            monkeypatch.chdir(folder)
            monkeypatch.syspath_prepend(Path.cwd())
        case ["cc", *arguments]:
            subprocess.run(["cc", *arguments], check=True)
        case ["make", target]:
            subprocess.run(["make", "--dry-run", "-C", ROOT, target], check=True)
        case ["pip", "install", wanted]:
            assert f"\n{wanted[2:-1]} = [" in (ROOT / "pyproject.toml").read_text()
        case _:
            pytest.fail(f"nothing here can run: {line}")


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_CODE)
def test_a_page_can_be_followed_from_top_to_bottom(page, monkeypatch):
    examples = "." if page == "docs/extending.md" else "examples"
    shutil.copytree(ROOT / "examples", examples, ignore=lambda *_: ["runs"], dirs_exist_ok=True)
    Path("my_envs.py").write_text("from probes import Aim as MyEnv")
    monkeypatch.setattr(sys, "stdin", io.StringIO("x\n" + "1\n2\n3\n4\n5\n6\n7\n" * 20))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    for language, block in re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        code = shrunk(block)
        if named := re.match(r"# (\S+\.\w+)\n", code):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, {"__name__": "__main__", "observation": [0.0] * 11})
        elif language == "yaml":
            Path("recipe.yaml").write_text(code)
            name = Path(page).stem
            line = f"covey train {name} {RECIPE_ENVS[name]} --config recipe.yaml --steps 100"
            run_line(f"{line} --eval-episodes 0", {}, monkeypatch)
        elif language == "sh":
            for line in code.splitlines():
                run_line(line.partition(" #")[0], SHORTER.get(page, {}), monkeypatch)
        else:
            assert language in ("", "py", "text", "c")  # a diagram, signatures or output


@pytest.mark.parametrize("page", PAGES, ids=NAMES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_an_algorithms_pages_name_all_its_options(name):
    kind, based_on = (
        registry.find(name),
        {
            "td3bc": ["iql"],
            "ddpg": ["td3"],
            "apex": ["dqn"],
            "ippo": ["mappo", "ppo"],
            "mappo": ["ppo"],
        }.get(name, []),
    )
    pages = [
        *[name] * (name != "ippo"),
        *based_on,
        "off-policy" if "replay_capacity" in kind.model_fields else "on-policy",
    ]
    text = "".join((ROOT / f"docs/algorithms/{page}.md").read_text() for page in pages)
    assert [option for option in kind.model_fields if f"`{option}`" not in text] == []


def test_the_page_of_parts_is_what_the_source_says_and_lists_them_all():
    page = runpy.run_path(ROOT / "docs/parts.py")["page"]()
    assert (ROOT / "docs/parts.md").read_text() == page, "run `make parts`"
    named = set(re.findall(r"(?:^class |^def |`)(\w+)", page, re.MULTILINE))
    assert set(covey.parts.__all__) - named == set()

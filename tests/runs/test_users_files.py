"""No command deletes, overwrites or misreads a file of the user's."""

from pathlib import Path

import pytest

import covey
from covey.cli.main import main
from covey.results.output import MARK, whole

import harness


@pytest.mark.parametrize("name", ["settings.yaml", "best.yaml", "trials/0/log.csv", "repeats/a"])
def test_a_search_refuses_a_folder_that_holds_one_of_its_names(name):
    (path := Path("mine", name)).parent.mkdir(parents=True)
    path.write_text("measurements")
    with pytest.raises(covey.UsageError, match=name.split("/")[0]):
        covey.tune("ppo", "CartPole-v1", out="mine", **harness.small())
    assert [each.read_text() for each in Path("mine").rglob("*") if each.is_file()] == [
        "measurements"
    ]


def test_an_output_replaces_only_what_covey_wrote():
    for content in (f"{MARK} first", f"{MARK} second"):
        with whole("report.html", [".html"]) as path:
            path.write_text(content)
    assert Path("report.html").read_text().endswith("second")
    Path("report.html").write_text("mine")
    with pytest.raises(covey.UsageError, match="did not write"), whole("report.html", [".html"]):
        pass
    assert Path("report.html").read_text() == "mine"


@pytest.mark.parametrize(("word", "cure"), [("no", "false"), ("Off", "false"), ("None", "null")])
def test_a_word_that_would_reach_an_environment_as_true_is_refused(word, cure, capsys):
    Path("s.yaml").write_text(f"env_arg:\n  is_slippery: {word}\n")
    for flags in (["--config", "s.yaml"], ["--env-arg", f"is_slippery={word}"]):
        assert main(["train", "ppo", "FrozenLake-v1", *flags]) == 2
        assert cure in capsys.readouterr().err


@pytest.mark.slow
def test_a_path_in_a_hint_is_quoted():
    harness.train("CartPole-v1", "a b;c", steps=1)
    with pytest.raises(covey.UsageError, match="covey resume '[^']*a b;c'"):
        harness.train("CartPole-v1", "a b;c", steps=1)

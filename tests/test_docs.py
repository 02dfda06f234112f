"""The commands and programs in the docs work as written, at small step counts."""

import re
import shlex
from pathlib import Path

import pytest

from covey.algorithms import registry
from covey.cli.main import main

import harness

ROOT = harness.TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    ["tutorial", "own-environment", "reference", "pixels-and-memory", "several-agents", "seeds"],
)
def test_a_page_can_be_followed_from_top_to_bottom(page):
    blocks = re.findall(
        r"```(\w+)\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL
    )
    assert blocks
    for language, block in blocks:
        code = re.sub(r"(steps[ =:]+)(\d)[\d_e]+", r"\g<1>\g<2>000", block)
        if named := re.match(r"# (\S+\.\w+)\n", code):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, {"__name__": "__main__"})
        else:
            for line in code.splitlines():
                assert main(shlex.split(line)[1:]) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_an_algorithms_pages_name_all_its_options(name):
    kind, based_on = registry.find(name), {"ddpg": ["td3"], "apex": ["dqn"]}.get(name, [])
    pages = [name, *based_on, "replay" if "replay_capacity" in kind.model_fields else "fresh"]
    text = "".join((ROOT / f"docs/algorithms/{page}.md").read_text() for page in pages)
    assert [option for option in kind.model_fields if f"`{option}`" not in text] == []

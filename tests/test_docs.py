"""The manual's examples run, and it lists the public surface."""

import doctest
import re
import sys
from pathlib import Path

import pytest
import torch
import typer

import gm
import gm.api
from gm.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
RUN_ELSEWHERE = ("migrating.md", "tutorial.md", "README.md")  # by test_migrating.py and test_tutorial.py


def examples(page):
    """A block marked `python` is whole, and its first line may name its file. One marked `py` is an excerpt."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def absent(words, text):
    """Those that the text lacks as whole words. A hyphen is part of a word, as in a flag."""
    return sorted(word for word in words if not re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text))


def test_a_word_does_not_stand_for_one_that_it_begins():
    text = "`randn`, `gm statuses`, `--all-lanes`, `seeded(model)` and `--json`."
    lacking = ["--all", "`rand", "gm status"]
    assert absent([*lacking, "`randn", "`seeded", "--json"], text) == lacking


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name not in RUN_ELSEWHERE], ids=lambda p: p.name
)
def test_examples_run(project, page):
    for code in (code for code in examples(page) if hasattr(torch, "export") or "torch.export." not in code):
        named = re.match(r"# (\S+\.py)\n", code)
        path = project.write(named[1] if named else "script.py", code)
        if not named:
            project.run(sys.executable, path).expect(0)
    has_cases, has_tests = (any(project.root.glob(f"{folder}/*.py")) for folder in ("goldens", "tests"))
    if has_cases:
        project.gm("regenerate").expect(0)
    if has_tests:
        project.pytest("--gm-regenerate").expect(0)
        project.pytest().expect(0)
    if has_cases or any("golden" in path.read_text() for path in project.root.glob("tests/*.py")):
        project.gm("verify").expect(0)


def test_docstring_examples_run():
    found = doctest.testmod(gm.api)
    assert found.attempted and not found.failed


def test_every_public_name_loads_and_is_listed():
    listed = (ROOT / "docs/reference/api.md").read_text()
    assert all(getattr(gm, name) for name in gm.__all__)
    assert absent((f"`{name}" for name in gm.__all__), listed) == []


def test_every_command_and_flag_is_listed():
    commands = typer.main.get_command(app).commands
    flags = {max(option.opts, key=len) for command in commands.values() for option in command.params}
    assert absent((f"gm {name}" for name in commands), (ROOT / "docs/reference/cli.md").read_text()) == []
    assert absent((flag for flag in flags if flag.startswith("--")), MANUAL) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

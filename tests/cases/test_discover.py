"""Which cases a project's files declare."""

import sys

import pytest

from gm.cases.discover import case_at, discover
from gm.config import Project
from gm.errors import UsageError

WRAPPED = "@gm.case\n@torch.no_grad()\ndef net(): ..."
HELPER = "def declare(size):\n    gm.case(name='net')(lambda: size)"


@pytest.fixture
def found_in(project):
    def find(files):
        for name, text in files.items():
            project.write(f"goldens/{name}.py", f"import functools, torch, gm\n{text}\n")
        return discover(Project.at(project.root))

    yield find
    for name in ("first", "_declaring"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "files",
    [
        {"first": "for size in (2, 3):\n    @gm.case\n    def net(size=size): ..."},
        {"first": WRAPPED, "second": WRAPPED},
        {
            "_declaring": HELPER,
            "first": "import _declaring\n_declaring.declare(2)",
            "second": "import _declaring\n_declaring.declare(3)",
        },
    ],
    ids=["a loop", "a decorator", "a helper"],
)
def test_two_cases_that_share_their_name_and_their_code_are_an_error(found_in, files):
    found = found_in(files)
    assert not found.cases and list(found.errors) == ["net"]


@pytest.mark.parametrize("text", [WRAPPED, f"{HELPER}\ndeclare(2)", "gm.case(name='net')(functools.partial(print))"])
def test_a_file_that_another_imports_declares_its_cases_once(found_in, text):
    found = found_in({"first": text, "second": "import first"})
    assert not found.errors and found.cases["net"].place[0].endswith("first.py")


def test_another_process_is_told_why_it_finds_no_case(found_in, project):
    found_in({"first": "1 / 0"})
    with pytest.raises(UsageError, match="ZeroDivisionError"):
        case_at(project.root, "net")

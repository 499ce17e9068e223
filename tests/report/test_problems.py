import pytest

from gm.report.findings import findings
from gm.result import Result

RAISING = """
@gm.case
def {name}():
    raise ValueError("no weights for this size\\nlog: {name}\\nE not pytest's line")
"""


def test_an_error_says_what_was_raised_whatever_its_text_looks_like(project):
    project.cases(RAISING.format(name="one") + RAISING.format(name="two"))
    results = project.gm("regenerate", "--json").expect(1).results
    assert [result["problem"] for result in results] == [
        f"ValueError: no weights for this size\nlog: {name}\nE not pytest's line" for name in ("one", "two")
    ]
    (finding,) = findings([Result(**result) for result in results])
    assert finding.title == "could not run: ValueError: no weights for this size"


def test_a_case_file_with_bad_syntax_is_headlined_by_its_error_and_not_by_its_line(project):
    project.write("goldens/broken.py", "x = = 1\n")
    assert project.gm("verify", "--json").expect(1).result["problem"] == "SyntaxError: invalid syntax"


@pytest.mark.parametrize(
    ("before", "inside", "problem"),
    [
        ("", "raise KeyError('size')", "KeyError: 'size'"),
        ("import gone", "", "ModuleNotFoundError: No module named 'gone'"),
    ],
)
def test_so_is_a_test_that_raises_or_does_not_import(project, before, inside, problem):
    test = "{}\ndef test_it(golden):\n    {}\n    golden.check(gm.randn(4))\n"
    project.cases(test.format("", ""), "test_a.py")
    project.pytest("--gm-regenerate").expect(0)
    if project.pending():
        project.gm("accept").expect(0)
    project.cases(test.format(before, inside), "test_a.py")
    results = project.gm("verify", "--json").expect(1).results
    assert {result["problem"] for result in results if result["status"] == "error"} == {problem}

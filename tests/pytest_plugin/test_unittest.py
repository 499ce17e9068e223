import pytest

import gm

TESTS = """
import os, unittest

class Common:
    def test_sizes(self):
        for rows in (1, 2, 3):
            with self.subTest(rows=rows):
                if str(rows) == os.environ.get("SKIP_BEFORE"):
                    self.skipTest("not here")
                self.golden.check(gm.randn(rows, 4, seed=0) * self.gain * (1 + (str(rows) == os.environ.get("BREAK"))))
                if str(rows) == os.environ.get("SKIP_AFTER"):
                    self.skipTest("not here")

class TestOne(gm.GoldenMixin, Common, unittest.TestCase):
    gain = 1

class TestTwo(Common, unittest.TestCase, gm.GoldenMixin):
    gain = 2

    def test_skipped(self):
        self.golden.check(gm.randn(4))
        self.skipTest("after all")
"""


@pytest.mark.slow
def test_subtests_have_their_own_goldens_and_a_skipped_one_holds_back_no_other(project, monkeypatch):
    project.cases(TESTS, "tests/test_it.py")
    project.pytest("--gm-regenerate", SKIP_AFTER="2").expect(0)
    names = {case["case"].partition("::")[2] for case in project.gm("status", "--json").json["cases"]}
    assert names == {f"Test{kind}::test_sizes[rows={rows}]" for kind in ("One", "Two") for rows in (1, 3)}
    assert "test_sizes[rows=3]" in project.pytest(SKIP_BEFORE="2", BREAK="3").expect(1).text
    project.pytest("--gm-regenerate").expect(0)
    monkeypatch.setenv("SKIP_BEFORE", "1")
    statuses = [result["status"] for result in project.gm("verify", "--json").expect(1).results]
    assert sorted(statuses) == ["fail"] * 2 + ["pass"] * 4


def test_outside_pytest_it_says_what_to_do():
    with pytest.raises(gm.GmError, match="with `pytest`"):
        gm.GoldenMixin().golden.check(1)

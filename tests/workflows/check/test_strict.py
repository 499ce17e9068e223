"""A strict run: a golden that could be checked here and was not."""

import shutil

import msgspec
import pytest

from gm.config import Project
from gm.store.store import Store

pytestmark = [pytest.mark.slow, pytest.mark.extras]

TESTS = """
import os
import pytest

CHANGED = bool(os.environ.get("CHANGED"))

def test_three(golden):
    for name in "a" if CHANGED else "abc":
        golden.check(gm.randn(4, seed=0), name)

@pytest.mark.skipif(CHANGED, reason="flaky")
def test_skipped(golden):
    golden.check(gm.randn(4))

if not CHANGED:
    def test_deleted(golden):
        golden.check(gm.randn(4))

def test_short(golden):
    golden.check(gm.randn(4).bfloat16())
"""
ONE = "def test_one(golden):\n    golden.check(gm.randn(4))\n"
UNCHECKED = {
    "tests/test_a.py::test_three::b": "no check",
    "tests/test_a.py::test_three::c": "no check",
    "tests/test_a.py::test_skipped": "skipped",
    "tests/test_a.py::test_deleted": "no check",
    "tests/test_gone.py::test_one": "no check",
    "tests/test_optional.py::test_one": "skipped",
}


def record_tests(project, *arguments):
    project.pytest("--gm-regenerate", *arguments).expect(0)
    if project.pending():
        project.gm("accept").expect(0)


@pytest.fixture
def changed(project, monkeypatch):
    project.cases(TESTS, "tests/test_a.py")
    project.cases(ONE, "tests/test_gone.py")
    project.cases(ONE, "tests/test_optional.py")
    record_tests(project)
    (project.root / "tests/test_gone.py").unlink()
    project.cases(f"import pytest\npytest.importorskip('absent_package')\n{ONE}", "tests/test_optional.py")
    monkeypatch.setenv("CHANGED", "1")
    return project


def test_a_deleted_case_file_fails_unless_the_run_is_not_strict(recorded):
    recorded.net("other")
    recorded.record()
    recorded.gm("verify", "--strict").expect(0)
    (recorded.root / "goldens/net.py").unlink()
    assert "skipped   net: no case file declares it" in recorded.gm("verify", "--no-strict").expect(0).out
    recorded.gm("verify", "*e*").expect(0)
    done = recorded.gm("verify").expect(1)
    assert "FAIL      net: no case file declares it" in done.out and "gm prune net" in done.out
    recorded.gm("verify", "--strict", "other").expect(0)
    recorded.gm("verify", "--strict", "*e*").expect(1)
    assert "no case file declares it" in recorded.pytest("--gm-cases", "--gm-strict").expect(1).out


@pytest.mark.parametrize("options", [(), ("--jobs", 2), ("--shard", "2/2"), ("--precision", "fp32")])
def test_so_does_the_only_case(recorded, options):
    (recorded.root / "goldens/net.py").unlink()
    assert recorded.gm("verify", "--json", *options).expect(1).result["unchecked"] == "no case"


@pytest.mark.parametrize("lacking", [{}, {"backend": "cuda", "arch": "sm_90"}, {"libraries": {"absent-package": "1"}}])
def test_a_case_under_a_condition_is_excused_by_a_gpu_or_a_library_that_is_not_here(recorded, lacking):
    recorded.net("other")
    recorded.record()
    recorded.cases("if False:\n    @gm.case\n    def net(): ...", "goldens/net.py")
    store = Store(Project.at(recorded.root))
    (baseline,) = store.entries("net")
    key = msgspec.structs.replace(baseline.key, **lacking)
    name, meta = key.slug if "backend" in lacking else baseline.name, msgspec.structs.replace(baseline.meta, key=key)
    store.write(msgspec.structs.replace(baseline, name=name, meta=meta), store.read_bytes(baseline))
    assert "under a condition" in recorded.gm("verify").expect(0 if lacking else 1).out


def test_a_dropped_precision_is_unchecked_and_one_that_cannot_run_here_is_not(project):
    project.net(options='precisions=("fp32", "bf16")')
    project.record()
    project.net(options='precisions=("fp32", "tf32")')
    project.record()
    results = project.gm("verify", "--strict", "--json").expect(1).results
    assert [(r["precision"], r["status"]) for r in results] == [
        ("fp32", "pass"),
        ("tf32", "unsupported"),
        ("bf16", "fail"),
    ]
    project.gm("verify", "--strict", "--precision", "fp32").expect(0)


def test_verify_tells_a_skip_from_a_check_that_is_gone(changed):
    results = changed.gm("verify", "--json").expect(1).results
    assert {r["case"]: r["unchecked"] for r in results if r["status"] != "pass"} == UNCHECKED
    printed = changed.gm("verify", "--no-strict").expect(0).out
    assert "skipped   tests/test_a.py::test_skipped: its test was skipped (flaky)" in printed
    assert "its test file was skipped (could not import 'absent_package'" in printed
    assert "2 passed, 6 skipped" in printed


def test_checks_that_an_option_leaves_out_are_not_called_gone(project):
    project.cases(TESTS, "tests/test_a.py")
    record_tests(project)
    done = project.gm("verify", "--strict", "--precision", "bf16", "--json").expect(0)
    assert done.result["case"] == "tests/test_a.py::test_short"
    assert "has the form 'onxx'" in project.gm("verify", "--form", "onxx").expect(2).err


@pytest.mark.parametrize("workers", [(), ("-n", "2")])
def test_pytest_holds_what_it_was_given_to_account(changed, workers):
    printed = changed.pytest("--gm-strict", *workers).expect(1).out
    assert sorted(line.split()[1][:-1] for line in printed.splitlines() if line.startswith("FAIL ")) == sorted(
        UNCHECKED
    )
    if not workers:
        changed.pytest().expect(0)
        changed.pytest("--gm-strict", "tests/test_a.py::test_short").expect(0)
        changed.pytest("--gm-strict", "tests/test_a.py::test_three").expect(1)


WAITING = """
import os
import pytest

RECORDS = not os.environ.get("CHANGED")

def check(golden):
    golden.check(gm.randn(4))

@pytest.mark.skipif(not RECORDS, reason="no device")
def test_skipif(golden): check(golden)

@pytest.mark.skipif(not RECORDS, reason="flaky on a CUDA GPU")
def test_skipif_cuda_laptop(golden): check(golden)

@pytest.mark.gpu
@pytest.mark.skipif(not RECORDS, reason="")
def test_marked_laptop(golden): check(golden)

@(pytest.mark.filterwarnings("default") if RECORDS else pytest.mark.skip(reason="needs a GPU"))
def test_switched_off(golden): check(golden)

def test_by_a_hook(golden): check(golden)

def test_in_a_branch(golden):
    if RECORDS: check(golden)

def test_cuda_branch_laptop(golden):
    if RECORDS and "cuda": check(golden)

@pytest.mark.parametrize("n", [1] + [2] * RECORDS)
def test_parameter(golden, n): check(golden)

if RECORDS:
    def test_defined_there(golden): check(golden)
"""
HOOK = """
import os
import pytest

def pytest_collection_modifyitems(items):
    for item in items:
        if item.name == "test_by_a_hook" and os.environ.get("CHANGED"):
            item.add_marker(pytest.mark.skip)
"""


def test_goldens_and_marks_tell_that_a_test_waits_for_a_gpu_and_words_do_not(project, monkeypatch):
    project.cases(WAITING + ONE.replace("one", "deleted_cuda"), "test_a.py")
    project.write("conftest.py", HOOK)
    record_tests(project)
    store = Store(Project.at(project.root))
    for case, (baseline,) in store.scan()[0].items():
        key = msgspec.structs.replace(baseline.key, backend="cuda", arch="sm_90")
        context = {"cpu": "a server's"} if "laptop" in case else baseline.meta.context
        meta = msgspec.structs.replace(baseline.meta, key=key, context=context)
        store.write(msgspec.structs.replace(baseline, name=key.slug, meta=meta), store.read_bytes(baseline))
    project.cases(WAITING, "test_a.py")
    monkeypatch.setenv("CHANGED", "1")
    results = project.gm("verify", "--device", "cpu", "--json").expect(1).results
    assert {r["case"].removeprefix("test_a.py::test_"): r["status"] for r in results} == {
        **dict.fromkeys(["skipif", "marked_laptop", "by_a_hook", "in_a_branch", "defined_there"], "unsupported"),
        **dict.fromkeys(["skipif_cuda_laptop", "switched_off", "cuda_branch_laptop", "deleted_cuda"], "fail"),
        **{"parameter[1]": "pass", "parameter[2]": "unsupported"},
    }


@pytest.mark.parametrize(
    ("source", "code"),
    [('# gm.lookup("net")', 1), ("\"gm.lookup('net')\"", 1), ('gm.lookup(\n  device="cpu",  # (\n  name="net")', 0)],
)
def test_only_a_call_of_lookup_keeps_a_golden_in_use(recorded, source, code):
    recorded.net("other")
    recorded.record()
    (recorded.root / "goldens/net.py").unlink()
    recorded.write("serve.py", source)
    recorded.gm("verify").expect(code)


def test_verify_warns_of_data_that_git_does_not_track(recorded):
    assert recorded.gm("verify").expect(0).err == ""
    recorded.git("rm", "-r", "--cached", "--quiet", ".dvc/store")
    assert "Run `git add .dvc/store`" in recorded.gm("verify").expect(0).err
    shutil.rmtree(recorded.root / ".git")
    assert recorded.gm("verify").expect(0).err == ""


def test_pytests_settings_cannot_hide_a_golden_and_its_options_can(project):
    project.cases(ONE, "tests/test_a.py")
    project.cases(ONE, "tests/test_b.py")
    project.cases(ONE + ONE.replace("one", "two"), "tests/test_c.py")
    record_tests(project)
    project.pytest("--gm-strict", "-k", "two").expect(0)
    project.write("tests/conftest.py", "collect_ignore = ['test_a.py']")
    project.write("pytest.ini", "[pytest]\naddopts = -k 'not two'\n")
    printed = project.pytest("--gm-strict").expect(1).out
    assert "test_a.py::test_one: pytest's settings ignore" in printed
    assert "test_c.py::test_two: pytest's settings deselect" in printed


@pytest.mark.parametrize("option", ["--collect-only", "--setup-only"])
def test_a_pytest_that_runs_no_test_checks_nothing(recorded, option):
    recorded.cases(ONE, "test_a.py")
    record_tests(recorded)
    recorded.write("pytest.ini", f"[pytest]\naddopts = {option}\n")
    results = recorded.gm("verify", "--no-strict", "--json").expect(1).results
    assert [(each["status"], each["test"]) for each in results] == [("pass", None), ("error", "test_a.py::test_one")]


def test_a_mismatch_that_a_test_expects_still_fails(project):
    project.cases(ONE, "test_a.py")
    record_tests(project)
    project.cases(f"import pytest\n@pytest.mark.xfail\n{ONE.replace('4', '5')}", "test_a.py")
    project.pytest("--gm-strict").expect(1)

"""A run with many failures, and one that is stopped."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.extras]

NORMS = """
class First(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + {eps})

class Second(First):
    pass

@gm.case(params={{"depth": range(5)}})
def net(depth):
    layers = [*(nn.Linear(8, 8) for _ in range(depth + 1)), (First if depth < 3 else Second)()]
    return gm.seeded(nn.Sequential(*layers)), gm.randn(4, 8)
"""
HANGS = """
import ctypes, os, pathlib, signal, time

def hang():
    if os.environ.get("HANG") == "in C":  # as a kernel would: Python gets no chance to run a handler
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if os.environ.get("HANG"):
        pathlib.Path("hanging").write_text(str(os.getpid()))
        ctypes.CDLL(None).sleep(60)
"""
CASE = (
    HANGS
    + """
@gm.case
def slow():
    hang()
    return nn.Identity(), gm.randn(4)
"""
)
TESTS = (
    HANGS
    + """
def test_first(golden):
    golden.check(gm.randn(4) * (2 if os.environ.get("HANG") else 1))

def test_second(golden):
    hang()
    golden.check(gm.randn(4))
"""
)


def stopped(project, how, monkeypatch, *arguments):
    """What `gm verify` had printed when it hung, and all that it printed."""
    monkeypatch.setenv("HANG", how)
    out, command = project.root / "out", [sys.executable, "-m", "gm", "verify", *arguments]
    with out.open("w") as file:
        process = subprocess.Popen(command, cwd=project.root, stdout=file, stderr=subprocess.DEVNULL)
    try:
        while not (project.root / "hanging").exists():
            assert process.poll() is None
            time.sleep(0.05)
        so_far = out.read_text()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 130
    finally:
        process.kill()
    return so_far, out.read_text()


def test_failures_that_share_a_cause_and_a_class_are_one_finding(project):
    project.cases(NORMS.format(eps=1e-6))
    project.record()
    project.cases(NORMS.format(eps=1e-2))
    printed = project.gm("verify", "--html", "page.html").expect(1).out
    summary = printed[printed.index("5 failures, grouped by cause:") :].splitlines()
    assert summary[1:3] == ["1. model changed, in First (3 checks)", "   net-0, net-1, net-2"]
    assert summary[4:6] == ["2. model changed, in Second (2 checks)", "   net-3, net-4"]
    assert printed.count("next:") == 2 and printed.count("FAIL ") == 5
    command = summary[6].rpartition(": gm ")[2].split()
    assert [case["case"] for case in project.gm(*command, "--json").expect(0).json["cases"]] == ["net-3", "net-4"]
    page = (project.root / "page.html").read_text()
    assert "5 failures, grouped by cause" in page and "<b>model changed, in Second</b>" in page


@pytest.mark.parametrize("how", ["in Python", "in C"])
def test_sigterm_leaves_reports_of_what_was_finished(recorded, monkeypatch, how):
    recorded.cases(CASE, "goldens/slow.py")
    recorded.record()
    recorded.net(activation="GELU()")
    _, printed = stopped(recorded, how, monkeypatch, "--json", "--junit", "junit.xml", "--html", "page.html")
    found = json.loads(printed)
    assert [(r["case"], r["cause"]) for r in found["results"]] == [("net", "model")]
    assert "while it ran slow" in found["error"]
    tests = ElementTree.parse(recorded.root / "junit.xml").iter("testcase")
    assert [(test.get("name"), test[0].tag) for test in tests] == [("net[fp32]", "failure"), ("gm", "error")]
    assert "while it ran slow" in (recorded.root / "page.html").read_text()
    assert len(recorded.pending()) == 1


def test_a_failure_is_printed_before_the_run_ends(recorded, monkeypatch):
    recorded.cases(CASE, "goldens/slow.py")
    recorded.net(activation="GELU()")
    assert "FAIL      net: model changed, in act" in stopped(recorded, "in Python", monkeypatch)[0]


def test_the_results_of_tests_outlive_a_stop_and_their_pytest_does_not(project, monkeypatch):
    psutil = pytest.importorskip("psutil")
    project.cases(TESTS, "test_a.py")
    project.write("pytest.ini", "[pytest]\naddopts = -p no:randomly\n")
    project.pytest("--gm-regenerate").expect(0)
    if project.pending():
        project.gm("accept").expect(0)
    _, printed = stopped(project, "in Python", monkeypatch, "--json")
    assert [(r["case"], r["status"]) for r in json.loads(printed)["results"]] == [("test_a.py::test_first", "fail")]
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(int((project.root / "hanging").read_text())).wait(10)


def test_a_case_may_end_workers_of_its_own(project):
    project.cases("""
        import multiprocessing, time

        @gm.case
        def pooled():
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            worker.start()
            time.sleep(0.2)
            worker.terminate()
            worker.join()
            assert worker.exitcode == -15
            time.sleep(2.5)
            return nn.Identity(), gm.randn(4)
    """)
    assert project.gm_process("verify", "--json").expect(1).result["status"] == "missing"

"""Programs that know nothing of gm. Each pass of one is a process, so these tests share what they can."""

import json
import os
import signal
import subprocess
import sys
import time

import msgspec
import psutil
import pytest
from runs import place

import gm
from gm.cases.discover import discover
from gm.config import Project
from gm.environment.detect import CPU
from gm.run.scripts import process
from gm.store.store import Store
from gm.workflows.check.case import check_case
from gm.workflows.request import Policy, Request

pytestmark = pytest.mark.slow
CASE = """
import json, os

@gm.case
def case():
    return gm.Script(*json.loads(os.environ["WORDS"]), env={"OUT": "{tmp}"})
"""
TRAIN = """
import os, sys
import torch
from torch import nn
from helper import Net

change, path = sys.argv[1], os.path.join(os.environ["OUT"], "checkpoint")
assert not os.path.exists(path) and __name__ == "__main__"
x = torch.randn(4, 8, 4, generator=torch.Generator().manual_seed(1))

def start():
    net = Net()
    return net, torch.optim.AdamW(net.parameters(), weight_decay=0.011 if change == "decay" else 0.01)

net, optimizer = start()
for step, batch in enumerate(x):
    if step == 2 and change in ("resumed", "weights only"):
        torch.save([net.state_dict(), optimizer.state_dict()], path)
        (net, optimizer), saved = start(), torch.load(path)
        net.load_state_dict(saved[0])
        if change == "resumed":
            optimizer.load_state_dict(saved[1])
    optimizer.zero_grad()
    for part in batch.split(4 if change in ("undivided", "resumed") else 8):
        (net.body(part).square().sum() / (len(part) if change == "undivided" else 8)).backward()
    optimizer.step()
"""
HELPER = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
"""


@pytest.fixture
def check(project, monkeypatch):
    """As `gm verify` without a candidate, or as `gm regenerate`."""
    project.cases(CASE)

    def run(*words, records=False, **request):
        monkeypatch.setenv("WORDS", json.dumps(words))
        if records:
            return project.record().result
        own, asked = Project.at(project.root), Request(Policy(leaves_candidates=False), **request)
        (checked,) = check_case(Store(own), discover(own).cases["case"], CPU, asked)
        return msgspec.to_builtins(checked.result)

    return run


def test_a_script_that_trains(project, check):
    project.write("tools/train.py", TRAIN)
    project.write("tools/helper.py", HELPER)
    assert check("tools/train.py", "plain", records=True)["warnings"] == []
    assert check("tools/train.py", "resumed")["status"] == "pass"
    for change, expected in (
        ("decay", (0, "update", "body.0.weight")),
        ("undivided", (0, "backward", "body.2.bias")),
        ("weights only", (2, "update", "body.0.weight")),
    ):
        result = check("tools/train.py", change)
        assert (*place(result), result["where"]) == ("fail", "model", *expected)


@pytest.mark.extras
def test_a_module_that_only_runs_a_model(project, check):
    project.write(
        "infer.py",
        """
        import sys, torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LeakyReLU(), torch.nn.Linear(8, 16)).eval()
        for call in range(3):
            model[1].negative_slope = 0.011 if str(call) == sys.argv[1] else 0.01
            model(torch.randn(8, 4))
        sys.exit(0)
        """,
    )
    check("-m", "infer", "none", records=True)
    result = check("-m", "infer", "2")
    assert (*place(result), result["where"]) == ("fail", "model", 2, "forward", "1")


def test_arguments_reach_it_as_they_are_and_its_error_shows_its_output(project, check):
    project.write("fail.py", "import sys\nprint(sys.argv[1:])\nraise ValueError('no data')")
    result = check("fail.py", "a b; echo $HOME", "*", "")
    assert result["status"] == "error"
    assert result["message"].startswith("fail.py ended with exit code 1.")
    assert "['a b; echo $HOME', '*', '']" in result["message"]
    assert "ValueError: no data" in result["message"]
    assert "runpy" not in result["message"]


@pytest.mark.extras
@pytest.mark.parametrize(
    ("code", "words"),
    [("print(1)", "nothing to check"), ("import os; os._exit(0)", "left its process"), (None, "no x.py")],
)
def test_a_script_that_checks_nothing_is_an_error(project, check, code, words):
    if code:
        project.write("x.py", code)
    result = check("x.py")
    assert result["status"] == "error"
    assert words in result["message"]


HANGS = """
import os, subprocess, time
child = subprocess.Popen(["sleep", "600"])
print("waiting for data")
open("pids.part", "w").write(f"{os.getpid()} {child.pid}")
os.rename("pids.part", "pids")
time.sleep(600)
"""


def are_gone(project):
    pids = [int(each) for each in (project.root / "pids").read_text().split()]
    for _ in range(100):
        if not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids):
            return True
        time.sleep(0.1)
    return False


@pytest.mark.extras
def test_a_script_that_hangs_is_stopped_with_its_children(project, check, monkeypatch):
    class Clock:
        """It jumps once the script waits."""

        def monotonic(self, ticks=iter(range(1, 10**6))):  # noqa: B008
            return next(ticks) * 400 * (project.root / "pids").exists()

    project.write("hang.py", HANGS)
    monkeypatch.setattr(process, "time", Clock())
    result = check("hang.py")
    assert (result["status"], "waiting for data" in result["message"]) == ("error", True)
    assert are_gone(project)


@pytest.mark.extras
def test_a_script_ends_when_gm_is_killed(project):
    project.cases(CASE)
    project.write("hang.py", HANGS)
    command = [sys.executable, "-m", "gm", "verify"]
    with subprocess.Popen(
        command, cwd=project.root, env=os.environ | {"WORDS": '["hang.py"]'}, start_new_session=True
    ) as own:
        while own.poll() is None and not (project.root / "pids").exists():
            time.sleep(0.1)
        os.killpg(own.pid, signal.SIGKILL)
    assert are_gone(project)


@pytest.mark.parametrize("words", [("train.py", 8), ("-m",)])
def test_its_words_are_checked(words):
    with pytest.raises(gm.GmError):
        gm.Script(*words)

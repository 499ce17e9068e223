"""Programs that know nothing of gm. Each pass of one is a process, so these tests share what they can."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from forks.launch import SERVERS
from runs import place

import gm
from gm.run.scripts import process

pytestmark = pytest.mark.slow
TRAIN = """
import copy, os, sys
import torch
from torch import nn
from helper import Net

change, path = sys.argv[1], os.path.join(os.environ["OUT"], "checkpoint")
assert not os.path.exists(path) and __name__ == "__main__"
open("starts", "a").write(".")
x = torch.randn(4, 8, 4, generator=torch.Generator().manual_seed(1))

def start():
    net = Net()
    decay = 0.011 if change == "decay" else 0.01
    return net, copy.deepcopy(net), torch.optim.AdamW(net.parameters(), weight_decay=decay)

teacher, (net, average, optimizer) = Net(), start()
for step, batch in enumerate(x[[0, 2, 1, 3]] if change == "order" else x):
    if step == 2 and change in ("resumed", "weights only", "not loaded"):
        torch.save([net.state_dict(), optimizer.state_dict(), average.state_dict()], path)
        (net, average, optimizer), saved = start(), torch.load(path)
        average.load_state_dict(saved[2])
        if change != "not loaded":
            net.load_state_dict(saved[0])
        if change != "weights only":
            optimizer.load_state_dict(saved[1])
    if step == 3 and change == "schedule":
        optimizer.param_groups[0]["lr"] *= 1.01

    def closure():
        optimizer.zero_grad()
        for part in batch.split(4 if change in ("undivided", "resumed") else 8):
            with torch.no_grad():
                target = teacher.body(part)
            ((net.body(part) - target).square().sum() / (len(part) if change == "undivided" else 8)).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.01 if change == "clipped" else 1.0)

    optimizer.step(closure)
    for kept, weight in zip(average.parameters(), net.parameters()):
        kept.data.lerp_(weight.data, 0.101 if change == "average" else 0.1)

for weight in net.parameters() if change == "clipped" else ():
    weight.data.mul_(1 + 1e-12)  # one more round of updates, as when a trainer moves its model back to the CPU

with torch.no_grad():
    test = x[0] * (1.001 if change == "other test" else 1)
    test = test[:-1] if change == "lost row" else test
    for part in () if change == "no test" else test.split(4 if change == "resumed" else 8):
        net.body(part)
"""
HELPER = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
"""


def test_a_script_that_trains(project, check, passes, monkeypatch):
    project.write("tools/train.py", TRAIN)
    project.write("tools/helper.py", HELPER)
    assert check("tools/train.py", "plain", records=True)["warnings"] == []
    assert len(passes()) <= 8
    with monkeypatch.context() as patch:
        patch.delenv(SERVERS)  # so that this launcher imports and ends as a user's does
        assert check("tools/train.py", "resumed")["status"] == "pass"
    assert len(passes()) <= 3
    result = check("tools/train.py", "decay")
    assert (*place(result), result["where"]) == ("fail", "model", 0, "update", "Net.body.0.weight")
    assert "weight_decay is 0.011 in place of 0.01" in result["diagnosis"]["summary"]


@pytest.fixture
def passes(project):
    def since_last_asked():
        log = project.root / "starts"
        found = log.read_text()
        log.unlink()
        return found

    return since_last_asked


@pytest.mark.extras
def test_its_forms_say_what_differs_first(project, check):
    project.write("tools/train.py", TRAIN)
    project.write("tools/helper.py", HELPER)
    expected = {
        "undivided": (0, "backward", "gradient"),
        "weights only": (2, "update", "state"),
        "not loaded": (2, "forward", "weights"),
        "order": (1, "forward", "batch"),
        "clipped": (0, "update", "gradient"),
        "schedule": (3, "update", "learning rate"),
        "average": (0, "update", "weights"),
        "lost row": (3, "forward", "evaluation"),
        "other test": (3, "forward", "evaluation"),
    }
    check("tools/train.py", "plain", records=True)
    results = check("tools/train.py", "plain", forms=[[change] for change in ("no test", *expected)])
    assert [each["status"] for each in results[:2]] == ["pass", "pass"]
    assert "(evaluation) went unchecked" in results[1]["warnings"][0]
    assert [ratio > 1 for ratio in results[3]["diagnosis"]["step_ratios"]] == [False, False, True, True]
    assert [(each["status"], each["cause"]) for each in results[2:]] == [("fail", "form")] * len(expected)
    assert [(each["step"], each["phase"], each["diagnosis"]["first"]) for each in results[2:]] == [*expected.values()]


@pytest.mark.extras
def test_two_scripts_need_no_golden(project):
    project.write("train.py", TRAIN)
    project.write("helper.py", HELPER)
    plain, resumed, lost = (
        gm.Script("train.py", each, env={"OUT": "{tmp}"}) for each in ("plain", "resumed", "weights only")
    )
    with project.entered():
        assert gm.assert_same(resumed, plain).sees < 1e-4
        with pytest.raises(gm.Mismatch, match="step 2, update") as caught:
            gm.assert_same(lost, plain)
    assert (caught.value.report.first, caught.value.report.where) == ("state", "Net.body.0.weight")
    assert not [each for each in psutil.Process().children() if "launcher" in " ".join(each.cmdline())]


@pytest.mark.parametrize(("other", "options"), [(abs, {}), (gm.Script("b.py"), {"inputs": 1})])
def test_a_script_is_compared_only_with_another(other, options):
    with pytest.raises(gm.GmError, match="A script"):
        gm.assert_same(gm.Script("a.py"), other, **options)


@pytest.mark.extras
def test_a_module_that_only_runs_a_model(project, check):
    kernel = gm.reference(lambda x: x.tanh(), torch.tanh)  # of another case, which is compiled
    torch.compile(lambda x: kernel(x) + 1, backend="eager")(torch.ones(2))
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


POLICY = """
import io, os, sys, time, torch

class Policy(torch.nn.Linear):
    def forward(self, x):
        mean = super().forward(x)
        scaled = mean if self.training else mean * float(sys.argv[1]) - torch.tensor([0.0, 2e4 * float(sys.argv[2])])
        return torch.distributions.Normal(scaled, 1.0) if "samples" in sys.argv else scaled, mean

os.chdir(os.path.dirname(__file__))
model, start = Policy(8, 2), time.time()
if "samples" not in sys.argv:
    model(torch.randn(4, 8))[0].square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
with torch.no_grad():
    model.eval()(torch.randn(4, 8))
torch.save({"elapsed": time.time() - start}, file := io.BytesIO())
torch.load(io.BytesIO(file.getvalue()))
"""


@pytest.mark.parametrize(
    ("recorded", "now"), [(["1", "0", "samples"], ["1.01", "0", "samples"]), (["1", "1"], ["1", "1.01"])]
)
def test_a_distribution_and_an_energy_are_checked(project, check, recorded, now):
    project.write("policy.py", POLICY)
    check("policy.py", *recorded, records=True)
    assert check("policy.py", *now)["status"] == "fail"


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
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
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
@pytest.mark.usefixtures("check")
def test_a_script_ends_when_gm_is_killed(project):
    project.write("hang.py", HANGS)
    command = [sys.executable, "-m", "gm", "verify"]
    with subprocess.Popen(
        command, cwd=project.root, env=os.environ | {"WORDS": '["hang.py"]'}, start_new_session=True
    ) as own:
        while own.poll() is None and not (project.root / "pids").exists():
            time.sleep(0.1)
        os.killpg(own.pid, signal.SIGKILL)
    assert are_gone(project)


@pytest.mark.parametrize(
    ("words", "options"), [(["a.py", 8], {}), (["-m"], {}), (["a.py"], {"processes": 0}), (["a.py"], {"env": "A=1"})]
)
def test_its_words_are_checked(words, options):
    with pytest.raises(gm.GmError):
        gm.Script(*words, **options)

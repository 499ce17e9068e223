"""An error in any function of gm's checks, probes or passes never ends as a pass."""

import collections
import contextlib
import inspect
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch

import gm
from gm.outcome import decide
from gm.run.blame import theirs

GM = Path(gm.__file__).parent
CHECKS = ("run", "judge", "compare", "outcome.py", "forms", "workflows/check")
RESTORING = ("run/settings.py", "run/state", "run/placement.py")  # an error there would spoil this process's torch
CASES = """
def net():
    return gm.seeded(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)))

@gm.case(backward=True, allow="random")
def one_pass():
    model = net().bfloat16()
    return lambda x: nn.functional.dropout(model(x), 0.1).float().topk(2), gm.randn(6, 4).bfloat16()

@gm.case(precisions="bf16")
def run():
    def train(x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            (loss := model(x).float().square().mean()).backward()
            optimizer.step()
            yield loss

    model = net()
    return train, gm.randn(6, 4)

@gm.case(forms=gm.Form("traced", lambda model, _: torch.fx.symbolic_trace(model)))
def form():
    return net().bfloat16(), gm.randn(6, 4).bfloat16()
"""
pytestmark = [pytest.mark.slow, pytest.mark.extras, pytest.mark.filterwarnings("ignore")]


@contextlib.contextmanager
def calls(places, failing=None, number=0):
    """Counts the calls of gm's functions in these places, and raises in one call of `failing`."""
    counts, wanted, left_out = (
        collections.Counter(),
        *(tuple(str(GM / p) for p in each) for each in (places, RESTORING)),
    )

    def trace(frame, *_):
        code = frame.f_code
        if code is failing or (failing is None and code.co_filename.startswith(wanted)):
            is_function = not code.co_flags & inspect.CO_GENERATOR and not code.co_name.startswith("<")
            if is_function and not code.co_filename.startswith(left_out) and code is not theirs.__code__:
                counts[code] += 1
                if code is failing and counts[code] == number:
                    raise RuntimeError("injected")

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield counts
    finally:
        sys.settrace(before)


def survivors(command, places):
    """The functions whose error the command has exited with 0 after, and how many were tried."""
    command().expect(0)  # which fills the caches
    with calls(places) as counts:
        command().expect(0)
    chance, found = random.Random(0), []
    for code, count in counts.items():
        with calls(places, code, number := chance.randint(1, count)) as seen:
            done = command()
        if seen[code] >= number and done.code == 0:
            found.append(f"{Path(code.co_filename).name}: {code.co_name}, call {number}")
    return found, len(counts)


@pytest.mark.parametrize(
    ("case", "places"), [("one_pass", CHECKS), ("run", ("judge", "run/steps")), ("form", ("forms", "measure"))]
)
def test_in_a_check(project, case, places):
    project.cases(CASES)
    project.record(case)
    found, tried = survivors(lambda: project.gm("verify", case, "--deep"), places)
    assert not found and tried > 40


@pytest.mark.parametrize("case", ["one_pass", "run"])
def test_in_a_recording(project, case):
    def record():
        for folder in (case, ".pending"):
            shutil.rmtree(project.root / "goldens" / folder, ignore_errors=True)
        return project.gm("regenerate", case)

    project.cases(CASES)
    found, tried = survivors(record, ("measure",))
    assert not found and tried > 40


def test_a_model_that_catches_the_error_does_not_hide_it(project, monkeypatch):
    project.cases(
        """
        def tolerant(x):
            try:
                x.sin()
            except Exception:
                pass
            return x.cos()

        gm.case(name="net")(lambda: (tolerant, gm.randn(64)))
        """
    )
    project.record()
    original = gm.run.exact.Exact.operator
    monkeypatch.setattr(
        gm.run.exact.Exact,
        "operator",
        lambda own, call, proceed: 1 / (call.operator.name != "sin") and original(own, call, proceed),
    )
    result = project.gm("verify", "--deep", "--json").expect(1).result
    assert (result["status"], result["cause"]) == ("fail", "inconclusive") and not project.pending()
    assert "gm itself failed" in result["diagnosis"]["summary"]


UNWATCHABLE = """
import os

def model(x):
    noise = torch.rand(64, generator=torch.Generator().manual_seed(0))
    assert not (os.environ.get("SHY") and torch._C._len_torch_dispatch_stack())
    return x.sin() + noise * {noise}

gm.case(name="net", allow={allow!r})(lambda: (model, gm.randn(64)))
"""


def test_a_model_that_stops_running_under_a_check_is_inconclusive(project, monkeypatch):
    project.cases(UNWATCHABLE.format(noise=0, allow=()).replace("noise = ", "noise = 0 # "))
    project.record()
    monkeypatch.setenv("SHY", "1")
    assert project.gm("verify", "--deep", "--json").expect(1).result["cause"] == "inconclusive"
    project.gm("verify", "--no-deep").expect(0)


def test_draws_that_cannot_be_made_portable_are_not_recorded_unasked(project, monkeypatch):
    monkeypatch.setenv("SHY", "1")
    project.cases(UNWATCHABLE.format(noise=1, allow=()))
    result = project.gm("regenerate", "--json").expect(1).result
    assert (result["status"], result["cause"]) == ("refused", "blunt")
    project.cases(UNWATCHABLE.format(noise=1, allow="blunt"))
    assert "torch's own draws" in project.record().result["warnings"][0]


def test_running_out_of_memory_is_not_taken_for_a_missing_kernel(project, monkeypatch):
    project.net()
    project.record()
    run = gm.run.operators.Call.run

    def short_of_memory(call):
        if call.operator.name == "addmm" and call.args[1].dtype == torch.float64:
            theirs(torch.empty, 1 << 60)
        return run(call)

    monkeypatch.setattr(gm.run.operators.Call, "run", short_of_memory)
    assert project.gm("verify", "--deep", "--json").expect(1).result["cause"] == "inconclusive"


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [
        ({"output": "passed"}, "pass"),
        ({"output": "excused", "reference": "passed", "operators": "passed"}, "pass"),
        ({"output": "passed", "reference": "unavailable"}, "inconclusive"),
        ({"output": "excused", "reference": "passed", "operators": "unavailable"}, "inconclusive"),
        ({}, "inconclusive"),
        ({"output": "excused"}, "fail"),
        ({"output": "failed", "reference": "unavailable"}, "fail"),
    ],
)
def test_the_verdict(outcomes, verdict):
    assert decide(outcomes) == verdict

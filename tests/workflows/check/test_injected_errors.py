"""An error in any function of gm's checks, probes or passes never ends as a pass."""

import pytest
import torch
from injection import survivors

import gm
from gm.outcome import decide
from gm.run.blame import theirs

CHECKS = ("run", "judge", "compare", "outcome.py", "forms", "workflows/check")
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


@pytest.mark.parametrize(
    ("case", "places"), [("one_pass", CHECKS), ("run", ("judge", "run/steps")), ("form", ("forms", "measure"))]
)
def test_in_a_check(project, case, places):
    project.cases(CASES)
    project.record(case)
    found, tried = survivors(project, ("verify", case, "--deep"), places)
    assert not found and tried > 40


@pytest.mark.parametrize("case", ["one_pass", "run"])
def test_in_a_recording(project, case):
    project.cases(CASES)
    found, tried = survivors(project, ("regenerate", case), ("measure",))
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
    monkeypatch.setattr(gm.run.runner.Runner, "may_call_kernels", True)  # as after a case that has declared one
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

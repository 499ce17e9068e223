"""Each cause, shown on a CPU. tests/test_gpu.py has those that need a GPU."""

import secrets
import sys
from pathlib import Path

import pytest
import torch
from sandbox import SSE, another_torch
from torch import nn

import gm
from gm.diagnosis.fresh_process import repeats_in_subprocess

NETWORK = """
import os
from collections import OrderedDict

class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.inner, self.act, self.outer = nn.Linear(16, 16), act, nn.Linear(16, 16)

    def forward(self, x):
        return x + self.outer(self.act(self.inner(x)))

@gm.case(backward={backward})
def net():
    shared, twice = nn.ReLU(inplace=True), nn.Linear(16, 16)
    parts = OrderedDict(one=Block(shared), again=twice, two=Block(shared), same=twice)
    parts.update(drop=nn.Dropout(), head=nn.Linear(16, 8))
    model, x = gm.seeded(nn.Sequential(parts)).eval(), gm.randn(32, 16)
    {change}
    return model, x
"""


def failure(project, change, *flags, before="pass", backward=False):
    project.cases(NETWORK.format(change=before, backward=backward))
    project.record()
    project.cases(NETWORK.format(change=change, backward=backward))
    return project.gm("verify", "--json", *flags).expect(1).result


def wrapped(module, expression):
    return f"model.{module}.forward = lambda x, own=model.{module}.forward: {expression}"


RENAME = "model = nn.Sequential(OrderedDict((name.upper(), part) for name, part in model._modules.items()))"
CAUSES = {
    "shape": ("x = x[:4]", "structure", "output"),
    "one weight": ("model.two.inner.weight.data[3, 4] += 0.01", "weights", "two.inner.weight"),
    "swapped rows": ("w = model.again.weight.data; w[[0, 1]] = w[[1, 0]]", "weights", "again.weight"),
    "input": ("x[0, 0] += 0.01", "inputs", "input.0"),
    "dropout": ("model.drop.train()", "random", "drop"),
    "hidden state": (
        wrapped("two.outer", "own(x) + int.from_bytes(os.urandom(4), 'big') / 2**32"),
        "nondeterministic",
        "two.outer",
    ),
    "own autocast": (wrapped("head", "torch.autocast('cpu', torch.bfloat16)(own)(x).float()"), "precision", "autocast"),
    "oneDNN": (wrapped("two.inner", "own(x) + 0.01 * torch.backends.mkldnn.enabled"), "backend", "oneDNN in two.inner"),
    "layer": (wrapped("two.inner", "own(x) * 1.001"), "model", "two.inner"),
    "added cast": (wrapped("two.inner", "own(x).half().float()"), "precision", "two.inner"),
    "lost accuracy": (wrapped("two.inner", "own(x) + 1e4 - 1e4"), "precision", "two.inner"),
    "code between children": (wrapped("two", "own(x * 1.001)"), "model", "two"),
    "shared in-place module": ("model.two.act = nn.LeakyReLU(inplace=True)", "model", "two.act"),
    "inserted module": ("model._modules.update(new=nn.Tanh(), head=model._modules.pop('head'))", "model", "new"),
    "renamed modules": (wrapped("two.inner", "own(x) * 1.001") + "; " + RENAME, "model", "TWO.inner"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CAUSES)
def test_the_cause_and_its_place(project, name):
    change, cause, where = CAUSES[name]
    result = failure(project, change)
    assert (result["cause"], result["where"]) == (cause, where), result["diagnosis"]
    assert result["diagnosis"].get("passes", 0) <= 20


@pytest.mark.slow
def test_a_fault_in_the_backward_pass_alone_names_its_module(project):
    result = failure(project, wrapped("one.outer", "(lambda y: y * 2 - y.detach())(own(x))"), backward=True)
    assert (result["cause"], result["where"]) == ("model", "one.outer")


def test_a_module_whose_rows_noise_reorders_is_still_named(project):
    case = """
    class Best(nn.Module):
        def forward(self, x):
            score = (x[:, 0] + 3) * 0.7 - x[:, 0] * 0.7
            return x[score.argsort()] * {}

    @gm.case(compare=gm.Unordered())
    def best():
        return nn.Sequential(nn.Tanh(), Best()), gm.randn(50, 4)
    """
    project.cases(case.format(1))
    project.record()
    project.cases(case.format(1.01))
    assert project.gm("verify", "--json").expect(1).result["where"] == "1"


@pytest.mark.slow
def test_a_failure_fits_a_screen_and_diagnose_shows_all(project):
    failure(project, wrapped("two.inner", "own(x) * 1.01"), backward=True)
    lines = project.gm("verify").expect(1).out.splitlines()
    assert len(lines) <= 24 and any("more outputs" in line for line in lines)
    full = project.gm("diagnose", "net").expect(1).out
    assert "grad.one.inner.bias" in full and "more outputs" not in full
    rows = {line.split()[0]: line.endswith("over") for line in full.splitlines() if "(Linear)  " in line}
    assert rows["two.inner"] and not rows["one.inner"]


def test_diagnose_on_a_passing_case(recorded):
    assert "act (ReLU)" in recorded.gm("diagnose", "net").expect(0).out


def test_no_diagnose_skips_it(project):
    result = failure(project, wrapped("head", "own(x) * 2"), "--no-diagnose")
    assert (result["status"], result["cause"], result["diagnosis"]) == ("fail", None, None)


def test_a_tolerance_below_the_noise_is_not_blamed_on_the_model(project):
    case = "@gm.case(tolerance=0)\ndef total():\n    return lambda x: x{}.sum(1), gm.randn(9, 999)"
    project.cases(case.format(""))
    project.record()
    project.cases(case.format(".flip(1)"))
    result = project.gm("verify", "--json").expect(1).result
    assert result["cause"] == "unknown" and "your tolerance" in result["diagnosis"]["summary"]


POLICY = """
class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.mean = (self.mean * self.count + x.sum(0)) / (self.count + len(x))
            self.count += len(x)
        return x - self.mean

class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.normaliser, self.drop, self.actor = Normaliser(), nn.Dropout(), nn.Linear(8, 4)

    def forward(self, x):
        return self.actor(self.drop(self.normaliser(x)))

@gm.case
def policy():
    model, x = gm.seeded(Policy()).eval(), (gm.rand(8, 8) * 16).floor()
    {}
    return model, torch.cat([x, -x])
"""


@pytest.mark.parametrize(
    ("left_on", "cause", "where"), [("normaliser", "stateful", "normaliser.count"), ("drop", "random", "drop")]
)
def test_a_policy_network_left_in_training_mode(project, left_on, cause, where):
    project.cases(POLICY.format(f"model.{left_on}.train()"))
    refused = project.gm("regenerate", "--json").expect(1).result
    assert (refused["status"], refused["cause"], refused["where"]) == ("refused", cause, where)
    assert f'allow=("{cause}",)' in refused["message"]

    project.cases(POLICY.format("pass"))
    project.record()
    project.cases(POLICY.format(f"model.{left_on}.train()"))
    failed = project.gm("verify", "--json").expect(1).result
    assert (failed["status"], failed["cause"], failed["where"]) == ("fail", cause, where)
    assert bool(failed["differences"]) == (cause == "random"), "the normaliser's output is equal, and it still fails"


def test_a_parameter_that_changes_through_data_is_stateful(project):
    result = failure(project, wrapped("head", "(model.head.bias.data.add_(1), own(x))[1]"))
    assert (result["cause"], result["where"]) == ("stateful", "head.bias")


def test_diagnose_needs_no_golden_and_leaves_everything_as_it_was():
    model, x = gm.seeded(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())), gm.randn(16, 8)
    state, random = {name: t.clone() for name, t in model.state_dict().items()}, torch.get_rng_state()
    assert (gm.diagnose(model, x).cause, gm.diagnose(model, x).where) == ("stateful", "1.running_mean")
    model[1].eval()
    assert (gm.diagnose(model, x).cause, gm.diagnose(model, x).where) == ("random", "2")
    assert "no fault found" in str(gm.diagnose(model.eval(), x, backward=True))
    with torch.autocast("cpu", torch.bfloat16):
        report = gm.diagnose(model, x)
    assert (report.cause, report.where) == ("precision", "autocast") and "strict fp32 -> agrees" in str(report)

    gm.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert (
        torch.equal(random, torch.get_rng_state()) and torch.backends.cudnn.allow_tf32 and torch.backends.mkldnn.enabled
    )
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.skipif(not hasattr(torch, "compile"), reason="torch is older than torch.compile")
def test_a_fault_of_the_compiler_is_not_blamed_on_a_switch():
    model = torch.compile(
        gm.seeded(nn.Sequential(nn.Linear(8, 8))), backend=lambda graph, _: lambda *x: [y * 1.01 for y in graph(*x)]
    )
    report = gm.diagnose(model, gm.randn(16, 8))
    assert (report.cause, report.where) == ("backend", "torch.compile")


def test_the_subprocess_for_cublas_tells_repeats_from_differences(recorded):
    recorded.cases(
        "import time\n@gm.case\ndef clock():\n    return lambda x: x * time.perf_counter_ns(), torch.ones(2).double()"
    )
    found = [
        repeats_in_subprocess(recorded.root, name, torch.device("cpu"), "fp32") for name in ("net", "clock", "absent")
    ]
    assert found == [True, False, None]


def test_other_initial_weights_name_the_version_and_can_diverge(project):
    project.net()
    project.record()
    project.net(seed=1)
    with another_torch("99.0.0"):
        failed = project.gm("verify").expect(1).out
        assert "weights changed, in first.weight" in failed and "-> 99.0.0" in failed and "--diverge" in failed
        assert project.gm("regenerate", "-m", "new initialiser", "--json").expect(1).result["needs"] == "choice"
        assert project.gm("accept", "-m", "new initialiser", "--diverge", "--json").expect(0).result["divergent"]
        assert "divergent" in project.gm("verify").expect(0).out
    with another_torch("99.1.0"):
        assert project.gm("regenerate", "--json").expect(0).result["divergent"], "it inherits the mark"
    project.net()
    assert not project.gm("verify", "--json").expect(0).result["divergent"]
    project.net(seed=2)
    assert "cannot diverge" in project.gm("regenerate", "-m", "x", "--diverge").expect(1).out


CONVNEXT = """
import torchvision

@gm.case
def convnext():
    stage = torchvision.models.convnext.CNBlockConfig
    stages = [stage(96, 192, 1), stage(192, 384, 1), stage(384, None, 1)]
    return torchvision.models.ConvNeXt(stages, num_classes=100).eval(), torch.rand(2, 3, 32, 32)
"""
OLDEST = Path(__file__).parents[2] / ".venv-oldest/bin/python"


@pytest.mark.slow
def test_last_bit_changes_of_the_weights_are_no_alarm(project):
    project.cases(CONVNEXT)
    project.record()
    project.gm_process("verify", **SSE).expect(0)
    project.cases(
        CONVNEXT.replace(
            "    return", "    torchvision.models.convnext.LayerNorm2d.forward = lambda self, x: x\n    return"
        )
    )
    assert project.gm_process("verify", "--json", **SSE).expect(1).result["cause"] == "model"


@pytest.mark.extras
@pytest.mark.skipif(
    not OLDEST.exists() or torch.__version__ < (2, 14), reason="needs torch 2.14 and `make test-oldest`'s environment"
)
def test_convnext_recorded_on_an_old_torch(project):
    project.cases(CONVNEXT)
    project.run(OLDEST, "-m", "gm", "regenerate", "--no-accept", PYTHONPATH=str(OLDEST.parents[2])).expect(0)
    project.gm("accept").expect(0)
    result = project.run(sys.executable, "-m", "gm", "verify", "--json").expect(1).result
    assert (result["cause"], result["where"]) == ("weights", "features.0.0.weight")
    assert "torch 1.13.1 -> 2." in result["diagnosis"]["summary"]


SWAPPED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.act, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Threshold(0, {}), nn.Linear(8, 8)

    def forward(self, x):
        {}
        return self.last(self.act(q * k))

@gm.case
def net():
    return gm.seeded(Net()), gm.randn(4, 8)
"""


@pytest.mark.parametrize("value", ["0.1", "float('nan')"])
def test_calls_that_trade_places_do_not_take_the_blame(project, value):
    project.cases(SWAPPED.format(0, "q, k = self.q(x), self.k(x)"))
    project.record()
    project.cases(SWAPPED.format(value, "k, q = self.k(x), self.q(x)"))
    assert project.gm("verify", "--json").expect(1).result["where"] == "act"


def test_a_hidden_draw_is_not_measured_as_noise_without_a_golden():
    class Shaky(nn.Module):
        def forward(self, x):
            return x + secrets.randbits(32) / 2**32

    report = gm.diagnose(nn.Sequential(nn.Tanh(), Shaky(), nn.Tanh()), gm.randn(8, 8))
    assert (report.cause, report.where) == ("nondeterministic", "1")


def test_a_model_without_a_golden_is_not_cleared_of_nan():
    assert "output holds NaN" in gm.diagnose(torch.log, gm.randn(8)).summary

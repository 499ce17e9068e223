"""Kernels that are wrong only at 16 bits, and code that has lost accuracy."""

import ctypes
import sys

import pytest
import torch
from deep_cases import sums_16_bits_soundly, verdict
from forks.launch import SERVERS
from tiny_models import after, language_model, summed_in_16_bits, with_a_bad_tile
from torch import nn
from torch.nn import functional as F

import gm

pytestmark = sums_16_bits_soundly
SHORT = (torch.bfloat16, torch.float16)
WRONG = {
    "sums": summed_in_16_bits,
    "tile": lambda x, weight: with_a_bad_tile(F.linear(x, weight)),
    "gain": lambda x, weight: F.linear(x, weight) * 1.02,
}
LIBRARY = torch.library.Library("gm_tests", "DEF")
LIBRARY.define("product(Tensor x, Tensor weight, str fault) -> Tensor")
LIBRARY.impl(
    "product",
    lambda x, weight, fault: WRONG[fault](x, weight) if fault and x.dtype in SHORT else F.linear(x, weight),
    "CompositeExplicitAutograd",
)


def with_kernel(way, fault, dtype=torch.bfloat16):
    model, tokens = language_model(dtype)
    layer = model.mlp[2]

    def forward(x):
        weight = layer.weight.to(x.dtype)
        if way == "operator":
            return torch.ops.gm_tests.product(x, weight, fault or "")
        return WRONG[fault](x, weight) if fault and x.dtype in SHORT else F.linear(x, weight)

    layer.forward = forward
    return model, tokens


@pytest.mark.slow
@pytest.mark.parametrize("way", ["operator", "branch"])
def test_a_wrong_kernel_is_named(changed, way):
    case = changed(lambda fault: with_kernel(way, fault))
    for fault in WRONG:
        result = case.result(fault)
        only_rounds = (way, fault) == ("branch", "sums")
        assert verdict(result) == ("fail", "precision" if only_rounds else "backend", "mlp.2"), fault
        assert result["operator"] == ("gm_tests.product" if way == "operator" else None)
        assert result["checks"] == ["output", "reference", "operators"][: 3 if way == "operator" or only_rounds else 2]


@pytest.mark.slow
def test_a_wrong_kernel_under_autocast_can_only_diverge(changed):
    case = changed(lambda fault: with_kernel("operator", fault, torch.float32), precisions=("fp32", "bf16"))
    results = case.results("sums")
    assert [results[precision]["cause"] for precision in ("fp32", "bf16")] == [None, "backend"]
    project = case.project
    assert "choice" in [result["needs"] for result in project.gm("accept", "-m", "why", "--json").expect(1).results]
    project.gm("accept", "-m", "a known fault", "--diverge").expect(0)
    assert case.result("sums", "--deep")["status"] == "pass"
    assert case.result("tile")["status"] == "fail", "only that much was accepted"


@pytest.mark.slow
def test_an_unsound_operator_is_not_recorded_unasked(changed):
    case = changed(lambda fault: with_kernel("operator", fault))
    for path in (case.project.root / "goldens/case").iterdir():
        path.unlink()
    refused = case.use("gain").gm("regenerate", "--json").expect(1).result
    assert (*verdict(refused), refused["operator"]) == ("refused", "backend", "mlp.2", "gm_tests.product")
    case.project.gm("regenerate", "--no-deep").expect(0)
    assert case.result("gain", "--deep")["status"] == "pass"


REPRO = """
import os
from torch.nn import functional as F

def activation(x):
    return F.gelu(x) * 1.02 if os.path.exists("broken") and x.dtype == torch.bfloat16 else F.gelu(x)

library = torch.library.Library("repro_{way}", "FRAGMENT")
if not hasattr(torch.ops.repro_{way}, "gelu"):
    library.define("gelu(Tensor x) -> Tensor")
    library.impl("gelu", activation, "CompositeExplicitAutograd")
    torch.kept_{way} = library

class Activation(nn.Module):
    def forward(self, x):
        return torch.ops.repro_{way}.gelu(x) if "{way}" == "operator" else activation(x)

@gm.case
def net():
    return gm.seeded(nn.Sequential(nn.Linear(32, 32), Activation())).bfloat16(), gm.randn(16, 32).bfloat16()
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["operator", "branch"])
def test_the_script_shows_the_fault_until_it_is_mended(project, way, monkeypatch):
    project.cases(REPRO.format(way=way))
    project.record()
    marker = project.write("broken", "")
    assert "out/repro.py shows" in project.gm("diagnose", "net", "--repro", "out").expect(1).out
    assert "DIFFERS" in project.run(sys.executable, "out/repro.py").expect(1).out
    marker.unlink()
    monkeypatch.delenv(SERVERS)  # the script must import all that it needs
    assert "agrees" in project.run(sys.executable, "out/repro.py").expect(0).out


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("experts", [False, True], ids=["dense", "experts"])
def test_an_angle_that_is_newly_cast_is_no_tie(changed, dtype, experts):
    case = changed(lambda short: language_model(dtype, 64, short_angle=short, experts=experts))
    assert verdict(case.result()) == ("fail", "precision", "rotary")


class Norm(nn.Module):
    def __init__(self, cancels):
        super().__init__()
        self.cancels = cancels

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean * mean if self.cancels else (x - mean).square().mean(-1, True)
        return (x - mean) * (variance.abs() + 1e-5).rsqrt()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 100), (torch.bfloat16, 6)])
def test_a_variance_that_cancels_is_no_tie(changed, dtype, offset):
    def build(cancels):
        model = gm.seeded(nn.Sequential(Norm(cancels), nn.Linear(64, 64), nn.ReLU())).to(dtype)
        after(model, lambda y: y.topk(8).values)
        return model, (gm.randn(32, 64) + offset).to(dtype)

    result = changed(build).result()
    assert verdict(result) == ("fail", "precision", "0")


def test_a_product_that_cancels_is_sound(changed):
    def build(_):
        x, weight = gm.randn(16, 64), gm.randn(64, 16)
        return lambda x, w: x @ w, (torch.cat([x, -x + 1e-4], 1), torch.cat([weight, weight]))

    assert changed(build, allow="blunt").result(False, "--deep")["status"] == "pass"


@pytest.mark.parametrize("way", ["branch", "constant"])
def test_one_huge_channel_hides_no_wrong_kernel(changed, way):
    class Scale(nn.Module):
        gain = 1

        def forward(self, x):
            if way == "constant":
                return torch.cat([x[:, :1], x[:, 1:] * (self.gain if x.dtype in SHORT else 1)], 1)
            if x.dtype in SHORT and self.gain != 1:
                return torch.cat([x[:, :1], x[:, 1:] * self.gain], 1)
            return x.clone()

    def build(gain):
        model = gm.seeded(nn.Sequential(nn.Linear(32, 32), Scale()))
        model[0].weight.data[0] *= 1000
        model[1].gain = gain or 1
        return model.bfloat16(), gm.randn(16, 32).bfloat16()

    case = changed(build)
    assert verdict(case.result(1.03)) == ("fail", "backend", "1")
    assert verdict(case.result(1.001)) == ("fail", "backend", "1")


@pytest.mark.slow
def test_a_branch_on_a_weights_dtype_is_a_kernel_too(changed):
    def build(fault):
        model, tokens = language_model(torch.bfloat16)
        after(model.mlp, lambda y: y * 1.02 if fault and model.head.weight.dtype in SHORT else y)
        return model, tokens

    assert verdict(changed(build).result()) == ("fail", "backend", "mlp")


def test_an_unsound_operator_is_found_without_a_golden():
    report = gm.diagnose(*with_kernel("operator", "gain"))
    assert (report.cause, report.where) == ("backend", "mlp.2") and "gm_tests.product" in report.summary


LIBRARY.define("pair(Tensor x, float gain) -> (Tensor, Tensor)")
LIBRARY.impl(
    "pair", lambda x, gain: (x.sin(), x.cos() * (gain if x.dtype in SHORT else 1)), "CompositeExplicitAutograd"
)


def test_each_result_of_an_operator_is_judged():
    x = gm.randn(256).bfloat16()
    assert gm.diagnose(lambda x: sum(torch.ops.gm_tests.pair(x, 1.0)), x).cause is None
    assert gm.diagnose(lambda x: sum(torch.ops.gm_tests.pair(x, 1.02)), x).where == "gm_tests.pair"


def test_an_unseen_kernel_that_is_another_function_than_its_stand_in_is_refused(project):
    project.cases(
        """
        import ctypes

        class Kernel(nn.Module):
            def forward(self, x):
                if x.dtype != torch.bfloat16:
                    return x.sin()
                source, out = x.tanh(), torch.empty_like(x)
                ctypes.memmove(out.data_ptr(), source.data_ptr(), 2 * x.numel())
                return out

        gm.case(name="net")(lambda: (nn.Sequential(Kernel()), gm.randn(256).bfloat16() / 2))
        """
    )
    result = project.gm("regenerate", "--json").expect(1).result
    assert (result["status"], result["cause"]) == ("refused", "blunt") and "a kernel in 0" in result["message"]


def test_so_is_one_that_works_in_place_on_what_another_module_has_made(changed):
    def build(_):
        layer = gm.seeded(nn.Linear(16, 16)).bfloat16()

        def run(x):
            ctypes.c_uint16.from_address((y := layer(x)).data_ptr() + 6).value ^= 0x8000  # a sign, at 16 bits only
            return y + 1

        return run, gm.randn(4, 16).bfloat16()

    result = changed(build, records=False).project.gm("regenerate", "--json").expect(1).result
    assert (result["status"], result["cause"]) == ("refused", "blunt") and "a kernel in the model" in result["message"]

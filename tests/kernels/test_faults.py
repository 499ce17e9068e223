"""A kernel against its formula: at a first recording, and against a golden."""

import sys

import pytest
import torch
from deep_cases import sums_16_bits_soundly, verdict
from own_kernels import Layer, around, norm_function, rms_norm, trained, with_norm
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gm

pytestmark = sums_16_bits_soundly
FAULTS = {
    "result": ("forward", "its result"),
    "tail": ("forward", "its result"),
    "unwritten": ("forward", "its result holds NaN"),
    "scratch": ("forward", "overwrites its argument `x`"),
    "x": ("backward", "the gradient of `x`"),
    "weight": ("backward", "the gradient of `weight`"),
    "sum": ("backward", "the gradient of `weight`"),
    "forgets": ("backward", "the gradient of `weight`"),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_never_recorded(at_first, project, fault, dtype):
    result = at_first(lambda _: with_norm(fault, dtype), backward=True)
    assert (*verdict(result), result["operator"]) == ("refused", "backend", "norm", "Norm")
    assert result["phase"] == FAULTS[fault][0]
    assert FAULTS[fault][1] in result["message"]
    assert project.gm("regenerate", "--no-deep", "--json").result["status"] == "refused"
    assert not project.pending()


def test_a_golden_sees_a_gain_far_below_one_rounding(changed):
    case = changed(lambda fault: with_norm(fault, gain=1.0015), backward=True)
    healthy = case.result(False)
    assert (healthy["status"], healthy["stood_in"]) == ("pass", [])
    for fault in ("result", "x"):
        result = case.result(fault)
        assert (*verdict(result), result["operator"], result["recordable"]) == ("fail", "backend", "norm", "Norm", True)


def test_sees_is_a_gain_that_fails(changed):
    gains = {}
    case = changed(lambda fault: with_norm(fault, gain=gains.get(fault, 1)))
    gains["result"] = 1 + 1.1 * case.result(False)["sees"]
    assert gains["result"] <= 1.0011
    assert verdict(case.result("result")) == ("fail", "backend", "norm")


def test_a_failure_leaves_no_candidate(changed, project):
    result = changed(with_norm, backward=True).result("x")
    assert (*verdict(result), result["phase"], result["recordable"]) == ("fail", "backend", "norm", "backward", False)
    assert not project.pending()


class Transposed(Layer):
    def forward(self, x):
        return (super().forward(x).T.contiguous() * 2).T


class Residual(Layer):
    def forward(self, x):
        return x + super().forward(x * 2)


@pytest.mark.parametrize(("fault", "kind"), [("strides", Transposed), ("reuses", Residual)])
@pytest.mark.parametrize("is_reached", [False, True])
def test_only_a_fault_that_the_calls_reach_counts(at_first, fault, kind, is_reached):
    def build(_):
        return around((kind if is_reached else Layer)(gm.reference(norm_function(fault).apply, rms_norm)))

    result = at_first(build, backward=True)
    assert result["status"] == ("refused" if is_reached else "written")
    assert result["phase"] == ("backward" if is_reached else None)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(changed, reentrant):
    def build(fault):
        model, x = with_norm(fault)
        return lambda x: checkpoint(model, x, use_reentrant=reentrant), x

    case = changed(build, backward=True)
    assert case.result(False, "--deep")["status"] == "pass"
    assert verdict(case.result("x")) == ("fail", "backend", "norm")


@pytest.mark.slow
def test_every_step_of_a_run_is_judged(changed):
    def build(fault):
        healthy, faulty = (gm.reference(norm_function(each).apply, rms_norm) for each in (None, fault))
        model, x = around(Layer(healthy))

        def run(x):
            model.norm.kernel = healthy
            for step, loss in enumerate(trained(model, x, 7)[0](x)):
                model.norm.kernel = faulty if step == 4 else healthy
                yield loss

        return run, x

    case = changed(build)
    assert case.result(False, "--deep")["status"] == "pass"
    result = case.result("weight")
    assert (*verdict(result), result["step"], result["phase"]) == ("fail", "backend", "norm", 5, "backward")


def test_a_kernel_that_drops_its_gradient_is_refused(at_first):
    def build(_):
        kernel = gm.reference(lambda *args: rms_norm(*args).detach(), rms_norm)
        return around(Residual(kernel))

    result = at_first(build, backward=True)
    assert (*verdict(result), result["phase"]) == ("refused", "backend", "norm", "backward")


def test_a_changed_formula_and_kernel_are_a_change_of_the_model(changed):
    def build(is_changed):
        gain = 1.01 if is_changed else 1
        kernel = gm.reference(norm_function("result", gain).apply, lambda *args: rms_norm(*args) * gain)
        return around(Layer(kernel), torch.float32)

    assert verdict(changed(build).result()) == ("fail", "model", "norm")


def test_ties_inside_a_kernel_are_no_fault(changed):
    def formula(x, weight, _):
        values, indices = (x * weight).topk(4)
        return values, indices

    def build(gain):
        def kernel(x, weight, _):
            values, indices = (x.float() * weight.float()).flip(-1).topk(4)
            return (values * (gain or 1)).to(x.dtype), 63 - indices

        routed = gm.reference(kernel, formula)
        return around(Layer(lambda *args: torch.zeros_like(args[0]).scatter(1, *routed(*args)[::-1])))

    case = changed(build, backward=True)
    assert case.result(False, "--deep")["status"] == "pass"
    assert verdict(case.result(1.01)) == ("fail", "backend", "norm")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["result", "row", "weight", "unwritten", "scratch", "strides", "reuses"])
def test_the_script_shows_the_fault_until_it_is_mended(project, fault, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.setenv("FAULT", fault)
    project.cases(
        """
        import os
        from own_kernels import Layer, around, norm_function, rms_norm

        class Own(Layer):
            def forward(self, x):
                y = super().forward(x * 2)
                return (y.T.contiguous() * 2).T if os.environ["WAY"] == "strides" else x + y

        @gm.case(backward=True)
        def case():
            return around(Own(gm.reference(norm_function(os.environ["FAULT"]).apply, rms_norm)))
        """
    )
    monkeypatch.setenv("WAY", fault)
    assert "gm diagnose case --repro DIR" in project.gm("regenerate").expect(1).text
    result = project.gm("diagnose", "case", "--repro", "out", "--json").result
    assert (result["cause"], result["warnings"]) == ("backend", [])
    assert "DIFFERS" in project.run(sys.executable, "out/repro.py").expect(1).out
    assert "agrees" in project.run(sys.executable, "out/repro.py", FAULT="").expect(0).out


def test_diagnose_needs_no_golden():
    report = gm.diagnose(*with_norm("x"), backward=True)
    assert (report.cause, report.where, report.phase) == ("backend", "norm", "backward")


def with_activation(kernel, formula=F.silu, dtype=torch.bfloat16):
    declared = gm.reference(kernel, formula)
    return around(Layer(lambda x, *_: declared(x)), dtype)


@pytest.mark.parametrize(("index", "words"), [(-1, "row 255"), ((..., 3), "column 3")])
def test_one_row_or_column_that_is_off(at_first, index, words):
    def kernel(x):
        gains = torch.ones(x.shape)
        gains[index] = 1.015
        return (F.silu(x.float()) * gains).to(x.dtype)

    result = at_first(lambda _: with_activation(kernel))
    assert verdict(result) == ("refused", "backend", "norm")
    assert words in result["message"]


def sharing_a_workspace():
    workspace = torch.zeros(256, 64)
    kernel = gm.reference(lambda x: workspace.copy_(x * 2), lambda x: x * 2)
    return around(Layer(lambda x, *_: kernel(x) + kernel(x.sin())), torch.float32)


def writing_beyond():
    def clear(part):
        part.as_strided((len(part) + 8, 64), (64, 1)).zero_()

    def formula(part):
        part.zero_()

    kernel = gm.reference(clear, formula)
    return around(Layer(lambda x, *_: kernel(x[:16]) or x), torch.float32)


def without_a_second_derivative():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, upstream):
            return 2 * upstream * ctx.saved_tensors[0].detach()

    gm.reference(Square, lambda x: x * x)
    penalty = Layer(lambda x, *_: torch.autograd.grad(Square.apply(x).sin().sum(), x, create_graph=True)[0])
    return trained(*around(penalty, torch.float32))


@pytest.mark.parametrize("build", [sharing_a_workspace, writing_beyond, without_a_second_derivative])
def test_a_fault_that_no_single_call_shows(at_first, build):
    result = at_first(lambda _: build())
    assert (result["status"], result["cause"]) == ("refused", "backend")


@pytest.mark.parametrize("is_written", [True, False])
def test_padding_may_stay_unwritten_if_the_formula_leaves_it(at_first, is_written):
    def padded(x, fill=torch.empty):
        result = fill(len(x) + 8, 64)
        result[: len(x)] = x.tanh()
        return result

    kernel = gm.reference(lambda x: padded(x), lambda x: padded(x, torch.zeros if is_written else torch.empty))
    result = at_first(lambda _: around(Layer(lambda x, *_: kernel(x)[: len(x)]), torch.float32))
    assert result["status"] == ("refused" if is_written else "written")


@pytest.mark.skipif(not hasattr(F, "scaled_dot_product_attention"), reason="needs fused attention")
def test_flash_attention_may_start_its_backward_pass_from_its_rounded_result(changed):
    def formula(q, k, v):
        return ((q.float() @ k.float().mT / 4).softmax(-1) @ v.float()).to(q.dtype)

    def build(gain):
        kernel = gm.reference(lambda q, k, v: F.scaled_dot_product_attention(q, k, v) * (gain or 1), formula)
        return around(Layer(lambda x, *_: kernel(*(x + 3).view(1, 4, 64, 4, 16).unbind(3)[:3]).repeat(1, 1, 1, 4)))

    case = changed(build, backward=True)
    assert case.result(False, "--deep")["status"] == "pass"
    assert verdict(case.result(1.01)) == ("fail", "backend", "norm")

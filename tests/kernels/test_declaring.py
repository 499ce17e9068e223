"""What `gm.reference` takes, and what it does where the kernel cannot run."""

import pytest
import torch
from deep_cases import sums_16_bits_soundly, verdict
from own_kernels import Layer, around, norm_function, rms_norm, trained, with_norm
from torch import nn

import gm

pytestmark = sums_16_bits_soundly
FAULT = {}
LIBRARY = torch.library.Library("gm_declared", "DEF")
LIBRARY.define("norm(Tensor x, Tensor weight, float eps) -> Tensor")
LIBRARY.impl("norm", lambda x, weight, eps: rms_norm(x, weight, eps) * FAULT["gain"], "CPU")


def as_function(fault):
    return Layer(gm.reference(norm_function(fault).apply, rms_norm))


def as_module(fault):
    class Own(Layer):
        pass

    gm.reference(Own, lambda module, x: rms_norm(x, module.weight))
    return Own(norm_function(fault).apply)


def as_method(fault):
    class Own(Layer):
        forward = gm.reference(Layer.forward, lambda module, x: rms_norm(x, module.weight))

    return Own(norm_function(fault).apply)


def with_a_closure(fault):
    layer, function = Layer(None), norm_function(fault)
    own = gm.reference(lambda x: function.apply(x, layer.weight, 1e-6), lambda x: rms_norm(x, layer.weight))
    layer.kernel = lambda x, *_: own(x)
    return layer


def as_custom_operator(fault):
    function = norm_function(fault)

    @torch.library.custom_op("gm_declared::custom", mutates_args=())
    def custom(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return function.forward(function, x, weight, eps)

    def keep(ctx, inputs, output):
        ctx.parts = function.parts

    custom.register_autograd(function.backward, setup_context=keep)
    return Layer(gm.reference(custom, rms_norm))


WAYS = [as_function, as_module, as_method, with_a_closure, *[as_custom_operator] * hasattr(torch.library, "custom_op")]


@pytest.mark.parametrize("way", WAYS)
def test_each_kind_of_kernel_is_judged_in_both_directions(changed, way):
    case = changed(lambda fault: around(way(fault)), backward=True)
    assert not any("gm.reference" in warning for warning in case.recorded[0]["warnings"])
    assert case.result(False, "--deep")["status"] == "pass"
    for fault, phase in (("result", "forward"), ("weight", "backward")):
        result = case.result(fault)
        assert (*verdict(result), result["phase"]) == ("fail", "backend", "norm", phase)


@pytest.mark.parametrize("is_declared", [False, True])
def test_an_operator_that_is_wrong_in_every_dtype(at_first, is_declared):
    FAULT["gain"] = 1.05
    if is_declared:
        gm.reference(torch.ops.gm_declared.norm, rms_norm)
    result = at_first(lambda _: around(Layer(torch.ops.gm_declared.norm.default), torch.float32))
    if is_declared:
        assert (*verdict(result), result["operator"]) == ("refused", "backend", "norm", "gm_declared.norm")
    else:
        (warning,) = result["warnings"]
        assert "gm_declared.norm" in warning
        assert "gm.reference" in warning


def test_a_kernel_that_fills_a_new_16_bit_tensor(changed):
    def fill(x, out, gain):
        out.copy_(x.float().tanh() * gain)

    kernel = gm.reference(fill, lambda x, out, gain: fill(x, out, 1.0))

    def build(gain):
        def layer(x, *_):
            kernel(x, out := torch.empty_like(x), gain or 1.0)
            return out

        return around(Layer(layer))

    case = changed(build)
    assert case.result(False, "--deep")["status"] == "pass"
    assert verdict(case.result(1.003)) == ("fail", "backend", "norm")


def in_place(fault, *, marks):
    class Halves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, first, second, factor, name):
            ctx.factor = factor
            first.data.mul_(factor * (1.01 if fault == "result" else 1))
            if marks:
                ctx.mark_dirty(first)
                return first
            return first, second.sin(), None, len(name)

        @staticmethod
        def backward(ctx, upstream, *_):
            return upstream * (ctx.factor * (1.01 if fault == "x" else 1)), None, None, None

    return Halves


@pytest.mark.parametrize("formula", [lambda x, _, factor, name: x.mul_(factor), lambda x, _, factor, name: x * factor])
def test_a_result_in_a_part_of_an_argument(changed, formula):
    def build(fault):
        kernel = gm.reference(in_place(fault, marks=True).apply, formula)

        def layer(x, *_):
            return torch.cat([kernel(x[:, :32], None, 3.0, "name"), x[:, 32:]], 1)

        return around(Layer(layer), torch.float32)

    case = changed(build, backward=True)
    assert case.result(False, "--deep")["status"] == "pass"
    assert [case.result(fault)["phase"] for fault in ("result", "x")] == ["forward", "backward"]


@pytest.mark.parametrize("reads_it", [False, True])
def test_an_argument_that_holds_a_result_must_not_be_read_again(at_first, reads_it):
    def build(_):
        kernel = gm.reference(
            in_place(None, marks=False).apply, lambda x, y, factor, name: (x * factor, y.sin().detach(), None, 4)
        )

        def layer(x, *_):
            first, second, _, count = kernel(x[:, :32], x[:, 32:].detach(), 3.0, "name")
            return torch.cat([first, second + x[:, :32] * count if reads_it else second + x[:, 32:]], 1)

        return around(Layer(layer), torch.float32)

    result = at_first(build, backward=True)
    assert verdict(result) == (("refused", "backend", "norm") if reads_it else ("written", None, None))


def test_a_small_update_in_place_is_judged_by_its_own_size(at_first):
    def build(_):
        def formula(weight, gradient):
            weight.sub_(gradient, alpha=1e-3)

        step = gm.reference(lambda weight, gradient: formula(weight, gradient * 1.01), formula)

        def model(x):
            step(weight := x.clone(), x.cos())
            return weight

        return model, gm.randn(64, 64)

    assert verdict(at_first(build))[:2] == ("refused", "backend")


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        (lambda x, weight: x, "its formula takes (x, weight)"),
        (
            lambda x, weight, eps: rms_norm(x, weight).float(),
            "bfloat16[256, 64], and its formula gives float32[256, 64]",
        ),
        (lambda x, weight, eps: (x, weight), "its formula gives 0: bfloat16[256, 64], 1: bfloat16[64]"),
        (lambda x, weight, eps: x @ x, "The formula of Norm raised RuntimeError"),
        (lambda x, weight, eps: x + torch.rand_like(x), "draws random numbers"),
        (lambda *args: _unseen(*args), "runs a kernel that gm cannot see"),
    ],
)
def test_a_formula_that_does_not_fit(at_first, formula, words):
    result = at_first(lambda _: around(Layer(gm.reference(norm_function().apply, formula))))
    assert result["status"] == "error"
    assert words in result["message"]


def _unseen(x, weight, eps):
    result = torch.empty(x.shape)
    result.numpy()[:] = rms_norm(x, weight).detach().float().numpy()
    return result.to(x.dtype)


def test_a_formula_may_not_call_its_kernel(at_first):
    function = norm_function()
    gm.reference(function, lambda *args: function.apply(*args))
    assert "calls that kernel" in at_first(lambda _: around(Layer(lambda *args: function.apply(*args))))["message"]


def test_an_alias_of_apply_does_not_escape(at_first):
    function = gm.reference(norm_function("result"), rms_norm)
    assert "alias" in at_first(lambda _, alias=function.apply: around(Layer(alias)))["message"]


@pytest.mark.parametrize(("kernel", "formula"), [(None, rms_norm), (nn.ReLU(), rms_norm), (dict, rms_norm), (abs, 3)])
def test_what_cannot_be_declared(kernel, formula):
    with pytest.raises(gm.GmError):
        gm.reference(kernel, formula)


def test_outside_gm_it_is_the_kernel():
    function, x = norm_function("result"), gm.randn(4, 8)
    forward, expected = vars(function)["forward"], function.apply(x, torch.ones(8), 1e-6)
    assert gm.reference(function, rms_norm) is function
    gm.diagnose(lambda x: x.sin(), x)
    assert (vars(function)["forward"], "apply" in vars(function)) == (forward, False)
    assert torch.equal(gm.reference(function.apply, rms_norm)(x, torch.ones(8), 1e-6), expected)


@pytest.mark.parametrize("run", [lambda *parts: parts, trained])
def test_a_baseline_of_the_formula_checks_the_kernel(changed, run):
    case = changed(lambda fault: run(*with_norm(fault or "absent")), backward=run is not trained)
    for result in (*case.recorded, case.result(False)):
        assert result["stood_in"] == ["Norm"]
        assert "there is no GPU" in result["warnings"][0]
    healthy = case.result("none")
    assert (healthy["status"], healthy["stood_in"], "operators" in healthy["checks"]) == ("pass", [], True)
    assert verdict(case.result("x")) == ("fail", "backend", "norm")
    (measured,) = case.use("none").record().results
    assert measured["status"] == "written"
    assert case.result("none")["sees"] < healthy["sees"]


def test_a_formula_does_not_stand_in_for_a_kernel_that_ran(changed):
    result = changed(lambda fault: with_norm(fault, torch.float32)).result("absent")
    assert (result["status"], result["cause"]) == ("fail", "inconclusive")


def test_assert_same_compares_the_kernel_itself():
    inputs = gm.randn(16, 64), gm.rand(64) + 0.5, 1e-6
    gm.assert_same(gm.reference(norm_function().apply, rms_norm), rms_norm, inputs)
    with pytest.raises(gm.Mismatch):
        gm.assert_same(gm.reference(norm_function("result", 1.001).apply, rms_norm), rms_norm, inputs)
    with pytest.raises(gm.GmError, match="there is no GPU"):
        gm.assert_same(gm.reference(norm_function("absent").apply, rms_norm), rms_norm, inputs)


def test_a_form_says_that_a_formula_stood_in(changed):
    case = changed(lambda _: with_norm("absent", torch.float32), forms=gm.Form("same", lambda model, _: model))
    form = case.use(False).gm("verify", "--json").expect(0).results[-1]
    assert form["form"] == "same"
    assert any("its formula stood in" in each for each in form["warnings"])


def test_a_kernel_that_runs_for_some_sizes_does_not_hide_behind_its_formula(at_first):
    def even(x):
        assert x.shape[1] % 2 == 0, "the width is odd"
        return x.tanh() * 1.1

    kernel = gm.reference(even, lambda x: x.tanh())
    result = at_first(lambda _: around(Layer(lambda x, *_: kernel(x[:, :1]) + kernel(x)), torch.float32))
    assert result["status"] == "error"
    assert "the width is odd" in result["message"]


def test_a_wrong_kernel_gives_no_baseline_through_a_precision_at_which_it_cannot_run(at_first, project):
    def kernel(x):
        assert x.dtype == torch.float32
        return x.tanh() * 1.1

    declared = gm.reference(kernel, lambda x: x.tanh())
    at_first(lambda _: around(Layer(lambda x, *_: declared(x)), torch.float32), precisions=("fp32", "bf16"))
    assert not list(project.root.glob("goldens/*/*.dvc"))


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs custom_op")
def test_an_operator_stays_declared_when_its_file_is_loaded_again(at_first):
    def load():
        @torch.library.custom_op("gm_declared::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2.2

        return gm.reference(twice, lambda x: x * 2)

    first, holder = load(), torch.library.Library("gm_declared", "IMPL")
    holder.impl("twice", torch.neg, "XLA")  # or torch frees the operator that `first` still points to
    load()
    result = at_first(lambda _: around(Layer(lambda x, *_: first(x)), torch.float32))
    assert verdict(result) == ("refused", "backend", "norm")

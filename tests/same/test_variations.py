"""A kernel against its formula: what is varied, and what exposes each fault."""

import ctypes
import functools

import numpy as np
import pytest
import torch
from ports import failure, line_at
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gm


def formula(x, weight):
    return (x.float().softmax(-1) * weight.float()).to(x.dtype)


def kernel(fault=None):
    kept = []

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            if fault == "transposed":
                x = x.as_strided(x.shape, (x.shape[1], 1)) if x.stride(1) != 1 else x
            if fault == "row stride" and x.stride(1) == 1:
                x = x.as_strided(x.shape, (x.shape[1], 1))
            if fault == "kept":
                kept.append(weight.clone())
                weight = kept[0]
            powers = (x.float() - x.float().amax(-1, keepdim=True)).exp()
            odds = powers / (powers[:, : x.shape[1] // 2 * 2] if fault == "odd" else powers).sum(-1, keepdim=True)
            ctx.save_for_backward(odds, weight)
            result = torch.empty_like(odds)
            result = result.mul_(0) if fault == "blank" else result.zero_()
            return result.add_(odds * weight.float() * (1.001 if fault == "gain" else 1)).to(x.dtype)

        @staticmethod
        def backward(ctx, upstream):
            odds, weight = ctx.saved_tensors
            if fault == "upstream strides":
                upstream = upstream.as_strided(upstream.shape, (upstream.shape[1], 1))
            upstream = upstream[:1].expand_as(upstream) if fault == "first row" else upstream
            scaled, parts = upstream.float() * weight.float(), upstream.float() * odds
            total = sum(parts.to(weight.dtype)) if fault == "short sum" else parts.sum(0)
            return (odds * (scaled - (scaled * odds).sum(-1, keepdim=True))).to(weight.dtype), total.to(weight.dtype)

    return lambda x, weight: Kernel.apply(x, weight)


def inputs(dtype=torch.bfloat16, rows=24):
    return gm.randn(rows, 32).to(dtype), (gm.rand(32) + 0.5).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_healthy_kernel_passes_at_every_size(dtype):
    assert gm.assert_same(kernel(), formula, inputs(dtype), backward=True, sizes=True).sees < 1e-4


@pytest.mark.parametrize(
    ("fault", "phase", "variation"),
    [
        ("gain", "forward", None),
        ("transposed", "forward", "other strides of the inputs"),
        ("row stride", "forward", "other strides of the inputs"),
        ("kept", "forward", "a second call with other values"),
        ("blank", "forward", "torch.empty filled with NaN"),
        ("odd", "forward", "the size 1 in place of 32"),
        ("upstream strides", "backward", "other strides of the upstream gradient"),
        ("first row", "backward", "an uneven upstream gradient"),
    ],
)
def test_a_variation_exposes_the_fault(fault, phase, variation):
    report = failure(kernel(fault), formula, inputs(), backward=True, sizes=True)
    assert (report.cause, report.phase, report.variation) == ("model", phase, variation)
    assert "test_variations.py" in report.source


def test_sizes_are_not_varied_by_default():
    assert gm.assert_same(kernel("odd"), formula, inputs()).cause is None


@pytest.mark.slow
def test_a_sum_in_16_bits_rounds_worse():
    report = failure(kernel("short sum"), formula, inputs(rows=512), backward=True)
    assert (report.cause, report.phase) == ("precision", "backward")
    assert line_at(report.source).startswith("total =")


def test_a_loss_must_heed_its_upstream_gradient():
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square().sum()

        @staticmethod
        def backward(ctx, upstream):
            return 2 * ctx.saved_tensors[0]

    report = failure(Loss.apply, lambda x: x.square().sum(), gm.randn(5, 7), backward=True)
    assert report.variation == "an uneven upstream gradient"


def test_a_variation_that_a_side_refuses_is_left_out():
    def strict(x, weight):
        assert x.is_contiguous() and x.shape[1] % 16 == 0
        return kernel()(x, weight)

    assert gm.assert_same(strict, formula, inputs(), backward=True, sizes=True).cause is None


@pytest.mark.parametrize("backward", [False, True])
def test_a_side_that_raises_in_its_second_call_does_not_pass(backward):
    class Once(torch.nn.Module):
        is_used = False

        def forward(self, x):
            if self.is_used:
                raise RuntimeError("it is full")
            self.is_used = True
            return x.tanh()

    with pytest.raises(gm.GmError, match=r"^`actual` raised RuntimeError: it is full\n  exposed by: a second call"):
        gm.assert_same(Once(), torch.tanh, gm.randn(4, 8), backward=backward)


def test_a_side_that_raises_without_gradients_does_not_pass():
    def kernel(x):
        return x.tanh() if torch.is_grad_enabled() else x @ x

    with pytest.raises(gm.GmError, match=r"(?s)^`actual` raised RuntimeError.*exposed by: .*no_grad"):
        gm.assert_same(kernel, torch.tanh, gm.randn(4, 8), backward=True)


def test_a_side_that_calls_autograd_may_need_gradients():
    def slope(x):
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]

    assert gm.assert_same(slope, torch.cos, gm.randn(4, 8), backward=True).cause is None


def test_labels_stay_valid_when_the_classes_are_cut():
    def strict(scores, labels):
        return F.cross_entropy(scores, labels.clamp(max=scores.shape[1] - 1) * (labels.max() < scores.shape[1]))

    def lenient(scores, labels):
        return F.cross_entropy(scores, labels % scores.shape[1])

    assert gm.assert_same(strict, lenient, (gm.randn(6, 20), torch.tensor([19, 3, 7, 0, 12, 5])), sizes=True).sees


def test_only_the_inputs_that_require_a_gradient_get_one():
    def detached(x, weight):
        return formula(x, weight.detach())

    x, weight = inputs(torch.float32)
    assert failure(detached, formula, (x, weight), backward=True).phase == "backward"
    assert gm.assert_same(detached, formula, (x.requires_grad_(), weight), backward=True).cause is None


def test_inputs_change_only_if_expected_changes_them():
    x = gm.randn(4, 8)
    assert (failure(torch.relu_, torch.relu, x).cause, failure(torch.relu_, torch.relu, x).where) == (
        "inputs",
        "input.0",
    )
    assert gm.assert_same(torch.relu, torch.relu_, x).cause is gm.assert_same(torch.relu_, torch.relu_, x).cause is None
    assert failure(lambda x: x.sum(), lambda x: x.mul_(2).sum() / 2, x).cause == "inputs"
    assert failure(lambda x: x.mul_(2).numel(), lambda x: x.mul_(2.001).numel(), x).cause == "model"


@pytest.mark.parametrize("keeps_draws", [True, False])
def test_both_sides_get_the_same_draws(keeps_draws):
    model = gm.seeded(nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.2), nn.Tanh(), nn.Linear(32, 4)))

    def saving(x):
        return checkpoint(model, x, use_reentrant=False, preserve_rng_state=keeps_draws)

    if keeps_draws:
        assert gm.assert_same(saving, model, gm.randn(8, 16), backward=True).cause is None
    else:
        assert failure(saving, model, gm.randn(8, 16), backward=True).phase == "backward"


def unseen(gain=1.0, spoils=False):
    """It writes its result as a Triton kernel does, unknown to torch."""

    def run(x):
        x, result = x.contiguous(), torch.empty(x.shape, dtype=x.dtype)
        own = torch.frombuffer(bytearray(ctypes.string_at(x.data_ptr(), x.numel() * x.element_size())), dtype=x.dtype)
        with torch.utils._mode_utils.no_dispatch():
            values = (own.float().tanh() * gain).to(x.dtype)
            values[5:6] *= 1.5 if spoils else 1
        ctypes.memmove(result.data_ptr(), values.data_ptr(), x.numel() * x.element_size())
        return result

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_that_is_no_operator_is_judged(dtype):
    x = gm.randn(64, 64).to(dtype)
    assert gm.assert_same(unseen(), torch.tanh, x).sees < 0.01
    assert failure(unseen(spoils=True), torch.tanh, x).cause == "model"
    assert "torch.empty" in line_at(failure(unseen(1.001), torch.tanh, x).source)


def test_a_kernel_that_takes_only_16_bits_is_held_to_their_rounding():
    def short(gain):
        return lambda x: unseen(gain)(x.bfloat16())

    x = gm.randn(64, 64).bfloat16()
    assert 1e-3 < gm.assert_same(short(1), torch.tanh, x).sees < 0.01
    assert failure(short(1.01), torch.tanh, x).cause == "model"


class Foreign:
    """An array of another library, known by DLPack alone."""

    def __init__(self, array):
        self._tensor = torch.from_numpy(array)

    def __dlpack__(self, *args, **kwargs):
        return self._tensor.__dlpack__(*args, **kwargs)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    "given", [lambda x: x, torch.Tensor.numpy, torch.Tensor.bfloat16], ids=["fp32", "array", "bf16"]
)
@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_a_side_may_use_another_library(wrap, given, is_reversed):
    def sides(gain):
        def softmax(x):
            powers = np.exp(x.astype(np.float32))
            return wrap(np.float32(gain) * powers / powers.sum(-1, keepdims=True))

        return (softmax, lambda x: torch.softmax(x, -1))[:: -1 if is_reversed else 1]

    x = given(gm.randn(16, 24))
    assert gm.assert_same(*sides(1), x).sees < 0.02
    is_held_to_16_bits = x.dtype == torch.bfloat16 and not is_reversed
    assert failure(*sides(1.01 if is_held_to_16_bits else 1.0001), x).cause == "model"


def test_a_tipped_decision_is_no_fault():
    def routed(dtype):
        return lambda x, weight: (x * 2).gather(1, (x.to(dtype) @ weight.to(dtype)).topk(4).indices)

    x, weight = gm.randn(256, 32).bfloat16(), gm.randn(32, 32).bfloat16()
    sides = routed(torch.bfloat16), routed(torch.float32)
    assert not torch.equal(*(side(x, weight) for side in sides))
    assert gm.assert_same(*sides, (x, weight)).cause is None


def test_a_result_that_last_bits_decide_is_inconclusive():
    def chaos(step):
        return lambda x: functools.reduce(lambda x, _: step(x), range(80), x)

    sides = chaos(lambda x: 3.9 * x * (1 - x)), chaos(lambda x: 3.9001 * (x - x * x))
    assert failure(*sides, gm.rand(8, 8)).cause in ("inconclusive", "model")


def test_labels_have_to_be_equal():
    x = gm.randn(32, 10)
    assert gm.assert_same(lambda x: x.softmax(1).argmax(1), lambda x: x.argmax(1), x).sees is None
    assert failure(lambda x: x.abs().argmax(1), lambda x: x.argmax(1), x).cause == "model"


def test_an_overflow_of_16_bits_fails():
    x = gm.randn(8, 32).mul(300).half()
    report = failure(lambda x: x * x / x, lambda x: x * 1, x)
    assert report.cause == "precision"


def test_a_small_row_is_checked_beside_large_ones():
    x = gm.randn(8, 64) * torch.tensor([1e-6, *[1e3] * 7])[:, None]
    assert failure(lambda x: x * torch.tensor([1.001, *[1] * 7])[:, None], lambda x: x * 1, x).cause == "model"


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_a_numpy_side_gets_arrays_although_it_would_take_tensors():
    def port(x):
        return np.tanh(x / x.std(-1, keepdims=True))

    x = gm.randn(8, 32)
    assert gm.assert_same(port, lambda x: (x / x.std(-1, False, True)).tanh(), x).cause is None
    assert failure(port, lambda x: (x / x.std(-1, True, True)).tanh(), x).cause == "model"


def test_a_small_column_of_a_hidden_side_is_checked():
    scales = torch.tensor([1e3, 1e-3] * 8)
    x, wrong = gm.randn(32, 16) * scales, np.float32([1] * 15 + [1.01])
    assert gm.assert_same(lambda x: x.numpy() * np.float32(3), lambda x: x * 3, x).cause is None
    assert failure(lambda x: x.numpy() * 3 * wrong, lambda x: x * 3, x).cause == "model"


def test_a_cache_that_is_returned_must_also_be_written():
    def written(cache, new):
        cache[2] = new
        return cache

    assert (
        failure(lambda cache, new: written(cache.clone(), new), written, (gm.randn(4, 8), gm.randn(8))).cause
        == "inputs"
    )


def test_a_workspace_that_calls_share_fails():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            Square.last = x.detach()
            return x * x

        @staticmethod
        def backward(ctx, upstream):
            return 2 * Square.last * upstream

    report = failure(Square.apply, torch.square, gm.randn(4, 8), backward=True)
    assert (report.phase, report.variation) == ("backward", "a second call with other values")


def test_the_path_without_gradients_is_checked_too():
    report = failure(lambda x: x * (2 if x.requires_grad else 2.1), lambda x: x * 2, gm.randn(4, 8), backward=True)
    assert report.variation == "torch.no_grad()"


def test_sides_that_overflow_alike_agree():
    x = gm.randn(4, 8).half() * (torch.arange(4) > 0)[:, None]
    assert (
        F.normalize(x.float()).isfinite().all()
        and (x / x.float().norm(dim=1, keepdim=True).add(1e-12).half()).isnan().any()
    )
    side = lambda x: x / x.float().norm(dim=1, keepdim=True).add(1e-12).half()  # noqa: E731
    assert gm.assert_same(side, side, x).cause is None


@pytest.mark.parametrize("fill", [np.nan, np.inf, 0.0])
def test_a_side_that_gm_cannot_look_into_has_to_keep_a_mask(fill):
    def masked(x):
        return x.masked_fill(x > 1, -torch.inf)

    def in_numpy(fill):
        return lambda x: np.where(np.asarray(x) > 1, np.float32(fill), np.asarray(x))

    assert gm.assert_same(in_numpy(-np.inf), masked, gm.randn(6, 8)).cause is None
    assert failure(in_numpy(fill), masked, gm.randn(6, 8)).cause == "model"


def test_a_16_bit_table_in_a_cache_is_the_same_table():
    def table():
        return (100 ** -torch.arange(32.0).div(32)).bfloat16()

    cached, x = functools.cache(table), gm.randn(8, 32).bfloat16()
    assert gm.assert_same(lambda x: x * cached(), lambda x: x * table(), x).sees < 1e-3
    assert failure(lambda x: x * cached() * 1.001, lambda x: x * table(), x).cause == "model"


@pytest.mark.slow
@pytest.mark.extras
def test_compiled_code_is_checked_however_often_it_is_compiled():
    def backend(graph, example):
        return lambda *given: [each * (1.1 if each.shape[-1] == 15 else 1) for each in graph(*given)]

    def side(x):
        return x.tanh()

    report = failure(torch.compile(side, backend=backend, dynamic=False), torch.tanh, gm.randn(6, 16), sizes=True)
    assert (report.cause, report.variation) == ("backend", "the size 15 in place of 16")
    assert not torch.equal(torch.compile(side, backend=backend, dynamic=False)(x := gm.randn(9, 15)), x.tanh())

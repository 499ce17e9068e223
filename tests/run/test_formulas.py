"""gm's formulas give what plain torch code does, and on a GPU what the kernels do."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gm
from gm.environment.detect import CPU
from gm.environment.flags import STRICT
from gm.judge.operators import unsound_operators
from gm.run.exact import Exact
from gm.run.float64 import Float64
from gm.run.formulas import pieces
from gm.run.formulas.attention import _Attention
from gm.run.operators import Call, operator_of
from gm.run.options import Options
from gm.run.runner import Runner

pytestmark = pytest.mark.skipif(torch.__version__ < (2, 7), reason="its kernels have other arguments")
aten = torch.ops.aten


def exactly(overload, *args, **kwargs):
    return Exact().operator(Call(operator_of(overload), args, kwargs), Call.run)


def attention(query, key, value, bias=0, scale=0.25):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    return (query @ key.mT * scale + bias).softmax(-1) @ value


def heads(count, length, seed):
    return gm.randn(2, count, length, 16, seed=seed).double().requires_grad_()


@pytest.mark.parametrize("piece", [1 << 22, 100], ids=["whole", "by blocks"])
@pytest.mark.parametrize(("key_heads", "is_causal"), [(4, False), (2, True)])
def test_attention_and_its_backward(monkeypatch, piece, key_heads, is_causal):
    monkeypatch.setitem(pieces._PIECE, "cpu", piece)
    given = (
        heads(4, 6, 1),
        heads(key_heads, 9, 2),
        heads(key_heads, 9, 3),
        gm.randn(2, 4, 6, 9).double().requires_grad_(),
    )
    future = torch.full((6, 9), -torch.inf).triu(1) if is_causal else 0
    expected, upstream = attention(*given[:3], given[3] + future), heads(4, 6, 4).detach()
    plain = [each.detach() for each in given]
    found, _ = exactly(aten._scaled_dot_product_efficient_attention.default, *plain, False, 0.0, is_causal)
    gm.assert_close(found, expected.detach(), rtol=0, atol=1e-13)
    rest = found, None, None, None, 0.0, [True] * 4, is_causal
    gradients = exactly(aten._scaled_dot_product_efficient_attention_backward.default, upstream, *plain, *rest)
    gm.assert_close(gradients, torch.autograd.grad(expected, given, upstream), rtol=0, atol=1e-13)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_each_gpu_kernels_arguments_are_read_and_its_results_given(monkeypatch, kernel):
    """Each kernel gets a stand-in for the CPU, with the results that torch's meta kernel describes."""
    name = f"_scaled_dot_product_{kernel}_attention"
    run = Call.run

    def blank(overload, *args, **kwargs):
        described = overload(*(each.to("meta") if torch.is_tensor(each) else each for each in args), **kwargs)
        return tuple(torch.zeros_like(each, device="cpu") if torch.is_tensor(each) else each for each in described)

    def model(*given):
        options = {} if kernel == "flash" else {"attn_bias": None, "compute_log_sumexp": True}
        return getattr(aten, name)(*given, **options, is_causal=True, scale=0.3)[0] * 2

    def plain(*given):
        return attention(*given, torch.full((8, 8), -torch.inf).triu(1), 0.3) * 2

    def results(function):
        inputs = tuple(gm.randn(2, 4, 8, 16, seed=seed).bfloat16() for seed in range(3))
        found = Float64(Runner(function, inputs, Options.parse(backward=True), CPU), CPU).run()
        assert not found.unseen and not found.in_float32
        return {output.path: output.fields[""] for output in found.outputs}

    monkeypatch.setattr(
        Call, "run", lambda c: blank(c.operator.function, *c.args, **c.kwargs) if c.operator.is_attention else run(c)
    )
    gm.assert_close(results(model), results(plain), rtol=0, atol=1e-12)


def test_packed_sequences_do_not_attend_to_each_other():
    query, ends = gm.randn(7, 2, 16).double(), torch.tensor([0, 3, 7])
    found, _ = exactly(aten._flash_attention_forward.default, query, query, query, ends, ends, 4, 4, 0.0, False, False)
    alone = [attention(*[part.transpose(0, 1)[None]] * 3)[0].transpose(0, 1) for part in query.split([3, 4])]
    gm.assert_close(found, torch.cat(alone), rtol=0, atol=1e-13)


def test_scales_by_row_and_by_block():
    first, second = (gm.randn(*shape).to(torch.float8_e4m3fn) for shape in ((4, 256), (256, 128)))
    by_block, whole = gm.rand(4, 2), gm.rand(2, 1)
    expected = (first.double() * by_block.repeat_interleave(128, 1)) @ (
        second.double() * whole.repeat_interleave(128, 0)
    )
    found = exactly(aten._scaled_mm.default, first, second, by_block, whole, None, None, torch.bfloat16)
    gm.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.skipif(torch.__version__ < (2, 10), reason="it has no grouped product for the CPU")
@pytest.mark.parametrize(
    "shapes", [((8, 16), (2, 16, 8)), ((2, 8, 16), (16, 8)), ((8, 8), (8, 16)), ((2, 8, 16), (2, 16, 8))]
)
def test_grouped_products(shapes):
    first, second = (gm.randn(*shape) for shape in shapes)
    ends = None if first.ndim == second.ndim == 3 else torch.tensor([4, 8]).int()
    gm.assert_close(
        exactly(aten._grouped_mm.default, first, second, ends).float(), torch._grouped_mm(first, second, ends)
    )


def test_a_default_that_follows_the_dtype_stays_the_models_own():
    matrix = gm.randn(6, 2) @ gm.randn(2, 6)

    def model(matrix):
        return torch.linalg.pinv(matrix), (matrix / 0).nan_to_num().sign(), (matrix.abs() / 0).nan_to_num() * 1e-38

    runner = Runner(model, matrix, Options(), matrix.device)
    exact = Float64(runner, matrix.device).run().outputs.value()
    gm.assert_close([each.float() for each in exact], list(model(matrix)), rtol=1e-4, atol=1e-5)


class Attends(nn.Module):
    def __init__(self, kernel, variant):
        super().__init__()
        self.kernel, self.variant = kernel, variant

    def forward(self, query, key, value, bias):
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.attention.bias import causal_lower_right

        if self.variant == "grouped":
            key, value = key[:, :2], value[:, :2]
        if self.variant == "lower right":
            query = query[:, :, 24:]
        mask = {"bias": bias, "lower right": causal_lower_right(40, 64)}.get(self.variant)
        options = {"is_causal": self.variant == "causal", "enable_gqa": self.variant == "grouped"}
        with sdpa_kernel(getattr(SDPBackend, self.kernel if query.is_cuda else "MATH")):
            return F.scaled_dot_product_attention(query * 2, key, value, mask, **options)


KERNELS = {
    "FLASH_ATTENTION": ("plain", "causal", "grouped", "lower right"),
    "EFFICIENT_ATTENTION": ("plain", "causal", "bias", "lower right"),
    "CUDNN_ATTENTION": ("plain", "causal", "grouped"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("kernel", "variant"), list(itertools.chain(*(itertools.product([k], v) for k, v in KERNELS.items())))
)
def test_each_attention_kernel_is_sound_and_has_the_cpus_reference(kernel, variant, dtype):
    inputs = tuple(gm.randn(2, 4, 64, 64, seed=seed).to(dtype) for seed in range(4))
    found = []
    for device in map(torch.device, ("cpu", "cuda")):
        runner = Runner(Attends(kernel, variant), inputs, Options.parse(backward=True), device)
        runner.run(STRICT)  # as in a check, the model imports what it needs before gm follows it
        run = Float64(runner, device).run()
        assert run.way.device == device and not run.way.in_float32 and not run.in_float32 and not run.unseen
        found.append({output.path: output.fields[""] for output in run.outputs})
    gm.assert_close(*found, rtol=0, atol=1e-11)
    assert [(each.operator, each.error, each.limit) for each in unsound_operators(runner, STRICT)] == []


@pytest.mark.parametrize(("before", "after"), [(math.inf, 0), (3, 0), (2, 4), (0, math.inf)])
@pytest.mark.parametrize(("queries", "ends_together"), [(13, False), (5, True), (17, True)])
def test_blocks_of_queries_leave_out_only_the_keys_that_none_of_them_sees(
    monkeypatch, before, after, queries, ends_together
):
    monkeypatch.setitem(pieces._PIECE, "cpu", 80)
    query, key = gm.randn(1, 2, queries, 4).double(), gm.randn(1, 2, 13, 4).double()
    found = torch.zeros(1, 2, queries, 13).double()
    for rows, seen, odds, _ in _Attention(query, key, key, None, 0.5, ends_together, before, after).blocks(None):
        found[..., rows, seen] = odds
    ahead = torch.arange(13) - torch.arange(queries)[:, None] - (13 - queries) * ends_together
    scores = (query @ key.mT * 0.5).masked_fill((ahead > after) | (ahead < -before), -math.inf)
    assert torch.allclose(found, scores.softmax(-1).nan_to_num(0), rtol=1e-12, atol=0)

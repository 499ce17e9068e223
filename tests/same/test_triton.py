"""A real Triton kernel as one side."""

import pytest
import torch
from ports import failure, line_at

import gm

pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def _norm(x, out, stride, width, gain, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + columns, columns < width, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / width + 1e-6) * gain
    tl.store(out + row * width + columns, values * scale, columns < width)


def norm(gain=1.0, is_dense=lambda x: x.stride(1) == 1):
    def kernel(x):
        x = x if is_dense(x) else x.contiguous()
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        _norm[(len(x),)](x, out, x.stride(0), x.shape[1], gain, triton.next_power_of_2(x.shape[1]))
        return out

    return kernel


def formula(x):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_is_held_to_its_formula(dtype):
    x = gm.randn(48, 100).to("cuda", dtype)
    assert gm.assert_same(norm(), formula, x, sizes=True).sees < 0.01
    assert "torch.empty" in line_at(failure(norm(1.001), formula, x).source)
    assert failure(norm(is_dense=lambda x: True), formula, x).variation == "other strides of the inputs"

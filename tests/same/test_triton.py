"""A real Triton kernel as one side."""

import pytest
import torch
from ports import failure, line_at

import gm

pytestmark = pytest.mark.gpu


def formula(x):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_is_held_to_its_formula(dtype):
    norm = pytest.importorskip("triton_kernels").norm
    x = gm.randn(48, 100).to("cuda", dtype)
    assert gm.assert_same(norm(), formula, x, sizes=True).sees < 0.01
    assert "torch.empty" in line_at(failure(norm(1.001), formula, x).source)
    assert failure(norm(is_dense=lambda x: True), formula, x).variation == "other strides of the inputs"

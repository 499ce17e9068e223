"""Kernels that only tests on a GPU import."""

import torch
import triton
import triton.language as tl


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


@triton.jit
def scale_rows(x, out, width, gain, BLOCK: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < width
    values = tl.load(x + at, inside, 0).to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / width + 1e-6) * gain, inside)

"""A matrix product in Triton. It is imported only on a GPU."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024  # the longest sum that it is given


@triton.jit(do_not_specialize=["columns", "width", "terms"])  # so that each dtype is compiled once
def _linear(x, weight, bias, out, columns, width, terms, BLOCK: tl.constexpr):
    row, column, inner = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    left = tl.load(x + row * width + inner, mask=inner < terms, other=0.0).to(tl.float32)
    right = tl.load(weight + column * width + inner, mask=inner < terms, other=0.0).to(tl.float32)
    total = tl.sum(left * right, axis=0) + tl.load(bias + column).to(tl.float32)
    tl.store(out + row * columns + column, total.to(out.dtype.element_ty))


def linear(x, weight, bias, dropped):
    """`dropped` terms are left off the end of each sum, as by a mask that is off by one."""
    (rows, width), columns = x.shape, len(weight)
    out = torch.empty(rows, columns, dtype=x.dtype, device=x.device)
    bias = x.new_zeros(columns) if bias is None else bias
    _linear[rows, columns](x.contiguous(), weight.contiguous(), bias, out, columns, width, width - dropped, _BLOCK)
    return out

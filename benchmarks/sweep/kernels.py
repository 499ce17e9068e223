"""Kernels that are wrong only at 16 bits, and sound twins of them, which must pass.

Each is planted in two ways. As a `branch`, a module's own code looks at the dtype. As an `operator`, the same code is a
custom operator, whose inside gm cannot see. Both are exact in float32 and float64.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .change import ACTIVATIONS, Change, activation_of, in_module
from .layers import NARROW, matrix_of, working_dtype
from .rows import SIXTEEN_BITS

_SHORTEST_SUM = 64  # the width of the language models here; a running sum of far fewer terms loses next to nothing
_LONGEST_SUM = 1024  # one block of the Triton kernel


def _summed_in_16_bits(x, weight, bias):
    total = x.new_zeros(len(x), len(weight))
    for column, row in zip(x.T[:, :, None], weight.T, strict=True):
        total = torch.addcmul(total, column, row)
    return total if bias is None else total + bias


def _bad_tile(x, weight, bias):
    y = F.linear(x, weight, bias)
    y[len(y) // 2, :8] *= 1.25
    return y


def _triton(dropped):
    def product(x, weight, bias):
        if not x.is_cuda:
            return F.linear(x, weight, bias)
        from .triton_kernel import linear

        return linear(x, weight, bias, dropped)

    return product


_PRODUCTS = {
    "sum_in_16_bits": _summed_in_16_bits,
    "bad_tile": _bad_tile,
    "sound_product": F.linear,
    "wrong_triton": _triton(dropped=1),
    "sound_triton": _triton(dropped=0),
}


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, kernel: str) -> Tensor:
    return (_PRODUCTS[kernel] if x.dtype in NARROW else F.linear)(x, weight, bias)


def _activation(x: Tensor, name: str) -> Tensor:
    y = ACTIVATIONS[name](x)
    return y * 1.02 if x.dtype in NARROW else y


_PRODUCT_AS = {"branch": _product, "operator": torch.library.custom_op("sweep::product", _product, mutates_args=())}
_ACTIVATION_AS = {
    "branch": _activation,
    "operator": torch.library.custom_op("sweep::activation", _activation, mutates_args=()),
}


def _is_narrow(site):
    return site.input is not None and site.input.dtype in NARROW


def _is_product(site):
    matrix = matrix_of(site.module) if _is_narrow(site) else None
    return matrix is not None and len(matrix) >= 8 and _SHORTEST_SUM <= matrix.shape[1] <= _LONGEST_SUM


def _has_a_last_term(site):
    """Leaving out the term of a channel that a ReLU has closed would change nothing."""
    if not _is_product(site):
        return False
    x = site.input.float().movedim(1 if isinstance(site.module, nn.Conv2d) else -1, -1)
    return x[..., -1].square().mean() >= x.square().mean() / 4


def _use_product(kernel, way):
    def alter(module):
        channels = 1 if isinstance(module, nn.Conv2d) else -1

        def forward(x):
            dtype = working_dtype(x)
            x, bias = x.movedim(channels, -1).to(dtype), None if module.bias is None else module.bias.to(dtype)
            y = _PRODUCT_AS[way](x.reshape(-1, x.shape[-1]), matrix_of(module).to(dtype), bias, kernel)
            return y.view(*x.shape[:-1], -1).movedim(-1, channels).contiguous()

        module.forward = forward

    return alter


def _product_change(kernel, way):
    kind = "refactor" if kernel.startswith("sound") else "kernel"
    plant = in_module(_use_product(kernel, way))
    return Change(
        f"{kernel}/{way}",
        kind,
        _has_a_last_term if kernel == "wrong_triton" else _is_product,
        plant,
        SIXTEEN_BITS,
        needs_gpu="triton" in kernel,
    )


def _activation_change(way):
    def alter(module):
        name = activation_of(module)
        module.forward = lambda x: _ACTIVATION_AS[way](x.to(working_dtype(x)), name)

    def fits(site):
        return _is_narrow(site) and activation_of(site.module) is not None

    return Change(f"activation_2pct/{way}", "kernel", fits, in_module(alter), SIXTEEN_BITS)


KERNELS = [
    change
    for way in ("branch", "operator")
    for change in (*(_product_change(kernel, way) for kernel in _PRODUCTS), _activation_change(way))
]

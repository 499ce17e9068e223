"""Telling the values of a mask, which would drown the others in any sum, from values that are merely low."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gm.tensors.blocks import blocks
from gm.tensors.kinds import widened

MASK = -9e3  # the smallest masks in use are -1e4
ONLY_MASKS = -1e8  # log-likelihoods and energies stay above this, and the next masks in use are -1e9
_APART = 4  # times the size of all other values: scores that reach 2,500 would need a larger mask than -1e4
_FAR_BELOW = 1_024  # times the low values that are none
_PIECE = 1 << 22  # elements at a time: 32 MB in float64


def mask_levels(tensors: Tensor) -> Tensor:
    """For each real tensor along the first axis, the value at and below which it holds masks. A GPU is not waited for.

    Low values are masks if they stand apart from others that they would drown.
    """
    rows = len(tensors)
    top = widened(tensors.new_zeros(rows)) - math.inf
    rest = torch.zeros_like(top)
    for block in blocks(tensors.shape[1:], _PIECE):
        values = widened(tensors[(slice(None), *block)]).reshape(rows, -1)
        is_low = values <= MASK
        top = torch.maximum(top, values.masked_fill(~is_low, -math.inf).amax(1))
        rest = torch.maximum(rest, values.masked_fill(is_low, 0).abs_().nan_to_num_(0, 0).amax(1))
    is_apart = (top < -_APART * rest) & ((rest > 0) | (top < ONLY_MASKS))
    return (-_FAR_BELOW * torch.maximum(rest, -top)).masked_fill_(is_apart, MASK)


def is_masked(tensor: Tensor) -> Tensor:
    """For each element. A complex one goes by its real part."""
    return widened(tensor.real) <= mask_levels(tensor.real[None])[0]

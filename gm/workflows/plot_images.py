"""The pictures of a failing output that is an image, or a batch of them."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from gm.workflows.plots import Images

_SIDE = 128  # pixels at most: three pictures of noise then take 150 kB of the page
_LEAST_SIDE = 8  # a convolution's kernel is at most 7
_SPILL = 0.25  # a decoder's floats overshoot [0, 1] or [-1, 1] by less than this


def images_of(actual: Tensor, expected: Tensor) -> Images | None:
    """The one that differs most. Bytes are an image by their shape alone, and floats by their range too."""
    now, before = _as_batch(actual), _as_batch(expected)
    if now is None or before is None:
        return None
    low, high = (0.0, 255.0) if expected.dtype == torch.uint8 else (0.0 if before.min() > -_SPILL else -1.0, 1.0)
    if before.min() < low - _SPILL or before.max() > high + _SPILL:
        return None
    gaps = (now - before).abs().amax(1, keepdim=True).nan_to_num(high - low, high - low)
    worst = int(gaps.flatten(1).amax(1).argmax())
    largest, block = float(gaps[worst].max()), math.ceil(max(before.shape[-2:]) / _SIDE)
    old, new = (F.avg_pool2d((each[worst, :3] - low) / (high - low), block, ceil_mode=True) for each in (before, now))
    gap = F.max_pool2d(gaps[worst] / (largest or 1), block, ceil_mode=True)  # so that one bad pixel still shows
    return Images(gap.shape[2], gap.shape[1], _rgb(old), _rgb(new), _rgb(gap), largest, worst, len(before))


def _as_batch(tensor: Tensor) -> Tensor | None:
    """[image, band, row, column]. Floats need three bands, since other shapes are too common among features."""
    is_bytes = tensor.dtype == torch.uint8
    bands = (1, 3, 4) if is_bytes else (3,) if tensor.is_floating_point() else ()
    tensor = tensor[..., None] if is_bytes and tensor.ndim == 2 else tensor
    if tensor.ndim < 3:
        return None
    tensor = tensor.movedim(-1, -3) if tensor.shape[-1] in bands else tensor
    if tensor.shape[-3] not in bands or min(tensor.shape[-2:]) < _LEAST_SIDE:
        return None
    return tensor.reshape(-1, *tensor.shape[-3:]).float()


def _rgb(image: Tensor) -> bytes:
    levels = (image.nan_to_num(0.0).clamp(0, 1) * 255).round().byte()
    return levels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy().tobytes()

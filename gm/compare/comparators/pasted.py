"""Masks that a detector pastes into the image at whole pixels.

When rounding takes an edge of a box across a whole pixel, its mask is resampled up to one pixel further along.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from gm.tensors.kinds import widened

_SIDE = 28  # pixels, of the masks that Mask R-CNN predicts. A customised head halves or doubles it
# torchvision pads a mask by one pixel, and widens its box to match.
_WIDENINGS = tuple((side + 2) / side for side in (_SIDE / 2, _SIDE, 2 * _SIDE))
_ROUNDINGS = 4  # that the widening of an edge takes, in the dtype of the box
_MARGIN = 2  # pixels that a mask may reach beyond its widened box: one from truncation, one from an inclusive end
_WINDOW = 5  # pixels: a shift of one, and the neighbours that interpolation then draws on
_ALIASED = 6  # pixels: along a shorter side, a shift samples the mask at places that its neighbours say nothing of
_SKIPPED = 0.02  # of a shrunken mask's pixels may land on a detail that it had skipped: enough for 3,000 random ones


def is_pasted(masks: Tensor, boxes: Tensor) -> bool:
    """Whether these are images of probabilities, one to a box, that are zero outside it."""
    if not masks.is_floating_point() or masks.shape[1:-2] not in ((), (1,)) or masks.numel() == 0:
        return False
    corners = _widened_boxes(boxes, max(_WIDENINGS)) + torch.tensor([-1, -1, 1, 1], device="cpu") * _MARGIN
    any_value = any_zero = False
    for mask, (left, top, right, bottom) in zip(masks, corners.tolist(), strict=True):
        image = widened(mask).reshape(mask.shape[-2:])
        rows, columns = image.nonzero().unbind(1)
        inside = (rows >= top) & (rows <= bottom) & (columns >= left) & (columns <= right)
        if not inside.all() or image.min() < 0 or image.max() > 1 + _ROUNDINGS * torch.finfo(masks.dtype).eps:
            return False
        any_value |= len(rows) > 0
        any_zero |= len(rows) < image.numel()
    return any_value and any_zero


def crossed(actual: Tensor, expected: Tensor) -> Tensor:
    """For each pair of boxes, whether an edge is at another whole pixel, by any of the usual ways to find that."""
    now, before = widened(actual), widened(expected)
    found = (now.floor() != before.floor()) | (now.round() != before.round())
    moved = (now != before).view(-1, 2, 2).any(1).repeat(1, 2)
    eps = torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0.0
    slack = _ROUNDINGS * eps * before.abs().amax(1, keepdim=True)
    for widening in _WIDENINGS:
        a, e = _widened_boxes(now, widening), _widened_boxes(before, widening)
        found |= moved & ((torch.minimum(a, e) - slack).trunc() != (torch.maximum(a, e) + slack).trunc())
    return found.any(1)


def looks_shifted(actual: Tensor, expected: Tensor) -> bool:
    """Whether a mask has changed by more than a tenth of its steepest step, which rounding alone does not do."""
    now, before = _images(actual, expected)
    return 10 * float((now - before).abs().max()) > max(float(step.max()) for step in _steps(before))


def without_shift(actual: Tensor, expected: Tensor) -> Tensor:
    """The expected mask, plus what a shift by one pixel cannot explain of the actual one.

    A shifted pixel lies near the values around it, and all of them together move by no more than all steps do.
    """
    now, before = _images(actual, expected)
    high, low = (sign * max_pool2d(pad(sign * before[None], [_WINDOW // 2] * 4), _WINDOW, 1)[0] for sign in (1, -1))
    anywhere = now - now.clamp(torch.zeros_like(high), (high > 0).double())
    side = min(int(before.any(axis).sum()) for axis in (0, 1))
    if 0 < side < _ALIASED:
        return (before + anywhere).view(expected.shape)
    if not (now - before).abs().sum() <= sum(step.sum() for step in _steps(before)):
        return actual
    rest = (
        now - now.clamp((2 * low - high).clamp(min=0), torch.maximum((2 * high - low).clamp(max=1), high))
    ).flatten()
    if side < _SIDE:
        skipped = rest.abs().topk(math.ceil(_SKIPPED * int(before.count_nonzero()))).indices
        rest[skipped] = anywhere.flatten()[skipped]
    return before.view(expected.shape) + rest.view(expected.shape)


def _images(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    return widened(actual).reshape(expected.shape[-2:]), widened(expected).reshape(expected.shape[-2:])


def _steps(image: Tensor) -> list[Tensor]:
    """The differences between neighbouring pixels, down and across."""
    return [pad(image, [1] * 4).diff(dim=axis).abs() for axis in (0, 1)]


def _widened_boxes(boxes: Tensor, widening: float) -> Tensor:
    low, high = widened(boxes).split(2, 1)
    extra = (high - low) * (widening - 1) / 2
    return torch.cat([low - extra, high + extra], 1)

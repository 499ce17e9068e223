"""How far a tensor is from its float64 twin, computed on the tensor's device without waiting for it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gm.compare.kernel import clipped
from gm.schema import RelativeError
from gm.tensors.kinds import is_dense, is_inexact

TF32_UNIT = 2.0**-11
MASK = -9e3  # values below this are masks, the smallest of which is -1e4, and they would drown the others
_SAMPLED = 4_096  # elements, for a median within 3%
_FAINT = 1e-3  # of the RMS: smaller elements, as in the tail of a GELU, need not be exact relative to themselves
_LARGEST = 1e150  # for an error that is not finite: its square still fits float64


def unit_of(dtype: torch.dtype) -> float:
    """The most that one rounding moves a value, as a share of it."""
    return torch.finfo(dtype).eps / 2


def is_judged(value: object) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter)
    return isinstance(value, Tensor) and is_plain and is_inexact(value) and is_dense(value) and value.numel() > 0


def error_of(result: Tensor, exact: Tensor, *, terms: Tensor | None = None, counted: Tensor | None = None) -> Tensor:
    """The two numbers of a `RelativeError`. `terms` is the size that each element would have had nothing cancelled."""
    info, exact = torch.finfo(result.dtype), _real(exact)
    inside = (exact > MASK).logical_and_(exact < info.max)
    outside = (inside if counted is None else inside.logical_and_(counted)).logical_not_()
    # A GPU may flush subnormal values to zero. float16 keeps them, so there it is one of their steps.
    underflow = info.tiny * info.eps if result.dtype == torch.float16 else info.tiny
    error = _real(result).sub(exact).abs_().masked_fill_(outside, 0).sub_(underflow).clamp_(0, _LARGEST)
    error.nan_to_num_(_LARGEST)
    size = exact.abs()
    size = (size if terms is None else torch.maximum(size, _real(terms).abs().nan_to_num_(0, 0))).masked_fill_(
        outside, 0
    )
    norm = torch.linalg.vector_norm(size).clamp_(min=info.tiny)
    rms = norm / (outside.numel() - outside.sum()).clamp_(min=1).sqrt()
    spread = torch.maximum(torch.linalg.vector_norm(error) / norm, _median_error(error, size, rms))
    return torch.stack([spread, error.div_(size.add_(rms)).max()])


def _median_error(error: Tensor, size: Tensor, rms: Tensor) -> Tensor:
    """The typical element's relative error. It equals the RMS error for even noise, and no huge channel hides it."""
    step = 1 if error.numel() <= _SAMPLED else _prime_from(error.numel() // _SAMPLED)
    error, size = error.reshape(-1)[::step], size.reshape(-1)[::step]
    return (error / (size + _FAINT * rms)).masked_fill_(size == 0, math.nan).nanmedian().nan_to_num_(0.0)


@functools.cache
def _prime_from(least: int) -> int:
    """A step that does not keep to a few of a tensor's channels. Their counts have only small factors."""
    return next(n for n in itertools.count(max(least, 11)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def error_at_most(result: Tensor, exact: Tensor) -> Tensor:
    """The same in three steps, with the worst element set against the RMS alone. Any infinity makes it NaN."""
    exact = _real(exact)
    error, norm = _real(result).sub(exact), torch.linalg.vector_norm(exact).clamp_(min=torch.finfo(result.dtype).tiny)
    return torch.stack([torch.linalg.vector_norm(error), error.abs_().max() * error.numel() ** 0.5]) / norm


def fetched(errors: Sequence[Tensor]) -> list[RelativeError]:
    """The errors as numbers, with one wait for each device."""
    found: dict[int, RelativeError] = {}
    for device in {error.device for error in errors}:
        own = [at for at, error in enumerate(errors) if error.device == device]
        for at, (rms, worst) in zip(own, torch.stack([errors[at] for at in own]).tolist(), strict=True):
            found[at] = RelativeError(clipped(rms), clipped(worst))
    return [found[at] for at in range(len(errors))]


def largest(errors: Iterable[RelativeError]) -> RelativeError:
    errors = list(errors)
    return RelativeError(max(error.rms for error in errors), max(error.worst for error in errors))


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()

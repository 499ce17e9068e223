"""What should not matter to whether two computations agree, and is therefore varied."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gm.run.backward import weighting
from gm.run.inputs import Inputs
from gm.run.other_values import with_other_values
from gm.tensors.kinds import has_memory, is_inexact, is_opaque

_GAP = 16  # elements between two rows: kernels may rely on rows that start at a multiple of 16 bytes
_OF_A_LOSS = 0.75  # its upstream gradient: a fused loss may take that for 1

Layout = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Variation:
    name: str | None = None
    is_second: bool = False  # the result is that of a second call, with other values
    inputs: Layout | None = None
    upstream: Layout | None = None
    is_even: bool = False  # the upstream gradient is 1 everywhere
    fills: bool = False  # new memory holds NaN
    no_grad: bool = False
    cut: tuple[int, int] | None = None  # axes of the first size are cut to the second

    @property
    def keeps_values(self) -> bool:
        return not (self.is_second or self.is_even or self.no_grad or self.cut)

    @property
    def is_ordinary_use(self) -> bool:
        """Code may insist on a layout or a size, but not on being called only once, or only with gradients."""
        return (self.is_second or self.no_grad) and not (self.inputs or self.upstream or self.fills or self.cut)

    def of(self, given: Inputs) -> Inputs:
        inputs = with_other_values(given) if self.is_second else given

        def changed(_: str, tensor: Tensor) -> Tensor:
            if not has_memory(tensor) or is_opaque(tensor.dtype) or not tensor.ndim:
                return tensor
            values = _cut(tensor.detach(), *self.cut) if self.cut else tensor.detach()
            return (self.inputs(values) if self.inputs else values).requires_grad_(tensor.requires_grad)

        return inputs.map(changed) if self.cut or self.inputs else inputs

    def gradient(self, path: str, output: Tensor) -> Tensor:
        if self.is_even or output.numel() == 1:
            return torch.ones_like(output) * (1 if self.is_even else _OF_A_LOSS)
        values = weighting(path, output)
        return self.upstream(values) if self.upstream else values


def _transposed(tensor: Tensor) -> Tensor:
    """The same values, with the first axis as the one that is dense in memory. A vector gets a step of 2."""
    if tensor.ndim == 1:
        return torch.stack([tensor, torch.zeros_like(tensor)], 1)[:, 0]
    backwards = list(reversed(range(tensor.ndim)))
    return tensor.permute(backwards).contiguous().permute(backwards)


def _with_gaps(tensor: Tensor) -> Tensor:
    """The same values, as a slice of longer rows."""
    return torch.cat([tensor, tensor.new_zeros(*tensor.shape[:-1], _GAP)], -1)[..., : tensor.shape[-1]]


def _cut(tensor: Tensor, size: int, to: int) -> Tensor:
    """Integers that could be indices or lengths along such an axis stay so."""
    values = tensor[tuple(slice(to if extent == size else None) for extent in tensor.shape)].clone()
    if not is_inexact(tensor) and tensor.numel() and 1 < (largest := int(tensor.long().max())) <= size:
        values = values.clamp(max=to if largest == size else to - 1)
    return values.contiguous()


AS_GIVEN = Variation()
EVEN = Variation(is_even=True)
UNEVEN = "an uneven upstream gradient"  # which every pass but the even one has
NAN = Variation("torch.empty filled with NaN", fills=True)
NO_GRAD = Variation("torch.no_grad()", no_grad=True)
_SECOND = Variation("a second call with other values", is_second=True)
_OF_INPUTS, _OF_UPSTREAM = "other strides of the inputs", "other strides of the upstream gradient"


def groups(*, backward: bool, has_rows: bool) -> Iterator[tuple[Variation, list[Variation]]]:
    """Variations that one pass tries together, and then each alone. `has_rows` is for floats with several axes."""
    for layout in [_transposed, _with_gaps][: 1 + (has_rows or backward)]:
        is_first = layout is _transposed
        parts = [Variation(_OF_INPUTS, inputs=layout), *[Variation(_OF_UPSTREAM, upstream=layout)] * backward]
        parts = [NAN, *parts, _SECOND] if is_first else parts
        name = " and ".join(str(each.name) for each in parts)
        yield Variation(name, is_second=is_first, inputs=layout, upstream=layout, fills=is_first), parts


def cuts(tensors: Mapping[str, Tensor]) -> list[Variation]:
    """Each size of an axis cut to 1, 2, 3, just over a half and one less. The smallest inputs come first."""
    shapes = [each.shape for each in tensors.values() if has_memory(each)]
    sizes = {size for shape in shapes for size in shape}
    pairs = {(size, to) for size in sizes for to in (1, 2, 3, size // 2 + 1, size - 1) if 0 < to < size}

    def elements(pair: tuple[int, int]) -> tuple[int, int]:
        return sum(math.prod(pair[1] if extent == pair[0] else extent for extent in shape) for shape in shapes), pair[0]

    return [Variation(f"the size {to} in place of {size}", cut=(size, to)) for size, to in sorted(pairs, key=elements)]

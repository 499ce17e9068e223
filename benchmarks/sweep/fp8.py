"""Models whose matrix products are fake-quantised to FP8, and faults in that quantisation."""

import types
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .architecture import Specimen
from .change import Change, in_module
from .layers import matrix_of
from .rows import FP8

_LEAST_AMAX = 1e-12  # keeps the scale of a tensor of zeros from being zero


@dataclass(frozen=True)
class Quantiser:
    """Rounds to FP8 and back, with one scale for the whole tensor."""

    dtype: torch.dtype = torch.float8_e4m3fn
    headroom: float = 1.0  # the largest value that can be held, as a multiple of the tensor's largest

    def __call__(self, x: Tensor) -> Tensor:
        largest = torch.finfo(self.dtype).max
        scale = x.abs().amax().clamp(min=_LEAST_AMAX) * self.headroom / largest
        return (x / scale).clamp(-largest, largest).to(self.dtype).to(x.dtype) * scale


def quantised(specimen: Specimen) -> Specimen:
    copy = specimen.copy()
    for module in copy.model.modules():
        if matrix_of(module) is not None:
            module.quantiser = Quantiser()
            module.forward = types.MethodType(_forward, module)  # unlike a closure, it follows a deep copy
    return copy


def is_quantised(module: nn.Module) -> bool:
    return hasattr(module, "quantiser")


def product(module: nn.Module, x: Tensor, bias: Tensor | None) -> Tensor:
    x, weight = module.quantiser(x), module.quantiser(matrix_of(module))
    return F.conv2d(x, weight[..., None, None], bias) if isinstance(module, nn.Conv2d) else F.linear(x, weight, bias)


def _forward(module: nn.Module, x: Tensor) -> Tensor:
    return product(module, x, module.bias)


def _fault(name, quantiser):
    plant = in_module(lambda module: setattr(module, "quantiser", quantiser))
    return Change(name, "fp8", lambda site: is_quantised(site.module), plant, (FP8,))


FP8_FAULTS = [
    _fault("fp8_e5m2", Quantiser(torch.float8_e5m2)),
    _fault("fp8_scale_clips", Quantiser(headroom=0.75)),
    _fault("fp8_dropped", lambda x: x),
    _fault("fp8_scale_underflows", Quantiser(headroom=4096)),  # leaves e4m3 under three octaves of normal numbers
]

"""What the sweep runs: a model with its inputs, and the recipe that builds them."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import gm


@dataclass(frozen=True)
class Specimen:
    """A built model with its keyword inputs. Some models cache tensors as they run, so only copies are ever run."""

    model: nn.Module
    inputs: dict[str, Tensor]

    @property
    def allow(self) -> tuple[str, ...]:
        """Even in eval mode wav2vec 2.0 and its kin draw for layer drop, and Switch casts its router's weights.

        ConViT fills a buffer on its first call.
        """
        config = getattr(self.model, "config", None)
        fills = any("rel_indices" in module._buffers for module in self.model.modules())
        return ("random",) * hasattr(config, "conv_stride") + ("stateful",) * (hasattr(config, "router_dtype") or fills)

    def copy(self) -> "Specimen":
        return copy.deepcopy(self)

    def with_16_bit_weights(self) -> "Specimen":
        """A copy in bf16. Rotary frequencies stay in float32, as they do when a checkpoint is loaded."""
        model = copy.deepcopy(self.model)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and "inv_freq" not in name:
                tensor.data = tensor.data.bfloat16()
        return Specimen(model, self._inputs_as(torch.bfloat16))

    @torch.no_grad()
    def run(self, device: str = "cpu") -> Tensor:
        """Every floating-point output, in one vector."""
        result = self.model.to(device)(**{name: x.to(device) for name, x in self.inputs.items()})
        return torch.cat([tensor.double().flatten() for tensor in _floats(result)])

    def run_in_float64(self) -> Tensor:
        """With torch alone, so that it can judge gm. The model stays in float64."""
        if hasattr(self.model, "config"):
            self.model.config._experts_implementation = "eager"  # the grouped product has no float64 kernel
        torch.set_default_dtype(torch.float64)
        try:
            return Specimen(self.model.double(), self._inputs_as(torch.float64)).run()
        finally:
            torch.set_default_dtype(torch.float32)

    def _inputs_as(self, dtype: torch.dtype) -> dict[str, Tensor]:
        return {name: x.to(dtype) if x.is_floating_point() else x for name, x in self.inputs.items()}


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str
    make: Callable[[], tuple[nn.Module, dict[str, Tensor]]]

    def build(self) -> Specimen:
        torch.manual_seed(0)  # a few models draw a buffer when they are made
        model, inputs = self.make()
        for module in gm.seeded(model).modules():
            _restore_norm_scale(module)
            _restore_expert_scale(module)
        return Specimen(model.eval(), inputs)


def _restore_norm_scale(module: nn.Module) -> None:
    """gm.seeded scales timm's norms that hold an activation by 0.5, which leaves an output of little but its bias."""
    if isinstance(module, nn.BatchNorm2d) and hasattr(module, "act"):
        module.weight.data *= 2


def _restore_expert_scale(module: nn.Module) -> None:
    """gm.seeded takes a stack of experts' matrices for one wide layer, which leaves them 1e-4 of the output."""
    if "Experts" in type(module).__name__:
        for stack in (parameter for parameter in module.parameters(recurse=False) if parameter.ndim == 3):
            stack.data *= math.sqrt(stack.shape[1])


def _floats(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else ()
    return [tensor for item in items for tensor in _floats(item)]

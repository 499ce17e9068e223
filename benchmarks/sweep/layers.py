"""What several kinds of change need to know of a layer and of 16-bit arithmetic."""

import torch
from torch import Tensor, nn

NARROW = (torch.float16, torch.bfloat16)


def working_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take `x`."""
    device = x.device.type
    follows_autocast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if follows_autocast else x.dtype


def matrix_of(module: nn.Module) -> Tensor | None:
    """The weight as [outputs, inputs], if the module is a plain matrix product."""
    if type(module) is nn.Linear:
        return module.weight
    if type(module).__name__ == "Conv1D":
        return module.weight.T
    is_pointwise = type(module) is nn.Conv2d and (module.kernel_size, module.stride) == ((1, 1), (1, 1))
    return module.weight.flatten(1) if is_pointwise and module.groups == 1 and module.padding == (0, 0) else None

"""A change to a model, and the modules that it could be planted in."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .architecture import Specimen
from .rows import UNQUANTISED, Kind

ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


@dataclass(frozen=True)
class Site:
    """A module that a pass calls, with what it was first given and first gave."""

    name: str
    module: nn.Module
    input: Tensor | None  # the first positional argument, if it is a floating-point tensor
    output: Tensor | None  # if it is one floating-point tensor


@dataclass(frozen=True)
class Change:
    name: str
    kind: Kind
    fits: Callable[[Site], bool]
    plant: Callable[[Specimen, str], None]  # in place, in the module of that name
    settings: tuple[str, ...] = UNQUANTISED
    needs_gpu: bool = False
    suffix: str = ""  # what gm should name below the module, such as a parameter


def in_module(alter: Callable[[nn.Module], None]) -> Callable[[Specimen, str], None]:
    return lambda specimen, name: alter(specimen.model.get_submodule(name))


def sites_of(specimen: Specimen) -> list[Site]:
    """In the order of their first calls. The model itself comes first, with an empty name."""
    copy, inputs, outputs = specimen.copy(), {}, {}
    names = {module: name for name, module in copy.model.named_modules()}

    def note_input(module, arguments):
        inputs.setdefault(module, _if_float(arguments[0] if arguments else None))

    def note_output(module, _, output):
        if module not in outputs and _if_float(output) is not None:
            outputs[module] = output.clone()  # an activation may overwrite it

    hooks = [module.register_forward_pre_hook(note_input) for module in names]
    hooks += [module.register_forward_hook(note_output) for module in names]
    copy.run()
    for hook in hooks:
        hook.remove()
    return [Site(names[module], module, x, outputs.get(module)) for module, x in inputs.items()]


def _if_float(value: object) -> Tensor | None:
    return value if isinstance(value, Tensor) and value.is_floating_point() else None


def activation_of(module: nn.Module) -> str | None:
    """Which of ACTIVATIONS a module computes. Each library has classes of its own, so the values decide."""
    if not any(word in type(module).__name__.lower() for word in ("elu", "silu", "swish")) or [*module.parameters()]:
        return None
    x = torch.linspace(-8, 8, 65, dtype=torch.float64)
    y = module(x.clone())
    return next((name for name, known in ACTIVATIONS.items() if torch.allclose(y, known(x), atol=1e-8)), None)

"""A change to a model, and the modules that it could be planted in."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .architecture import Specimen
from .rows import SETTINGS, Kind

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
    """A module that a pass calls, with what it was first given."""

    name: str
    module: nn.Module
    input: Tensor | None  # the first positional argument, if it is a floating-point tensor


@dataclass(frozen=True)
class Change:
    name: str
    kind: Kind
    fits: Callable[[Site], bool]
    plant: Callable[[Specimen, str], None]  # in place, in the module of that name
    settings: tuple[str, ...] = SETTINGS
    needs_gpu: bool = False
    suffix: str = ""  # what gm should name below the module, such as a parameter


def in_module(alter: Callable[[nn.Module], None]) -> Callable[[Specimen, str], None]:
    return lambda specimen, name: alter(specimen.model.get_submodule(name))


def sites_of(specimen: Specimen) -> list[Site]:
    """In the order of their first calls. The model itself comes first, with an empty name."""
    copy, sites = specimen.copy(), {}
    names = {module: name for name, module in copy.model.named_modules()}

    def note(module, arguments):
        first = arguments[0] if arguments else None
        is_float = isinstance(first, Tensor) and first.is_floating_point()
        sites.setdefault(module, Site(names[module], module, first if is_float else None))

    hooks = [module.register_forward_pre_hook(note) for module in names]
    copy.run()
    for hook in hooks:
        hook.remove()
    return list(sites.values())


def activation_of(module: nn.Module) -> str | None:
    """Which of ACTIVATIONS a module computes. Each library has classes of its own, so the values decide."""
    if not any(word in type(module).__name__.lower() for word in ("elu", "silu", "swish")) or [*module.parameters()]:
        return None
    x = torch.linspace(-8, 8, 65, dtype=torch.float64)
    y = module(x.clone())
    return next((name for name, known in ACTIVATIONS.items() if torch.allclose(y, known(x), atol=1e-8)), None)

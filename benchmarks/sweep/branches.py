"""Faults in a branch that a module's own code takes only at 16 bits. A plain float64 pass never meets them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .architecture import Specimen
from .cases import why_not_without_gm
from .change import ACTIVATIONS, Change, Site, activation_of, in_module
from .faults import OTHER_EPS, eps_name, has_bias, is_layer, without_bias
from .layers import NARROW, working_dtype
from .rows import SIXTEEN_BITS


def force(specimen: Specimen, name: str) -> None:
    """Makes a planted branch run at every dtype, so that its size can be measured in float64."""
    specimen.model.get_submodule(name).takes_branch = lambda x: True


def is_taken(specimen: Specimen, name: str, device: str, setting: str) -> bool:
    """Whether a planted branch runs. Autocast leaves some inputs in float32, such as those of most norms."""
    dtypes = set()
    specimen.model.get_submodule(name).takes_branch = lambda x: dtypes.add(x.dtype)
    why_not_without_gm(specimen, device, setting)
    return not dtypes.isdisjoint(NARROW)


def _branch(name, fits, make_wrong, *, casts=False):
    """`make_wrong(module, forward)` gives the branch. With `casts`, the module does autocast's cast itself."""

    def alter(module):
        right = module.forward
        wrong = make_wrong(module, right)

        def forward(x, *rest, **options):
            x = x.to(working_dtype(x)) if casts else x
            return (wrong if module.takes_branch(x) else right)(x, *rest, **options)

        module.forward, module.takes_branch = forward, lambda x: x.dtype in NARROW

    def fits_narrow(site):
        return site.input is not None and site.input.dtype in NARROW and fits(site)

    return Change(f"branch_{name}", "branch", fits_narrow, in_module(alter), SIXTEEN_BITS)


def _gain(factor):
    return lambda _, forward: lambda *inputs, **options: forward(*inputs, **options) * factor


def _is_residual(site: Site) -> bool:
    """Whether a block adds to its input something that is smaller than it."""
    x, y = site.input, site.output
    if y is None or y.shape != x.shape or not site.name or not any(True for _ in site.module.children()):
        return False
    return bool(0 < (y - x).float().norm() < x.float().norm())


def _larger_term(_, forward):
    def wrong(x, *rest, **options):
        y = forward(x.clone(), *rest, **options)
        return y + 0.02 * (y - x)

    return wrong


def _other_eps(module, forward):
    name = eps_name(module)
    eps = getattr(module, name)

    def wrong(*inputs, **options):
        setattr(module, name, OTHER_EPS)
        try:
            return forward(*inputs, **options)
        finally:
            setattr(module, name, eps)

    return wrong


def _sigmoid_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)  # the approximation that CLIP uses


def _approximation(name, by):
    return _branch(name, lambda site: activation_of(site.module) in by, lambda module, _: by[activation_of(module)])


BRANCHES = [
    _branch("gain_1pct", is_layer, _gain(1.01), casts=True),
    _branch("residual_term", _is_residual, _larger_term),
    _approximation("fast_activation", {"gelu": _sigmoid_gelu, "gelu_tanh": _sigmoid_gelu, "silu": F.hardswish}),
    _branch("gain_0.3pct", is_layer, _gain(1.003), casts=True),
    _branch("norm_eps", lambda site: eps_name(site.module) is not None, _other_eps),
    _branch("dropped_bias", has_bias, lambda module, _: without_bias(module), casts=True),
    _approximation("gelu_approximation", {"gelu": ACTIVATIONS["gelu_tanh"], "gelu_tanh": F.gelu}),
]

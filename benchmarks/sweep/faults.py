"""Faults in a model's code or weights, which gm should catch at every setting and trace to their module."""

import torch
from torch import nn
from torch.nn import functional as F

from . import fp8
from .change import ACTIVATIONS, Change, activation_of, in_module
from .rows import SETTINGS

OTHER_EPS = 2e-3
_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")
_SCALE_NAMES = ("scaling", "scale")


def _wrap(module, before=lambda x: x, after=lambda y: y):
    forward = module.forward
    module.forward = lambda x, *rest, **options: after(forward(before(x), *rest, **options))


def _is_convolution(module):
    return isinstance(module, (nn.Conv1d, nn.Conv2d))


def is_layer(site):
    module = site.module
    is_layer = isinstance(module, nn.Linear) or _is_convolution(module) or type(module).__name__ == "Conv1D"
    return is_layer and site.input is not None


def _is_block(site):
    return site.input is not None and any(True for _ in site.module.children()) and bool(site.name)


def _is_attention(site):
    return any(word in type(site.module).__name__ for word in ("Attention", "Attn"))


def _floats_among(module, names):
    return [name for name in names if isinstance(getattr(module, name, None), float)]


def _in_channels(edit):
    """`edit` works in place on a layer's output, which it sees with the channels last."""

    def alter(module):
        def after(y):
            y = y.clone()
            edit(y.movedim(1 if _is_convolution(module) else -1, -1))
            return y

        _wrap(module, after=after)

    return alter


def _gain(factor):
    return _in_channels(lambda y: y[..., ::2].mul_(factor))


def _swap_channels(y):
    y[..., :2] = y[..., :2].flip(-1)


def _shift_position(y):
    y[..., 1, :] = y[..., 0, :].clone()


def _has_positions(site):
    return is_layer(site) and site.input.ndim > 2 and site.input.shape[-1 if _is_convolution(site.module) else -2] > 3


def eps_name(module):
    return next(iter(_floats_among(module, _EPS_NAMES)), None)


def _other_eps(module):
    setattr(module, eps_name(module), OTHER_EPS)


def _replace_activation(replacements):
    def alter(module):
        module.forward = ACTIVATIONS[replacements[activation_of(module)]]

    return lambda site: activation_of(site.module) in replacements, alter


def has_bias(site):
    return type(site.module) in (nn.Linear, nn.Conv1d, nn.Conv2d) and site.module.bias is not None


def without_bias(module):
    """The parameter stays, so that this is a fault of the code and not of the weights."""
    if fp8.is_quantised(module):
        return lambda x: fp8.product(module, x, None)
    product = module._conv_forward if _is_convolution(module) else F.linear
    return lambda x: product(x, module.weight, None)


def _drop_bias(module):
    module.forward = without_bias(module)


def _scale_attention(module):
    name = _floats_among(module, _SCALE_NAMES)[0]
    setattr(module, name, getattr(module, name) * 1.05)
    if hasattr(module, "fused_attn"):
        module.fused_attn = False  # timm's fused path ignores the scale


def _is_padded(site):
    return isinstance(site.module, nn.Conv2d) and site.module.padding not in ((0, 0), "valid")


def _stretch_positions(module):
    forward = module.forward
    module.forward = lambda x, position_ids, *rest, **options: forward(x, position_ids * 1.01, *rest, **options)


def _routes(site):
    top_k = getattr(site.module, "top_k", None)
    return isinstance(top_k, int) and top_k > 1


def _average_pool(module):
    module.forward = lambda x: F.avg_pool2d(x, module.kernel_size, module.stride, module.padding, module.ceil_mode)


@torch.no_grad()
def _scale_weight(module):
    module.weight.mul_(1.01)


def _set(name, value):
    return lambda module: setattr(module, name, value)


_OTHER_ACTIVATION = {
    "relu": "leaky_relu",
    "leaky_relu": "relu",
    "relu6": "hardswish",
    "hardswish": "silu",
    "silu": "gelu",
    "gelu": "silu",
    "gelu_tanh": "silu",
}
# name: (which modules it fits, what it does to one)
_IN_CODE = {
    "gain_1pct": (is_layer, _gain(1.01)),
    "norm_eps": (lambda site: eps_name(site.module) is not None, _other_eps),
    "other_activation": _replace_activation(_OTHER_ACTIVATION),
    "fewer_experts": (_routes, _set("top_k", 1)),
    "gain_0.1pct": (is_layer, _gain(1.001)),
    "dropped_bias": (has_bias, _drop_bias),
    "attention_scale": (
        lambda site: _is_attention(site) and bool(_floats_among(site.module, _SCALE_NAMES)),
        _scale_attention,
    ),
    "padding_mode": (_is_padded, _set("padding_mode", "replicate")),
    "shifted_position": (_has_positions, _in_channels(_shift_position)),
    "gelu_approximation": _replace_activation({"gelu": "gelu_tanh", "gelu_tanh": "gelu"}),
    "rotary_angle": (lambda site: hasattr(site.module, "inv_freq"), _stretch_positions),
    "block_input": (_is_block, lambda module: _wrap(module, before=lambda x: x * 1.005)),
    "not_causal": (lambda site: getattr(site.module, "is_causal", False) is True, _set("is_causal", False)),
    "average_pool": (lambda site: isinstance(site.module, nn.MaxPool2d), _average_pool),
    "swapped_channels": (is_layer, _in_channels(_swap_channels)),
    "offset": (is_layer, _in_channels(lambda y: y[..., ::2].add_(0.01))),
}
FAULTS = [
    *(Change(name, "fault", fits, in_module(alter), SETTINGS) for name, (fits, alter) in _IN_CODE.items()),
    Change("weight_1pct", "fault", is_layer, in_module(_scale_weight), SETTINGS, suffix=".weight"),
]

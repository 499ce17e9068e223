"""Changes that leave the function as it was, which gm should pass at every setting."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from .change import Change
from .rows import PRECISIONS

_QKV_NAMES = (("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("q", "k", "v"), ("q_lin", "k_lin", "v_lin"))


def _whole_model(applies):
    return lambda site: not site.name and bool(applies(site.module))


def _uses_sdpa(model):
    if hasattr(model, "config"):
        return model.config._attn_implementation == "sdpa"
    return any(getattr(module, "fused_attn", False) for module in model.modules())


def _eager_attention(specimen, _):
    for module in specimen.model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = "eager"


def _has_convolutions(model):
    return any(isinstance(module, nn.Conv2d) for module in model.modules())


def _channels_last(specimen, _):
    for tensor in (*specimen.model.parameters(), *specimen.inputs.values()):
        if tensor.ndim == 4:
            tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)


def _foldable(model):
    """Each BatchNorm that is declared right after a convolution of its width, with its parent and that convolution."""
    found = []
    for parent in model.modules():
        children = list(parent.named_children())
        for (_, layer), (name, norm) in zip(children, children[1:], strict=False):  # noqa: RUF007
            is_pair = type(layer) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d)
            if is_pair and layer.out_channels == norm.num_features:
                found.append((parent, name, layer, norm))
    return found


def _fold_batchnorm(specimen, _):
    for parent, name, layer, norm in _foldable(specimen.model):
        fused = nn.utils.fuse_conv_bn_eval(layer, norm)
        layer.weight, layer.bias = fused.weight, fused.bias
        setattr(parent, name, getattr(norm, "act", nn.Identity()))  # timm's norms may hold their activation


class _SplitLinear(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.halves = nn.ModuleList(copy.deepcopy(whole) for _ in range(2))
        for number, half in enumerate(self.halves):
            for parameter in half.parameters():
                parameter.data = parameter.data.chunk(2)[number].clone()

    def forward(self, x):
        return torch.cat([half(x) for half in self.halves], -1)


def _split_projection(specimen, name):
    parent, _, own = name.rpartition(".")
    setattr(specimen.model.get_submodule(parent), own, _SplitLinear(specimen.model.get_submodule(name)))


def _qkv_of(module):
    for names in _QKV_NAMES:
        layers = [getattr(module, name, None) for name in names]
        if all(type(layer) is nn.Linear for layer in layers) and len({layer.in_features for layer in layers}) == 1:
            return layers
    return []


def _share_of_fused(layers, number):
    """Each of the three takes its slice of the fused product, as the attention's own code cannot be rewritten here."""

    def forward(x):
        biases = [layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        fused = F.linear(x, torch.cat([layer.weight for layer in layers]), torch.cat(biases))
        return fused.split([layer.out_features for layer in layers], -1)[number]

    return forward


def _fuse_qkv(specimen, _):
    for layers in map(_qkv_of, specimen.model.modules()):
        for number, layer in enumerate(layers):
            layer.forward = _share_of_fused(layers, number)


REFACTORS = [
    Change("eager_attention", "refactor", _whole_model(_uses_sdpa), _eager_attention),
    Change("channels_last", "refactor", _whole_model(_has_convolutions), _channels_last),
    Change("folded_batchnorm", "refactor", _whole_model(_foldable), _fold_batchnorm, PRECISIONS),
    Change("fused_qkv", "refactor", _whole_model(lambda model: any(map(_qkv_of, model.modules()))), _fuse_qkv),
    Change("split_projection", "refactor", lambda site: type(site.module) is nn.Linear, _split_projection),
]

"""Liger-Kernel 0.8.7: five kernels alone, and four of them in a Llama that trains.

RMSNorm, SwiGLU and the fused loss call their Triton `autograd.Function` directly. LayerNorm and the rotary embedding
ask a dispatcher, which picks the Triton one too unless CuTe DSL is installed. Then their faults are `not reached`.
"""

import functools
import importlib
from collections import OrderedDict
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from torch import nn
from torch.nn import functional as F

import gm

from . import liger_tests
from .trial import DTYPES, PHASES, Fault, Trainer, Trial

WIDTH, HEADS, TOKENS, VOCABULARY = 128, 4, 32, 256


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x, weight, eps, offset=0.0, *_):
    normed = _wide(x) * (_wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normed.to(x.dtype) * (offset + weight)).to(x.dtype)


def layer_norm(x, weight, bias, eps):
    return F.layer_norm(x, weight.shape, weight, bias, eps).to(x.dtype)


def swiglu(gate, up, gate_factor=1.0, down_factor=1.0):
    return F.silu(gate * gate_factor) * up * down_factor


def rope(q, k, cos, sin, *_):
    def turned(x):
        first, second = x.chunk(2, -1)
        return (x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]).to(x.dtype)

    return turned(q), turned(k)


def linear_loss(x, weight, target, bias=None, *_):
    """With Liger's default options, under which its other three results are None."""
    return F.cross_entropy(_wide(F.linear(x, weight, bias)), target), None, None, None


# By Liger's name for each: its function, its formula, and which results of its forward launcher are the function's.
KERNELS = {
    "rms_norm": ("LigerRMSNormFunction", rms_norm, (0,)),
    "layer_norm": ("LigerLayerNormFunction", layer_norm, (0,)),
    "swiglu": ("LigerSiLUMulFunction", swiglu, (2,)),
    "rope": ("LigerRopeFunction", rope, (0, 1)),
    "fused_linear_cross_entropy": ("LigerFusedLinearCrossEntropyFunction", linear_loss, (0,)),
}


def _home(kernel):
    return importlib.import_module(f"liger_kernel.ops.{kernel}")


@functools.cache
def _liger():
    """Liger's layers, with the formulas declared. It is imported late, so that other trials run without it."""
    for kernel, (function, formula, _) in KERNELS.items():
        gm.reference(getattr(_home(kernel), function), formula)
    return importlib.import_module("liger_kernel.transformers")


def _fault(kernel, phase):
    function, _, results = KERNELS[kernel]

    def plant(enlarge):
        launch = getattr(_home(kernel), f"{kernel}_{phase}")

        def faulty(*args, **kwargs):
            return tuple(  # in place, since a result may lie in an argument
                result.copy_(enlarge(result))
                if result is not None and (phase == "backward" or place in results)
                else result
                for place, result in enumerate(launch(*args, **kwargs))
            )

        return mock.patch.object(_home(kernel), f"{kernel}_{phase}", faulty)

    return Fault(function, phase, plant)


class Rotary(nn.Module):
    """The angles are buffers, since gm asks for the gradient of an input, and the kernel gives them none."""

    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        for name, table in zip(("cos", "sin"), liger_tests.angles(TOKENS, WIDTH // HEADS), strict=True):
            self.register_buffer(name, table, persistent=False)

    def forward(self, x):
        q, k = (project(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for project in (self.q, self.k))
        return _liger().liger_rotary_pos_emb(q, k, self.cos, self.sin)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.loss = _liger().LigerFusedLinearCrossEntropyLoss()

    def forward(self, x, target):
        return self.loss(self.head.weight, self.up(x).flatten(0, 1), target.flatten())


def _tokens(rows):
    return (gm.rand(rows, TOKENS) * VOCABULARY).long()


def _alone(kernel, dtype, device):
    liger, x = _liger(), gm.randn(2, TOKENS, WIDTH).to(dtype)
    if kernel == "fused_linear_cross_entropy":
        return gm.seeded(Head()).to(dtype), (x, _tokens(2))
    if kernel == "rope":
        return gm.seeded(Rotary()).to(dtype), x
    if kernel == "swiglu":
        layer = liger.LigerSwiGLUMLP(SimpleNamespace(hidden_size=WIDTH, intermediate_size=2 * WIDTH, hidden_act="silu"))
    else:
        layer = liger.LigerRMSNorm(WIDTH) if kernel == "rms_norm" else liger.LigerLayerNorm(WIDTH)
    layers = OrderedDict(before=nn.Linear(WIDTH, WIDTH), layer=layer, after=nn.Linear(WIDTH, WIDTH))
    return gm.seeded(nn.Sequential(layers)).to(dtype), x


def _llama(dtype, device):
    _liger().apply_liger_kernel_to_llama()
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "vocab_size": VOCABULARY, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=HEADS, num_key_value_heads=2, use_cache=False)
    model = gm.seeded(transformers.LlamaForCausalLM(config)).train()
    for parameter in model.parameters():  # rotary frequencies stay in float32, as they do when a checkpoint is loaded
        parameter.data = parameter.data.to(dtype)
    return Trainer(model, lambda model, ids: model(ids, labels=ids, return_dict=True).loss).run, _tokens(6)


def _own_test(kernel, dtype, device, planted):
    function, formula, _ = KERNELS[kernel]
    return liger_tests.passes(kernel, getattr(_home(kernel), function).apply, formula, dtype, device, planted)


def trials() -> dict[str, Trial]:
    found = {}
    for label, dtype in DTYPES.items():
        for kernel in KERNELS:
            faults, test = [_fault(kernel, phase) for phase in PHASES], functools.partial(_own_test, kernel, dtype)
            build = functools.partial(_alone, kernel, dtype)
            found[f"{kernel}-{label}"] = Trial(build, {"backward": True}, faults, own_test=test)
    for label, dtype, precision in (("bf16", torch.bfloat16, "fp32"), ("autocast", torch.float32, "bf16")):
        build, options = functools.partial(_llama, dtype), {"precisions": precision}
        found[f"llama-{label}"] = Trial(build, options)
        for kernel in (each for each in KERNELS if each != "layer_norm"):
            faults = [_fault(kernel, phase) for phase in PHASES]
            found[f"llama-{label}-{kernel}"] = Trial(build, options, faults, portable=False)
    return found

"""torch's fused optimizers, which the run in float64 does without."""

import contextlib
import warnings

import pytest
import torch
from runs import place, training
from torch import nn, optim

import gm
from gm.judge.optimizers import FusedSteps
from gm.run.model_parts import ModelParts
from gm.run.stream import Stream

pytestmark = pytest.mark.skipif(torch.__version__ < (2, 4), reason="it has no fused optimizers for the CPU")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
OPTIMIZERS = [
    (optim.Adam, {}),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    (optim.AdamW, {"lr": 1e-5, "betas": (0.8, 0.9999)}),
    (optim.AdamW, {"lr": torch.tensor(0.01), "weight_decay": 0.1}),
    (optim.SGD, {"lr": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    (optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1}),
]


def sgd_moves_every_weight(device, dtype):
    """In 16 bits on a CPU, that of torch 2.11 does not."""
    weight = nn.Parameter(torch.ones(999, device=device, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    optim.SGD([weight], 0.5, fused=True).step()
    return bool((weight == 0.5).all())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_healthy_kernels_follow_their_formulas(device, dtype):
    for kind, options in OPTIMIZERS[: -1 if device == "cuda" else None]:
        if kind is optim.SGD and not sgd_moves_every_weight(device, dtype):
            continue
        weights = [nn.Parameter(gm.randn(size).to(device, dtype) * gain) for size, gain in ((1, 1), (999, 1), (70, 0))]
        optimizer, judge = kind(weights, fused=True, **options), FusedSteps()
        for step in range(4):
            for weight in weights:
                weight.grad = gm.randn(*weight.shape, seed=step + 1).to(device, dtype)
            if dtype == torch.float32 and step:  # as a GradScaler does
                optimizer.grad_scale, optimizer.found_inf = (torch.tensor(x, device=device) for x in (8.0, step // 3.0))
            with Stream(ModelParts(), [judge]).open():
                optimizer.step()
        assert not [(fault.error, fault.limit) for fault in judge.faults], (kind, options)


@contextlib.contextmanager
def without_decay(device):
    """AdamW's kernel forgets its weight decay, in every dtype."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("_fused_adamw_", lambda *a, **k: torch._fused_adam_(*a, **k | {"weight_decay": 0}), device.upper())
    try:
        yield
    finally:
        library._destroy()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_wrong_kernel_is_named_where_updates_are_too_noisy_to_show_it(changed, device):
    case = changed(lambda change: training(change, steps=3), "--device", "cpu", precisions=("bf16",))
    assert case.result("fused", "--device", device)["status"] == "pass"
    with without_decay(device):
        result = case.result("fused", "--device", device)
    assert place(result) == ("fail", "backend", 0, "update") and "_fused_adamw_" in result["where"]

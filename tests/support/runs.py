"""A tiny training run, with a switch for each fault and each equal refactor."""

import torch
from torch import nn
from torch.nn import functional as F

import gm


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, gradient):
        (y,) = ctx.saved_tensors
        return gradient * (1 - y * y) * ctx.slope(gradient), None


class Squash(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def forward(self, x):
        return _Tanh.apply(x, self.slope)


def training(change=None, *, steps=5, noisy=False, yields=lambda loss: {"loss": loss}):
    """The bias before the BatchNorm has a gradient of zero. `noisy` adds dropout and shuffling."""
    slopes = {"backward": 1.01}, {"16-bit backward": 1.5}
    squash = Squash(lambda g: slopes[0].get(change) or slopes[g.dtype == torch.bfloat16].get(change, 1))
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 8)]
    model = gm.seeded(nn.Sequential(*layers, squash, nn.Dropout(0.1 * noisy), nn.Linear(8, 3))).train()

    def train(x, y):
        options = {"fused": True} if change == "fused" else {"foreach": change == "foreach"}
        betas, decay = (0.9, 0.998 if change == "beta2" else 0.999), 0.011 if change == "decay" else 0.01
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas, weight_decay=decay, **options)
        scaler = torch.amp.GradScaler(x.device.type, 256) if change == "scaler" else None
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 1e-3 if step < 3 + (change == "late") else 5e-4
            batch = (torch.randperm(len(x)) if noisy else torch.arange(len(x)).roll(step * 5))[:8]
            if change != "zero_grad":
                optimizer.zero_grad()
            for part in batch.split(4):
                loss = F.cross_entropy(model(x[part]), y[part])
                share = loss if change == "undivided" else loss / 2
                (scaler.scale(share) if scaler else share).backward()
            if change == "cast":
                model[5].weight.grad.copy_(model[5].weight.grad.bfloat16())
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            yield yields(loss)

    return train, (gm.randn(32, 1, 6, 6, seed=1), (gm.rand(32, seed=2) * 3).long())


def place(result):
    return result["status"], result["cause"], result["step"], result["phase"]

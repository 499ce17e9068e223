"""The runs of benchmarks/training.py: a hundred tiny healthy ones, and six faults."""

import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

import gm

_DROP = 5  # the step at which the schedule first lowers the learning rate
FAULTS = {  # with the step and the phase that gm should give
    "weight decay 0.011": (0, "update"),
    "beta2 0.998": (1, "update"),  # Adam's first step is the same for any beta2
    "no zero_grad": (1, "backward"),
    "schedule one step late": (_DROP, "update"),
    "loss not divided": (0, "backward"),
    "wrong custom backward": (0, "backward"),
}
_LENGTHS = (300, 160, 300, 100, 100, 100) + (40,) * 8 + (20,) * 86  # long ones first, so that workers end together
_ROWS, _CLASSES, _BATCH = 64, 8, 16


@dataclass(frozen=True)
class Specimen:
    model: object
    inputs: object
    allow: tuple = ()


class _Softsign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return x / (1 + x.abs())

    @staticmethod
    def backward(ctx, gradient):
        return ctx.slope * gradient / (1 + ctx.saved_tensors[0].abs()) ** 2, None


class Softsign(nn.Module):
    slope = 1.0

    def forward(self, x):
        return _Softsign.apply(x, self.slope)


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def _perceptron(width, dropout):
    return [nn.Linear(12, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, width), nn.ReLU()], width


def _convolutions(width, dropout):
    """The bias before the BatchNorm has a gradient of zero, which Adam turns into noise."""
    first = [nn.Conv2d(2, width // 2, 3, padding=1), nn.BatchNorm2d(width // 2), nn.ReLU(), nn.MaxPool2d(2)]
    return [*first, nn.Conv2d(width // 2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(dropout)], 16


def _transformer(width, dropout):
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout, batch_first=True, norm_first=width > 16)
    return [nn.Embedding(_CLASSES, width), layer, Mean()], width


_KINDS = {"convolutions": _convolutions, "transformer": _transformer, "perceptron": _perceptron}


@dataclass(frozen=True)
class Recipe:
    number: int
    kind: str
    steps: int
    optimizer: str
    parts: int  # of a batch, whose gradients are accumulated
    fault: str | None  # the one that is tried on it

    @property
    def name(self):
        return f"{self.number:02}-{self.kind}-{self.optimizer}-{self.steps}"

    def build(self, fault=None):
        pick = random.Random(self.number).choice
        layers, width = _KINDS[self.kind](pick((16, 24)), pick((0.0, 0.1, 0.1)))
        rate, clips, custom = pick((1e-3, 3e-3, 1e-2)), pick((False, True)), Softsign()
        custom.slope = 1.01 if fault == "wrong custom backward" else 1.0
        model = gm.seeded(nn.Sequential(*layers, custom, nn.Linear(width, _CLASSES)), seed=self.number).train()
        start = _DROP + (fault == "schedule one step late")

        def train(x, y):
            optimizer = self._optimizer(model.parameters(), rate, fault)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99 ** max(0, step + 1 - start))
            for _ in range(self.steps):
                if fault != "no zero_grad":
                    optimizer.zero_grad()
                for part in torch.randperm(_ROWS)[:_BATCH].chunk(self.parts):
                    loss = F.cross_entropy(model(x[part]), y[part])
                    (loss if fault == "loss not divided" else loss / self.parts).backward()
                if clips:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                yield {"loss": loss}

        return Specimen(train, (self._inputs(), (gm.rand(_ROWS, seed=self.number) * _CLASSES).long()))

    def _optimizer(self, parameters, rate, fault):
        if self.optimizer == "sgd":
            return torch.optim.SGD(parameters, 10 * rate, momentum=0.9, weight_decay=1e-4)
        betas, decay = (
            (0.9, 0.998 if fault == "beta2 0.998" else 0.999),
            0.011 if fault == "weight decay 0.011" else 0.01,
        )
        fused = {"fused": True} if self.optimizer == "fused" and torch.__version__ >= (2, 4) else {}
        return torch.optim.AdamW(parameters, rate, betas, weight_decay=decay, **fused)

    def _inputs(self):
        if self.kind == "transformer":
            return (gm.rand(_ROWS, 6, seed=-self.number - 1) * _CLASSES).long()
        return gm.randn(_ROWS, *((12,) if self.kind == "perceptron" else (2, 8, 8)), seed=self.number)


def _recipe(number, steps):
    """Each fault is tried on two short runs of each kind of network."""
    turn = number - _LENGTHS.index(20)
    fault = list(FAULTS)[turn // len(_KINDS) % len(FAULTS)] if 0 <= turn < 2 * len(_KINDS) * len(FAULTS) else None
    optimizer = ("adamw", "fused", "sgd", "adamw")[number % (2 if fault else 4)]
    return Recipe(number, list(_KINDS)[number % 3], steps, optimizer, 1 + (fault == "loss not divided"), fault)


RECIPES = {recipe.name: recipe for recipe in (_recipe(*each) for each in enumerate(_LENGTHS))}


def resnet18(steps):
    import torchvision

    model = gm.seeded(torchvision.models.resnet18(num_classes=_CLASSES)).train()

    def train(x, y):
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            optimizer.step()
            yield {"loss": loss}

    return Specimen(train, (gm.randn(8, 3, 32, 32, seed=0), torch.arange(_CLASSES)))

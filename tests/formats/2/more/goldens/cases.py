"""The cases behind all that format 2 holds and the files one folder up lack.

torch 2.14.1 recorded them, except for the baselines of `divergent` and `tied`, which are from torch 1.13.1.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import gm

IS_NEW = torch.__version__ >= "2.14"


def _library():
    """torch drops a library's operators with the object, and this file may be imported again in one process."""
    if not hasattr(torch, "format_2_library"):
        library = torch.format_2_library = torch.library.Library("format_2", "DEF")
        library.define("coarse_tanh(Tensor x) -> Tensor")
        library.impl("coarse_tanh", lambda x: x.tanh() * (1.05 if x.dtype == torch.bfloat16 else 1), "CPU")
        library.define("jitter(Tensor x) -> Tensor")
        library.impl("jitter", lambda x: x + torch.rand(x.shape), "CPU")
    return torch.ops.format_2


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 16)
        self.experts = nn.Linear(8, 16 * 2)

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        results = self.experts(x).view(-1, 16, 2).gather(1, chosen[..., None].expand(-1, -1, 2))
        return (shares[..., None] * results).sum(1)


class Angle:
    def distance(self, actual, expected):
        return float((actual / actual.norm() - expected / expected.norm()).norm())


def net(activation=torch.tanh):
    return gm.seeded(nn.Sequential(nn.Linear(8, 16), Apply(activation), nn.Linear(16, 4))).eval()


@gm.case(precisions=("fp32", "bf16"), backward=True, libraries=("numpy",))
def own_key():
    return net(), gm.randn(3, 8)


@gm.case(backward=True)
def short_gradients():
    return net().bfloat16(), gm.randn(3, 8).bfloat16()


@gm.case(tolerance={"rtol": 1e-3, "atol": 1e-4})
def renamed():
    return net(), gm.randn(3, 8)


@gm.case()
def divergent():
    return net(F.silu if IS_NEW else torch.tanh), gm.randn(3, 8)


@gm.case()
def tied():
    weight = gm.randn(256, 64, seed=1) / 16

    def parities(x):
        pieces = zip(x.flip(1).split(7, 1), weight.flip(0).split(7), strict=True)
        product = sum(a @ b for a, b in pieces) if IS_NEW else x @ weight
        return ((product * 2**13).round() % 2 - 0.5) * x[:, :64]

    return parities, gm.randn(24, 256)


@gm.case()
def exact_tie():
    scores = gm.rand(6)
    scores[2] = scores[4] = 1.5
    return lambda scores, rows: rows[scores.argmax()], (scores, gm.randn(6, 8))


@gm.case()
def experts():
    return gm.seeded(Experts()).eval().bfloat16(), gm.randn(192, 8).bfloat16()


@gm.case(precisions=("fp32", "bf16"))
def refused():
    model = net()
    return lambda x: [round(y * 64) for y in model(x).flatten().tolist()], gm.randn(4, 8)


@gm.case()
def unsound():
    return net(_library().coarse_tanh).bfloat16(), gm.randn(8, 8).bfloat16()


@gm.case(allow=("random",))
def unportable():
    return net(_library().jitter), gm.randn(3, 8)


@gm.case(allow=("random",))
def torch_draws():
    return net(torch.compile(lambda x: x + torch.rand(x.shape), backend="eager")), gm.randn(3, 8)


@gm.case()
def float_samples():
    model = net()

    def sample(x, generator):
        rates = model(x).sigmoid()
        return torch.bernoulli(rates, generator=generator), torch.poisson(rates * 4, generator=generator)

    return sample, (gm.randn(5, 8), torch.Generator().manual_seed(7))


@gm.case()
def nested():
    model = net()

    def run(x):
        y = model(x)
        plain = {"text": "é", "none": None, "number": float(y[0, 0]), "array": np.arange(3), "empty": []}
        return {"pair": (y.double(), torch.complex(y, y + 1)), "numbers": y.flatten().tolist(), "sign": y > 0, 7: plain}

    return run, gm.randn(8, 8)


@gm.case()
def float8():
    return lambda x: {"e4m3": (x * 2).to(torch.float8_e4m3fn), "e5m2": (x * 2).to(torch.float8_e5m2)}, gm.randn(4, 8)


@gm.case(compare={"rows": gm.Unordered(), "best": gm.Choices(scores="scores"), "own": Angle()})
def comparators():
    def run(x):
        found = {"boxes": x[:, :4].abs().cumsum(1) * 50, "scores": x[:, 4].sigmoid(), "labels": torch.arange(6)}
        return {"found": found, "rows": x * 3, "scores": x + 1, "best": x.argmax(1), "own": x - 1}

    return run, gm.randn(6, 8)


@gm.case(compare={"tokens": gm.Choices(scores="scores", generated=True)})
def generated():
    model, table = net(), gm.randn(4, 8)

    def generate(x):
        scores = []
        for _ in range(3):
            scores.append(model(x))
            x = x + table[scores[-1].argmax(-1)]
        return {"tokens": torch.stack(scores, 1).argmax(-1), "scores": torch.stack(scores, 1)}

    return generate, gm.randn(2, 8)


@gm.case(compare=gm.Sketch())
def sketch():
    return lambda x, y: torch.outer(x, y), (gm.randn(64), gm.randn(128))


@gm.case(precisions=("fp32", "bf16"))
def adamw():
    model = net().train()

    def train(x):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
        for batch in x.split(4):
            loss = model(batch).float().square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss

    return train, gm.randn(12, 8)


@gm.case()
def chaotic():
    def iterate(x):
        for _ in range(24):
            x = 4 * x * (1 - x)
            yield x

    return iterate, gm.rand(8)


@gm.case()
def imported():
    return lambda x: x * 2, gm.randn(3, 4)

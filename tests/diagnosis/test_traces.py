"""The module that two traces part in."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import gm
from gm.diagnosis.localise import first_divergence
from gm.run.model_parts import ModelParts
from gm.run.stream import Stream
from gm.run.trace import calls


class Calls(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(x, *self.children())


def trace_of(model):
    parts, tracer = ModelParts.of(model), calls.Tracer(ModelParts.of(model))
    with torch.no_grad(), Stream(parts, [tracer]).open():
        model(gm.randn(4, 8, seed=1))
    return tracer.trace(parts)


def blamed(now, then):
    stored = trace_of(then)
    return first_divergence(trace_of(now), stored.with_noise([stored]), rounds_itself=False).module


GATE, UP, DOWN = (gm.seeded(nn.Linear(8, 8), seed=seed) for seed in range(3))
BOTH = nn.Linear(8, 16)
BOTH.weight.data, BOTH.bias.data = torch.cat([GATE.weight, UP.weight]), torch.cat([GATE.bias, UP.bias])


def gated(names=("gate", "act", "up", "down"), act=nn.SiLU):
    return Calls(lambda x, g, a, u, d: d(a(g(x)) * u(x)), **dict(zip(names, (GATE, act(), UP, DOWN), strict=True)))


def fused(act):
    return Calls(lambda x, b, a, d: d(a((y := b(x))[:, :8]) * y[:, 8:]), both=BOTH, squash=act(), out=DOWN)


@pytest.mark.parametrize(
    ("now", "module"),
    [
        (fused(nn.SiLU), None),
        (fused(nn.GELU), "squash"),
        (gated("abcd", nn.GELU), "b"),
        (nn.Sequential(OrderedDict(body=gated(act=nn.GELU))), "body.act"),
    ],
    ids=["healthy", "fused", "renamed", "wrapped"],
)
def test_a_refactor_does_not_move_the_blame(now, module):
    assert blamed(now, gated()) == module


def test_each_modules_first_call_is_kept_however_long_the_trace(monkeypatch):
    monkeypatch.setattr(calls, "_MAX_EVENTS", 8)

    def deep(last):
        return nn.Sequential(*(nn.Softsign() for _ in range(20)), last, nn.Identity())

    assert blamed(deep(nn.Hardtanh(-9, 0.01)), deep(nn.Hardtanh(-9, 9))) == "20"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: torch.quantize_per_tensor(x, 0.01, 0, torch.qint32),
        lambda x: torch.nested.nested_tensor([x[:1], x[1:]]),
    ],
    ids=["sparse", "csr", "quantised", "nested"],
)
def test_a_tensor_that_is_not_dense_has_its_module(kind):
    if torch.__version__ < (2, 0) and kind is torch.Tensor.to_sparse_csr:
        pytest.skip("it cannot convert one")

    def model(gain):
        return nn.Sequential(GATE, Calls(lambda x: kind(x.relu() * gain)))

    assert blamed(model(1.1), model(1)) == "1"


def test_calls_of_one_module_in_another_order_are_no_fault():
    class Table(nn.Module):
        def forward(self, x, speed):
            return (torch.arange(8.0) * speed).cos()

    def model(speeds, gain):
        def function(x, table, last):
            tables = {speed: table(x, speed) for speed in speeds}
            return last(x * tables[1] + tables[2])

        return Calls(function, table=Table(), last=Calls(lambda x: x.tanh() * gain))

    assert blamed(model((2, 1), 1.01), model((1, 2), 1)) == "last"

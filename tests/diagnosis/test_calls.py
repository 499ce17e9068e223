"""A change between two calls of a module is placed there."""

from deep_cases import Changed, verdict
from torch import nn

import gm


class Repeat(nn.Module):
    def __init__(self, rates):
        super().__init__()
        self.net, self.rates = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), rates

    def forward(self, x):
        for rate in self.rates:
            x = x - rate * self.net(x)
        return x


def repeat(changed):
    return gm.seeded(Repeat((0.5, 0.6 if changed else 0.5, 0.5)))


def test_in_a_function(project, monkeypatch):
    def plain(changed):
        net, rates = repeat(changed).net, repeat(changed).rates

        def denoise(x):
            for rate in rates:
                x = x - rate * net(x)
            return x

        return denoise, gm.randn(4, 8)

    assert verdict(Changed(project, monkeypatch, plain).result()) == ("fail", "model", "before call 3 of Sequential")


def test_in_a_module(project, monkeypatch):
    result = Changed(project, monkeypatch, lambda changed: (repeat(changed), gm.randn(4, 8))).result()
    assert result["where"] == "Repeat"
    assert "before call 3 of net" in result["diagnosis"]["summary"]

"""Recording names each input and module that no output depends on."""

import torch
from measured import Recorded
from torch import nn

import gm


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gated, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.dropped = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.gate = nn.Parameter(torch.zeros(8))

    def forward(self, x, context, scale):
        self.dropped(context)
        x = self.body(x) + self.gate.tanh() * self.gated(x)
        return self.head(x) * torch.tensor(scale.tolist())


def test_each_is_named_and_one_that_passes_unseen_is_not():
    model = gm.seeded(Net())
    model.gate.data.zero_()
    inputs = {"x": gm.randn(4, 8), "context": gm.randn(4, 8)}
    recorded = Recorded(lambda x, context: model(x, context, torch.ones(4)), (inputs["x"], inputs["context"]))
    assert "the input 1." in recorded.warnings[0]
    assert "the modules gated, dropped," in recorded.warnings[1]
    (warning,) = Recorded(lambda x, scale: model(x, x, scale), (inputs["x"], gm.rand(4) + 1)).warnings
    assert "the modules gated, dropped," in warning


def test_integers_and_ties_are_followed():
    table, head = gm.seeded(nn.Embedding(16, 8)), nn.Linear(8, 16, bias=False)
    head.weight = table.weight
    assert Recorded(lambda ids: head(table(ids)).argmax(1), torch.arange(16)).warnings == []

"""Recording names each input and module that no output depends on."""

import copy
import pickle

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


def test_no_probe_gives_a_model_other_indices_or_offsets():
    rows = torch.tensor([[0, 1.3], [17, 2.1], [129, 0.7]]).bfloat16()
    offsets, seen = torch.tensor([0, 2, 5]), []

    def model(rows, offsets, spare):
        seen.append((rows.float()[:, 0].tolist(), offsets.tolist()))
        return rows[:, 1].exp() * offsets

    recorded = Recorded(model, (rows, offsets, gm.randn(3)), allow="vacuous")
    assert all(each == ([0, 17, 129], [0, 2, 5]) for each in seen) and "the input 2" in recorded.warnings[0]


def test_a_model_may_hold_a_tuple_that_cannot_be_walked():
    class Opaque(tuple):
        def __len__(self):
            raise NotImplementedError

        __iter__ = __len__

    model = gm.seeded(nn.Linear(4, 4))
    model.kind = Opaque((1, 2))
    assert Recorded(model, gm.randn(2, 4)).golden.reference


def test_a_way_that_gm_cannot_follow_is_not_taken_for_no_way():
    ways = copy.deepcopy, lambda y: pickle.loads(pickle.dumps(y)), lambda y: torch.from_numpy(y.numpy().round(1))
    for way in ways:
        assert not Recorded(lambda x, way=way: way(x.sin()).cos(), gm.randn(64, seed=1), allow="blunt").warnings

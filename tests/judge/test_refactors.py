"""Whether the function has changed is judged before whether the names or the weights have."""

from collections import OrderedDict

import pytest
import torch
from deep_cases import verdict
from sandbox import another_torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gm


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.act = nn.Linear(8, 8), nn.Linear(8, 8), nn.Tanh()

    def forward(self, x):
        return self.act(self.left(x)) * self.right(x)


class Joined(nn.Module):
    def __init__(self, pair, act):
        super().__init__()
        self.both, self.squash = nn.Linear(8, 16), act
        for name in ("weight", "bias"):
            getattr(self.both, name).data = torch.cat([getattr(pair.left, name), getattr(pair.right, name)])

    def forward(self, x):
        left, right = self.both(x).chunk(2, -1)
        return self.squash(left) * right


def build(change):
    model = gm.seeded(nn.Sequential(Pair(), Pair()))
    if change == "unused weight and a fault":
        model[0].spare, model[1].act = nn.Linear(2, 2), nn.Softsign()
    changed = {
        "wrapped": lambda: nn.Sequential(OrderedDict(body=model)),
        "reentrant": lambda: lambda x: checkpoint(model, x, use_reentrant=True),
        "fused": lambda: nn.Sequential(*(Joined(pair, nn.Tanh()) for pair in model)),
        "fused with a fault": lambda: nn.Sequential(Joined(model[0], nn.Tanh()), Joined(model[1], nn.Softsign())),
    }
    return changed.get(change, lambda: model)(), gm.randn(4, 8)


@pytest.mark.slow
def test_with_gradients(changed):
    case = changed(build, backward=True)
    for change in ("wrapped", "reentrant", "fused"):
        assert case.result(change, "--deep")["status"] == "pass", change
    with another_torch("99.0"):  # its golden joins the revision, and needs no reason
        assert case.use("fused").record().results[0]["status"] == "written"
    assert verdict(case.result("unused weight and a fault")) == ("fail", "model", "1.act")
    result = case.result("fused with a fault")
    assert (*verdict(result), result["differences"][0]["path"]) == ("fail", "model", "1.squash", "output")


def test_what_a_stateful_pass_writes_into_its_buffers_is_checked(changed):
    def normed(change):
        model = gm.seeded(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=0.11 if change is True else 0.1)))
        return (nn.Sequential(model) if change == "wrapped" else model).train(), gm.randn(16, 8)

    case = changed(normed, allow="stateful")
    assert case.result("wrapped", "--deep")["status"] == "pass"
    assert verdict(case.result(True))[:2] == ("fail", "model")

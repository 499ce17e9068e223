"""Writes that no operator shows are found in any call of a loop."""

import pytest
import torch
from torch import nn
from torch.utils._mode_utils import no_dispatch

import gm
from gm.environment.flags import STRICT
from gm.run.float64 import Float64
from gm.run.options import Options
from gm.run.runner import Runner

CALLS = 12
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

USES = {
    "read": lambda y: y.tanh(),
    "overwritten": lambda y: y.tanh_(),
    "read and then overwritten": lambda y: y.tanh() + y.zero_(),
    "read in part": lambda y: torch.cat([y[:, :4], y[:, 4:].tanh()], 1),
    "listed": lambda y: y.new_tensor(y.tolist()),
    "asserted": lambda y: y.tanh() if y[0, 0] == 3 or y[0, 0] < 2 else 1 / 0,
}


def loop(layer, use, written_in):
    def run(x):
        for call in range(CALLS):
            y = layer(x).clamp(max=1)
            if call == written_in:
                y[0, 0] = 2.5
                with no_dispatch():
                    y[0, 0] = 3
            x = use(y)
        return x

    return run


def in_float64(model, x):
    runner = Runner(model, x, Options(), x.device)
    runner.run(STRICT)
    return Float64(runner, x.device).run(), runner.passes - 1


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("written_in", "passes"), [(None, 1), (0, 1), (1, 1), (6, 2), (CALLS - 1, 2)])
def test_the_result_has_the_write_and_only_a_late_one_costs_a_pass(device, use, written_in, passes):
    layer, x = gm.seeded(nn.Linear(8, 8)).to(device), gm.randn(2, 8, seed=1).to(device)
    run, made = in_float64(loop(layer, USES[use], written_in), x)
    (output,) = run.outputs.without_scores()
    exact = loop(layer.double().requires_grad_(False), USES[use], written_in)(x.double())
    assert torch.allclose(output.fields[""].cpu(), exact.cpu(), rtol=0, atol=1e-13)
    assert (bool(run.unseen), made) == (written_in is not None, passes)


def test_nan_and_swapped_memory_are_no_writes(device):
    def run(x):
        for _ in range(CALLS):
            y = (x - 1).log()
            x = x + y.nan_to_num(0, 0, 0).sin() * 0.1
            y.data = y.data.new_zeros(3)
        return x

    found, made = in_float64(run, gm.rand(4, 8, seed=1).to(device) * 2)
    assert (found.unseen, made) == (frozenset(), 1)


class Doubling(nn.Module):
    def forward(self, x):
        with no_dispatch():
            x.mul_(2)
        return x


class Parent(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.first, self.kernel, self.last, self.place = nn.Linear(8, 8), Doubling(), nn.Linear(8, 8), place

    def forward(self, x):
        y = self.kernel(self.first(x)) if self.place == "child" else self.first(x)
        z = self.last(y)
        if self.place != "child":
            self.kernel.forward(z if self.place == "output" else y)
        return self.last(y + z)


@pytest.mark.parametrize(("place", "module"), [("child", "0.kernel"), ("output", "0"), ("input", "0")])
def test_a_write_in_place_belongs_to_the_module_that_holds_the_tensor(device, place, module):
    model = gm.seeded(nn.Sequential(Parent(place))).to(device)
    assert in_float64(model, gm.randn(2, 8).to(device))[0].unseen == {module}

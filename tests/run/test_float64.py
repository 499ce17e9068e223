"""Widening one operator at a time gives what a float64 copy of the model gives."""

import copy

import pytest
import torch
from tiny_models import language_model
from torch import nn
from torch.nn import functional as F

import gm
from gm.environment.detect import CPU
from gm.environment.flags import STRICT
from gm.run.decisions import Decisions
from gm.run.float64 import Float64
from gm.run.formulas import pieces
from gm.run.nudge import Nudge
from gm.run.options import Options
from gm.run.runner import Runner
from gm.run.twins import Twins


def in_float64(model, inputs, **options):
    return Float64(Runner(model, inputs, Options.parse(**options), CPU), CPU).run()


@pytest.mark.parametrize("piece", [1 << 22, 500], ids=["whole", "in pieces"])
def test_16_bit_weights_stay_as_they_are(monkeypatch, piece):
    monkeypatch.setitem(pieces._PIECE, "cpu", piece)
    model, tokens = language_model(torch.bfloat16)
    dtypes = []
    model.head.register_forward_hook(lambda module, *_: dtypes.append(module.weight.dtype))
    found = in_float64(model, tokens).outputs.value()
    assert dtypes == [torch.bfloat16]
    gm.assert_close(found, copy.deepcopy(model).double()(tokens).detach(), rtol=0, atol=1e-5)
    assert (found.float().double() != found).any()


def test_a_model_that_compares_dtypes_is_copied_for_the_while():
    model, x = gm.seeded(nn.LSTM(8, 8)), gm.randn(4, 2, 8)
    found = in_float64(model, x).outputs.value()[0]
    assert model.weight_ih_l0.dtype == torch.float32
    gm.assert_close(found, copy.deepcopy(model).double()(x.double())[0].detach(), rtol=0, atol=1e-14)


def test_an_operator_without_float64_falls_back_and_is_noted():
    run = in_float64(lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize(), torch.tensor([0.26]))
    assert run.in_float32 == {"aten.quantize_per_tensor"} and run.outputs.value().item() == pytest.approx(0.3)


def test_a_cached_table_is_made_again_in_float64():
    class Cached(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(8.0).sin().to(x.dtype)
            return x * self.table

    runner = Runner(Cached(), torch.ones(8, dtype=torch.bfloat16), Options(), CPU)
    runner.run(STRICT)
    assert torch.equal(Float64(runner, CPU).run().outputs.value(), torch.arange(8.0).double().sin())
    assert runner.run(STRICT).value.dtype == torch.bfloat16


def test_torch_is_left_as_it_was_when_the_model_raises():
    before = nn.Module.__call__, getattr(F, "scaled_dot_product_attention", None), torch.finfo
    with pytest.raises(Exception, match="division"):
        in_float64(lambda x: 1 / 0, torch.ones(1))
    assert (nn.Module.__call__, getattr(F, "scaled_dot_product_attention", None), torch.finfo) == before
    assert torch.get_default_dtype() == torch.float32


def test_frozen_flags_are_no_obstacle(monkeypatch):
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False)
    assert in_float64(torch.exp, torch.zeros(1)).outputs.value() == 1
    assert torch.backends.flags_frozen()


def test_a_buffer_that_ends_as_it_began_is_no_state():
    class Resetting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("now", torch.ones(2))
            self.register_buffer("first", torch.ones(2))

        def forward(self, x):
            self.now = self.first
            return x * self.now

    assert Runner(Resetting(), torch.ones(2), Options(), CPU).run(STRICT).impurity is None


@pytest.mark.parametrize(("gain", "word"), [(1, None), (2, "stateful")])
def test_a_buffer_that_is_only_cast_is_no_state(gain, word):
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", gm.rand(4))

        def forward(self, x):
            self.table = self.table.to(x.dtype) * gain
            return x + self.table

    runner = Runner(Table(), torch.ones(4, dtype=torch.bfloat16), Options(), CPU)
    assert getattr(runner.run(STRICT).impurity, "word", None) == word
    runner.rewind()
    assert runner.model.table.dtype == torch.float32


def test_a_pass_with_twins_takes_the_decisions_of_the_real_pass():
    model = gm.seeded(nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2)))
    runner = Runner(model, gm.randn(2, 1, 8, 8), Options.parse(backward=True), CPU)
    runner.again(within=[real := Decisions()])
    assert len(real.taken) == 2 and Float64(runner, CPU).run().decisions.taken.keys() == real.taken.keys()


def test_a_weight_that_the_real_pass_rewrites_unchanged_is_not_moved():
    source, target = gm.seeded(nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)]))

    def model(x):
        target.weight.copy_(source.weight)
        return target(x)

    target.weight.data.copy_(source.weight)
    runner = Runner(model, gm.randn(2, 64), Options(), CPU)
    assert runner.run(STRICT).impurity is None
    Float64(runner, CPU).again(nudge=Nudge(0))
    assert torch.equal(target.weight, source.weight)


def test_the_twin_of_a_weight_can_be_written_by_any_kernel():
    twins, weight = Twins(), torch.ones(4)
    twins.assign(weight, torch.full((4,), 0.1, dtype=torch.float64))
    assert twins.of(weight).tolist() == [0.1] * 4 and not twins.of(weight).is_inference()

"""Two models with no shared names: the verdict, and the place by value."""

import copy

import pytest
import torch
from ports import failure, line_at, ported
from torch import nn

import gm

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def scaled(module, factor=1.001):
    return module.register_forward_hook(lambda _, inputs, output: output * factor)


@DTYPES
@pytest.mark.parametrize("backward", [False, True])
def test_a_healthy_port_passes_sharply(dtype, backward):
    report = gm.assert_same(*ported(dtype=dtype), backward=backward)
    assert report.cause is None and report.sees < 1e-3


@pytest.mark.slow
@DTYPES
@pytest.mark.parametrize(
    ("bug", "line", "expected_where"),
    [("eps", "centred =", "blocks.1.norm"), ("scale", "scores =", "blocks.1"), ("gelu", "active =", "blocks.1")],
)
def test_a_fault_is_placed_on_both_sides(bug, line, expected_where, dtype):
    report = failure(*ported(bug, dtype))
    assert (report.cause, report.phase, report.where, report.variation) == ("model", "forward", "cells.1", None)
    assert line_at(report.source).startswith(line)
    assert report.expected_where == expected_where and "ports.py" in report.expected_source


@pytest.mark.slow
def test_a_wrong_gradient_is_placed_in_the_backward_pass():
    assert gm.assert_same(*ported("gradient")).cause is None
    report = failure(*ported("gradient"), backward=True)
    assert (report.cause, report.phase, report.where) == ("model", "backward", "cells.1")
    is_numbered = torch.__version__ >= (2, 2)  # an older torch does not say which node of the graph is running
    assert line_at(report.source).startswith("active = active * 1.01" if is_numbered else "def forward")


@pytest.mark.slow
def test_a_cast_is_placed_although_both_compute_the_same():
    report = failure(*ported("cast"))
    assert (report.cause, report.where) == ("precision", "cells.1")
    assert "bfloat16" in line_at(report.source)


def test_a_weight_that_was_copied_wrongly_is_named():
    port, original, ids = ported()
    port.cells[2].weights[1].data[3, 4] += 0.1
    report = failure(port, original, ids)
    assert (report.cause, report.where, report.expected_where) == ("weights", "cells.2", "blocks.2.up")
    assert "cells.2.weights.1" in report.summary


def test_a_frozen_weight_fails_only_with_gradients():
    port, original, ids = ported()
    port.cells[0].weights[2].requires_grad_(False)
    assert gm.assert_same(port, original, ids).cause is None
    report = failure(port, original, ids, backward=True)
    assert (report.cause, report.where) == ("structure", "blocks.0.down.weight")


def test_a_result_in_another_order_is_told_as_that():
    report = failure(lambda x: x.tanh().T, torch.tanh, gm.randn(8, 8))
    assert "another order" in report.summary


@pytest.mark.parametrize("side", [lambda x, least: x > least, lambda x, more: x.sum().item() + more])
def test_other_labels_or_numbers_are_no_other_order(side):
    report = failure(lambda x: side(x, 0), lambda x: side(x, 1), gm.randn(8, 8))
    assert report.cause == "model" and "another order" not in report.summary


def test_a_table_that_does_not_depend_on_the_input_is_the_place():
    class Table(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base

        def forward(self):
            return (self.base ** -torch.arange(32.0).div(32)).cos()

    class Net(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.table = Table(base)

        def forward(self, x):
            return (x.tanh() * self.table()).exp()

    assert failure(Net(100), Net(101), gm.randn(4, 32)).where == "table"


@pytest.mark.slow
@pytest.mark.parametrize("is_reversed", [False, True])
def test_sides_in_other_dtypes_are_compared_sharply(is_reversed):
    port, original, ids = ported()
    sides = (port.bfloat16(), original)[:: -1 if is_reversed else 1]
    assert gm.assert_same(*sides, ids, backward=True).sees < 1e-3
    scaled(port.cells[1])
    report = failure(*sides, ids)
    assert (report.expected_where if is_reversed else report.where) == "cells.1"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_inputs_are_cast_for_a_side_that_needs_it(dtype):
    model = gm.seeded(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8)))
    other = copy.deepcopy(model).to(dtype)
    for sides in ((other, model), (model, other)):
        assert gm.assert_same(*sides, gm.randn(6, 16), backward=True).cause is None
    scaled(other[1])
    assert failure(other, model, gm.randn(6, 16)).where == "1"


class Adapted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base, self.a, self.b = nn.Linear(width, width), nn.Linear(width, 4, False), nn.Linear(4, width, False)

    def forward(self, x):
        return self.base(x) + 0.1 * self.b(self.a(x))

    def merged(self, share=0.1):
        layer = copy.deepcopy(self.base)
        layer.weight.data = (layer.weight.float() + share * self.b.weight.float() @ self.a.weight.float()).to(
            layer.weight
        )
        return layer


@pytest.mark.slow
@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_rounding_of_merged_weights_passes_and_hides_no_fault(is_reversed):
    adapted = gm.seeded(nn.Sequential(Adapted(128), nn.Tanh(), Adapted(128), nn.Tanh(), Adapted(128))).bfloat16()
    x = gm.randn(32, 128).bfloat16()

    def sides(share=0.1):
        merged = nn.Sequential(*(each.merged(share) if isinstance(each, Adapted) else nn.Tanh() for each in adapted))
        return (merged, adapted)[:: -1 if is_reversed else 1]

    assert gm.assert_same(*sides(), x).sees < 1e-3
    assert failure(*sides(0.11), x).cause
    for at in (2, 4):
        actual, expected = sides()
        with scaled(actual[at]):
            assert failure(actual, expected, x).where == str(at)


def test_16_bit_weights_that_differ_in_their_last_bit_are_other_weights():
    model = gm.seeded(nn.Sequential(nn.Linear(32, 32), nn.Tanh())).bfloat16()
    other = copy.deepcopy(model)
    other[0].weight.data.view(torch.int16)[::4] += 1
    assert failure(other, model, gm.randn(8, 32).bfloat16()).cause == "weights"


def test_a_folded_norm_passes():
    model = gm.seeded(nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 3))).eval()
    folded = nn.Sequential(nn.utils.fusion.fuse_conv_bn_eval(model[0], model[1]), nn.ReLU(), model[3])
    assert gm.assert_same(folded, model, gm.randn(2, 3, 12, 12)).sees < 1e-3


def test_a_weight_of_zeros_does_not_excuse_a_gradient_in_another_order():
    first, second = nn.Parameter(torch.zeros(8, 8)), nn.Parameter(torch.zeros(8, 8))
    x = gm.randn(4, 8)
    assert gm.assert_same(lambda x: x @ first, lambda x: x @ second, x, backward=True).cause is None
    assert failure(lambda x: x @ first.roll(1, 0), lambda x: x @ second, x, backward=True).cause == "inconclusive"

"""What `gm.assert_same` takes, what it says of wrong use, and what it leaves as it was."""

import pickle
import random

import numpy as np
import pytest
import torch
from ports import failure, ported
from torch import nn

import gm


def test_models_inputs_and_generators_are_left_as_they_were(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = gm.seeded(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()))
    model[1].bias.grad = torch.ones(8)
    x, calls = gm.randn(6, 8), []

    def side(x):
        calls.append(random.random() + np.random.rand())
        model[1].weight.data.mul_(1.5)
        return model(x) * calls[-1]

    def state():
        held = [*model.state_dict().values(), x, model[1].bias.grad, torch.get_rng_state()]
        return [each.tolist() for each in held], random.getstate(), np.random.get_state()[1].tolist(), list(calls)

    before = state()
    assert gm.assert_same(side, side, x, backward=True).cause is None
    assert failure(lambda x: side(x) * 1.01, side, x, backward=True).cause == "model"
    assert state() == before and model[1].weight.grad is None and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["actual", "expected"])
def test_a_side_that_raises_is_named(name):
    sides = {"actual": torch.tanh, "expected": torch.tanh, name: lambda x: x @ x}
    with pytest.raises(gm.GmError, match=f"^`{name}` raised RuntimeError") as caught:
        gm.assert_same(**sides, inputs=gm.randn(2, 3))
    assert isinstance(caught.value.__cause__, RuntimeError)


def test_the_error_of_a_backward_pass_is_shown_although_the_forward_pass_takes_arrays():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, upstream):
            raise RuntimeError("no kernel")

    with pytest.raises(gm.GmError, match=r"^`actual` raised RuntimeError: no kernel"):
        gm.assert_same(Double.apply, lambda x: x * 2, gm.randn(2, 3), backward=True)


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (lambda x: x[0], "`actual` returns a tensor of shape [3], and `expected` returns a tensor of shape [2, 3]."),
        (lambda x: {"logits": x}, "`actual` returns a tensor of shape [2, 3] as logits, and"),
        (lambda x: None, "`actual` returns None, and"),
    ],
)
def test_another_structure_is_described_for_each_side(actual, words):
    report = failure(actual, torch.tanh, gm.randn(2, 3))
    assert report.cause == "structure" and report.summary.startswith(words)


@pytest.mark.parametrize(
    ("actual", "expected", "options", "words"),
    [
        (torch.ones(3), torch.tanh, {}, "`actual` is a Tensor.*assert_close"),
        (lambda x: None, lambda x: None, {}, "returns nothing"),
        (lambda x: x * torch.nan, lambda x: x * torch.nan, {}, "only NaN"),
        (lambda x: object(), torch.tanh, {}, "`actual` cannot be compared"),
        (lambda x: iter(x), torch.tanh, {}, "`actual` cannot be compared. It returns an iterator"),
        (lambda x: x.detach().tanh(), torch.tanh, {"backward": True}, "`actual` cannot be compared. `backward=True`"),
    ],
)
def test_what_cannot_be_compared_is_an_error(actual, expected, options, words):
    with pytest.raises(gm.GmError, match=words):
        gm.assert_same(actual, expected, gm.randn(2, 3), **options)


def test_inputs_are_optional_positional_or_by_keyword():
    x, y = gm.randn(4, 4), gm.randn(4, 4)
    assert gm.assert_same(lambda: x @ y, lambda: (y.T @ x.T).T).cause is None
    assert gm.assert_same(lambda a, b: a - b, lambda b, a: -(b - a), {"a": x, "b": y}).cause is None
    assert failure(lambda a, b: a - b, lambda b, a: a - b, (x, y)).cause == "model"


def test_a_tolerance_replaces_both_tests():
    sides = nn.GELU("tanh"), nn.GELU(), gm.randn(8, 32)
    assert failure(*sides).cause == "model"
    assert gm.assert_same(*sides, tolerance={"atol": 1e-3}).cause is None
    assert "your tolerance" in str(failure(*sides, tolerance={"atol": 1e-5}))


def test_a_comparator_says_what_counts():
    x, mask = gm.randn(2, 6, 8), torch.arange(6) < torch.tensor([[6], [3]])
    sides = (lambda x, mask: x.tanh() * mask[..., None]), (lambda x, mask: x.tanh())
    assert failure(*sides, {"x": x, "mask": mask}).cause == "model"
    assert gm.assert_same(*sides, {"x": x, "mask": mask}, compare=gm.Masked("mask")).cause is None
    assert gm.assert_same(lambda x: x.flip(0), lambda x: x * 1, x[0], compare=gm.Unordered()).cause is None
    assert failure(lambda x: x.flip(0) * 1.001, lambda x: x * 1, x[0], compare=gm.Unordered()).cause == "model"


def test_it_works_under_no_grad_and_inference_mode():
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert gm.assert_same(*ported()).cause is None
            assert failure(*ported("scale")).where == "cells.1"


def test_a_failure_reads_in_full_and_can_be_sent_to_another_process():
    with pytest.raises(gm.Mismatch) as caught:
        gm.assert_same(*ported("scale"))
    lines = str(caught.value).splitlines()
    assert lines[0] == "actual differs from expected: model computes something else, in cells.1"
    assert [line.split(":")[0].strip() for line in lines[2:]] == [
        "output (rerun in float64)",
        "actual",
        "expected",
        "last agreed",
    ]
    assert pickle.loads(pickle.dumps(caught.value)).report.where == "cells.1"


@pytest.mark.gpu
def test_two_devices():
    model = gm.seeded(nn.Sequential(nn.Conv2d(8, 32, 3), nn.Dropout(0.1), nn.Tanh(), nn.Conv2d(32, 8, 3)))
    other = pickle.loads(pickle.dumps(model)).cuda()
    for x in (gm.randn(4, 8, 16, 16), gm.randn(4, 8, 16, 16).cuda()):
        assert gm.assert_same(other, model, x, backward=True).sees < 1e-4
        assert gm.assert_same(model, other, x, backward=True).sees < 1e-4
    other[2].register_forward_hook(lambda _, inputs, output: output * 1.001)
    assert failure(other, model, x).where == "2"


def test_results_without_elements_get_a_warning_unless_an_input_has_none(recwarn):
    def found(x):
        return x[x > 100]

    gm.assert_same(found, found, gm.randn(0, 4))
    assert not recwarn
    with pytest.warns(UserWarning, match="no value was compared"):
        gm.assert_same(found, found, gm.randn(4, 4))

"""A user's tolerance reaches the outputs that it names, and no others."""

import pytest
import torch
from measured import Values
from runs import place, training

import gm
from gm.compare.outputs import split
from gm.compare.rules import Rules
from gm.errors import UsageError

LOOSE, X = {"rtol": 0.3}, gm.randn(8, 16, seed=0)


def rtols(value, **options):
    return {each.path: each.tolerance and each.tolerance.rtol for each in split(value, Rules.parse(**options))}


@pytest.mark.parametrize(
    ("tolerance", "expected"),
    [
        ({"output": LOOSE}, [0.3, None, None]),
        ({"out*": LOOSE}, [0.3, None, None]),
        ({"hidden": 0, "*": LOOSE}, [0.3, 0, 0]),
        ({"hidden": 0, "hid*.1": LOOSE}, [None, 0, 0.3]),
    ],
)
def test_patterns(tolerance, expected):
    assert list(rtols({"output": X, "hidden": [X, X]}, tolerance=tolerance).values()) == expected


def test_only_its_own_name_means_the_whole_result():
    assert rtols({"a": X, "b": [X]}, tolerance={"output": LOOSE}) == {"a": 0.3, "b.0": 0.3}
    with pytest.raises(UsageError, match="names no output"):
        rtols({"a": X}, tolerance={"out*": LOOSE})


def test_choices_take_that_of_their_scores():
    value = {"ids": X.argmax(-1), "logits": X}
    assert rtols(value, compare={"ids": gm.Choices(scores="logits")}, tolerance={"logits": LOOSE}) == {"ids": 0.3}


def test_zero_lets_no_detection_differ():
    corner = gm.rand(10, 2, seed=0) * 100
    rows = {"boxes": torch.cat([corner, corner + 20], 1), "scores": gm.rand(10, seed=1), "labels": torch.arange(10)}
    recorded = Values(rows, tolerance=0)
    assert recorded.passes(rows, "bf16")
    assert not recorded.passes(rows | {"labels": rows["labels"] + 50 * (torch.arange(10) < 2)}, "bf16")


def test_that_of_one_metric_does_not_widen_the_updates(changed):
    def build(is_changed):
        return training("decay" * is_changed, steps=2, yields=lambda loss: {"loss": loss, "metric": loss * 2})

    assert place(changed(build, tolerance={"*.metric": LOOSE}).result()) == ("fail", "model", 0, "update")


def test_zero_keeps_the_deep_checks(changed):
    def build(is_changed):
        return lambda x: x.tanh() * (1.001 if is_changed else 1.0), X.bfloat16()

    case = changed(build, tolerance=0)
    assert [case.result(each)["status"] for each in (False, True)] == ["pass", "fail"]

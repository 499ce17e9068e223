"""What a limit sees, and whether a result is the golden's bit for bit."""

import math

import msgspec
import pytest
import torch
from calibrated import Calibrated
from measured import Values

import gm
from gm.compare import rules
from gm.compare.comparators.base import Comparator
from gm.compare.differences import is_identical
from gm.compare.outputs import split, stored_outputs
from gm.compare.sharpness import least_failing, sees
from gm.result import UNBOUNDED

X = gm.randn(32, 20, seed=0)
FAINT = X * torch.tensor([1e-3] + [1.0] * 19)


def seen(golden, path="output"):
    return sees(golden.golden, "fp32", split(golden.value, golden.options.rules))[path]


def scaled_slices(value, change):
    for axis, extent in enumerate(value.shape):
        for index in range(extent):
            scaled = value.clone()
            scaled.select(axis, index).mul_(1 + change)
            yield scaled


@pytest.mark.parametrize(
    "golden",
    [
        lambda: Values(X),
        lambda: Values(FAINT),
        lambda: Values(torch.complex(X, FAINT)),
        lambda: Values(X, tolerance={"rtol": 0.01, "atol": 0.1}),
        lambda: Calibrated(FAINT, [FAINT + 1e-5 * FAINT.roll(1, 0)], local=True),
    ],
    ids=["plain", "faint column", "complex", "user", "local"],
)
def test_it_is_the_smallest_change_that_fails_in_every_slice(golden):
    golden = golden()
    assert not any(map(golden.passes, scaled_slices(golden.value, 1.02 * seen(golden))))
    assert any(map(golden.passes, scaled_slices(golden.value, 0.98 * seen(golden))))


def test_faint_slices_can_be_left_out():
    """A golden keeps the figure that its own check reports, so both are computed anew here."""
    (output,) = stored_outputs(Values(FAINT).golden, {})
    limit = msgspec.structs.replace(output.limits["fp32"], sees=None)
    assert least_failing(output, limit, ignore_faint=True) < 1e-3 < least_failing(output, limit, ignore_faint=False)


@pytest.mark.parametrize("filler", [0.0, -1e9, -math.inf, math.nan])
def test_zeros_and_masks_neither_blunt_nor_sharpen(filler):
    plain, value = Values(FAINT, tolerance={"atol": 1e-4}), torch.nn.functional.pad(FAINT, [0, 1, 0, 1], value=filler)
    assert seen(Values(value, tolerance={"atol": 1e-4}, allow="nonfinite")) == pytest.approx(seen(plain))


def test_one_small_element_of_a_vector_is_no_slice():
    assert seen(Values(torch.tensor([1e-9] + [1.0] * 63))) < 1e-3


def test_exact_outputs_see_everything():
    golden = Values({"ids": torch.arange(5), "text": "a", "y": X, "loss": 2.5}, tolerance={"y": 0})
    assert [seen(golden, path) for path in ("ids", "text", "y")] == [0, 0, 0] and 0 < seen(golden, "loss") < 1e-3


def test_masked_positions_and_choices():
    assert seen(Values({"y": FAINT.T, "keep": torch.arange(20) > 0}, compare=gm.Masked("keep")), "y") < 1e-3
    assert seen(Values({"ids": X.argmax(1), "y": X}, compare={"ids": gm.Choices("y")}), "ids") == seen(Values(X))


def test_a_sketch_sees_a_row_that_its_sample_may_miss():
    golden = Values(gm.randn(4_000, 300, seed=0), compare=gm.Sketch())
    for row in (0, 1_234, 3_999):
        scaled = golden.value.clone()
        scaled[row] *= 1 + seen(golden)
        assert seen(golden) < 0.1 and not golden.passes(scaled)


class Largest:
    def distance(self, actual, expected):
        return float((actual - expected).abs().max())


class Signs:
    def distance(self, actual, expected):
        return float((actual.sign() != expected.sign()).sum())


def test_a_users_metric_is_tried():
    golden = Values(FAINT, compare=Largest())
    assert not any(map(golden.passes, scaled_slices(FAINT, seen(golden))))
    assert any(map(golden.passes, scaled_slices(FAINT, seen(golden) / 3)))
    assert seen(Values(X, compare=Signs())) == UNBOUNDED


def test_identical_means_bit_for_bit():
    value = {"y": torch.tensor([0.0, 1.0, math.nan]), "z": torch.tensor(1j), "on": X.T > 0, "none": X[:0], "text": "a"}
    golden = Values(value, allow=("nonfinite", "vacuous"))

    def identical(**changes):
        return is_identical(split(value | changes, golden.options.rules), golden.golden)

    assert identical() and identical(y=torch.tensor([0.0, 1.0, -math.nan]))
    for y in ([-0.0, 1.0, math.nan], [0.0, 1.0000001, math.nan], [0.0, 1.0, 2.0], [[0.0, 1.0, math.nan]]):
        assert not identical(y=torch.tensor(y))
    assert not any([identical(y=value["y"].double()), identical(text="b"), identical(text=X), identical(more=1)])


def test_a_new_comparator_is_one_class_and_one_entry(monkeypatch):
    class Magnitudes(Comparator):
        kind = "magnitudes"

        def takes(self, node, tree):
            return not node.children

        def keep(self, fields):
            return {"": fields[""].abs()}

    monkeypatch.setattr(rules, "COMPARATORS", (*rules.COMPARATORS, Magnitudes))
    golden = Values(X, compare=Magnitudes())
    assert golden.passes(-X) and not golden.passes(1.01 * X) and seen(golden) == seen(Values(X))

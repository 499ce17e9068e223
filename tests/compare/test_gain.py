"""Values that gm cannot run again have a wide limit for each element, so they are tested as a whole too."""

import math
from pathlib import Path

import msgspec
import pytest
import torch
from measured import Recorded, Values
from scaled import with_one_slice_scaled

import gm
from gm.compare.gain import overall_limit
from gm.compare.outputs import split, stored_outputs
from gm.compare.sharpness import sees
from gm.schema import Golden
from gm.store.format import decode
from gm.tensors import blocks

X = gm.randn(20, 50, seed=0)
NOISE = gm.randn(20, 50, seed=1)
NOISE_AT = {"tf32": 0.002, "fp16": 0.002, "bf16": 0.02}  # of the RMS: that of the sweep's noisier models


def seen(golden, precision="fp32"):
    return sees(golden.golden, precision, split(golden.value, golden.options.rules))["output"]


@pytest.mark.parametrize(("precision", "gain"), [("tf32", 0.01), ("fp16", 0.01), ("bf16", 0.03)])
@pytest.mark.parametrize("value", [X, X.relu(), gm.rand(20, 50, seed=0), X * 1e-20, X.double() * 1e200, X * (1 + 2j)])
def test_noise_passes_and_a_gain_as_small_fails(precision, gain, value):
    golden, drifted = Values(value), value + NOISE_AT[precision] * NOISE.to(value.dtype) * value.abs().mean()
    assert golden.passes(drifted, precision)
    for factor, word in ((1 + gain, "larger overall"), (1 - gain, "smaller overall")):
        (difference,) = golden.failures(drifted * factor, precision)
        assert word in difference.detail and difference.source == "default"
        assert difference.error == pytest.approx(gain, rel=0.15) and difference.limit < difference.error


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_values_are_tested_at_any_precision(dtype):
    golden = Values(X.to(dtype))
    assert golden.passes((X * (1 + 0.002 * NOISE)).to(dtype)) and not golden.passes((X * 1.03).to(dtype))


@pytest.mark.parametrize("loss", [2.3, -40.0, torch.tensor(1.1), torch.tensor([7.0])])
def test_a_tenth_of_a_scalar_fails(loss):
    golden = Values(loss)
    assert golden.passes(loss * 1.05, "bf16")
    assert not golden.passes(loss * 1.1, "bf16") and not golden.passes(loss * 0.9, "bf16")


def test_a_small_scalar_may_be_what_is_left_of_larger_terms():
    golden = Values(torch.tensor(0.01))
    assert golden.passes(torch.tensor(0.013), "bf16") and seen(golden, "bf16") == pytest.approx(0.4, rel=0.01)


def test_a_row_of_logits_may_move_as_one():
    logits = 2 * X + 10
    assert Values(logits).passes(logits + 0.6, "bf16") and not Values(logits).passes(logits * 1.1, "bf16")


def test_a_peak_counts_as_one_element():
    logits = X.flatten().index_fill(0, torch.tensor([3, 4]), 10)
    assert Values(logits.softmax(0)).passes((logits + 0.1 * NOISE.flatten().sign()).softmax(0), "bf16")


@pytest.mark.parametrize("faulty", [X + 0.12, X * (1 + 0.12 * NOISE.sign())], ids=["offset", "up and down"])
def test_an_error_without_a_gain_fails_by_its_rms(faulty):
    (difference,) = Values(X).failures(faulty, "bf16")
    assert "RMS error" in difference.detail and difference.error == pytest.approx(0.12, rel=0.05)


@pytest.mark.parametrize("filler", [0.0, -1e9, torch.finfo(torch.float32).min, -math.inf, math.nan])
def test_zeros_and_masks_do_not_hide_a_gain(filler):
    def output(x):
        return torch.nn.functional.pad(x, [0, 500], value=filler)

    golden = Values(output(X), allow="nonfinite")
    assert golden.passes(output(X + 0.02 * NOISE), "bf16") and not golden.passes(output(X * 1.03), "bf16")


def test_noise_in_place_of_zeros_is_no_gain():
    assert Values(torch.eye(64) + 1e-8).passes(torch.eye(64) + 0.003 * gm.randn(64, 64, seed=0), "bf16")


def test_subnormal_values_may_round_the_other_way():
    value = (X.abs() + 4).round() * 2.0**-24
    assert Values(value.half()).passes((value + 2.0**-24).half())


@pytest.mark.parametrize(
    "compare",
    [{"y": gm.Sketch()}, {"y": gm.Masked("keep")}, {"y": gm.Unordered()}, {"ids": gm.Choices("y")}],
    ids=["sketch", "masked", "unordered", "choices"],
)
def test_other_comparators_test_the_gain(compare):
    x, noise = gm.randn(2, 64, 64, seed=0)

    def output(y):
        return {"y": y, "keep": torch.arange(64) > 9} | ({"ids": y.argmax(1)} if "ids" in compare else {})

    golden = Values(output(x), compare=compare)
    assert golden.passes(output(x + 0.02 * noise), "bf16") and not golden.passes(output(x * 1.03), "bf16")


def test_a_list_of_numbers_is_one_tensor():
    assert not Values(X.flatten().tolist()).passes((X * 1.03).flatten().tolist(), "bf16")


def test_the_users_tolerance_and_a_measured_limit_stand_alone():
    assert Values(X, tolerance={"rtol": 0.2, "atol": 0.2}).passes(X * 1.15, "bf16")
    measured = Recorded(lambda x: x.bfloat16(), X)
    assert measured.passes((X * 1.007).bfloat16())


def test_blocks_change_nothing(monkeypatch):
    value = X[:4] + 1
    golden = Values(value)
    (whole,), figure = golden.failures(value * 1.1, "bf16"), seen(golden, "bf16")
    monkeypatch.setattr(blocks, "BLOCK", 7)
    (parts,) = golden.failures(value * 1.1, "bf16")
    assert (parts.error, parts.limit, seen(golden, "bf16")) == pytest.approx((whole.error, whole.limit, figure))


@pytest.mark.parametrize("value", [X, X[:2, :24], X[:2, :24] + 2, X[:3, :16].exp(), X[0, :20], X[0, 0] + 5])
def test_sees_is_the_smallest_change_that_fails_in_every_slice(value):
    golden = Values(value)

    def passing(change):
        return (golden.passes(each, "bf16") for each in with_one_slice_scaled(value, change))

    assert not any(passing(1.02 * seen(golden, "bf16"))) and any(passing(0.98 * seen(golden, "bf16")))


def test_a_stored_figure_from_the_elements_alone_is_not_used():
    golden = Values(torch.tensor(2.5).bfloat16())
    figure, (output,) = seen(golden), golden.golden.record.outputs
    stale = {"fp32": msgspec.structs.replace(output.limits["fp32"], sees=0.4)}
    outputs = (msgspec.structs.replace(output, limits=output.limits | stale),)
    golden.golden = Golden(msgspec.structs.replace(golden.golden.record, outputs=outputs), golden.golden.tensors)
    assert seen(golden) == figure < 0.1


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_a_golden_of_format_1_has_an_overall_limit(precision):
    file = Path(__file__).parents[1] / "formats/1/goldens/imported/baseline.safetensors"
    (output,) = stored_outputs(decode(file.read_bytes(), file.name))
    limit = output.limits[precision]
    assert overall_limit(output.fields[""], limit.bounds[""], limit.source)

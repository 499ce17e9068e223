"""One step of float8 is as large as a fault, so its overall gain is tested too."""

import pytest
import torch
from measured import Recorded, Values, linear
from scaled import with_one_slice_scaled

import gm
from gm.compare.outputs import split
from gm.compare.sharpness import sees

pytestmark = pytest.mark.skipif(not hasattr(torch, "float8_e4m3fn"), reason="this torch has no float8")


@pytest.fixture(params=["float8_e4m3fn", "float8_e5m2"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.mark.parametrize("gain", [1.1, 0.9])
@pytest.mark.parametrize("rows", [4, 256])
def test_another_gain_fails(dtype, gain, rows):
    weight, x, drifted = linear(rows)
    for golden in (Values((x @ weight).to(dtype)), Recorded(lambda x: (x @ weight).to(dtype), x)):
        assert golden.passes(drifted.to(dtype))
        assert not golden.passes((drifted * gain).to(dtype))
        assert not golden.passes((golden.value.float() * gain).to(dtype))


@pytest.mark.parametrize("count", [1, 3, 16, 100, 10_000])
def test_elements_may_round_the_other_way(dtype, count):
    for seed in range(20):
        values = (gm.randn(count, seed=seed) ** 3 + 2).clamp(-200, 200)
        golden = Values(values.to(dtype), allow="vacuous")
        assert golden.passes((values * (1 + 0.02 * gm.randn(count, seed=seed + 50))).to(dtype))
        codes = values.to(dtype).view(torch.uint8).clone()
        codes[values.abs().topk(min(count, 3)).indices] += 1
        assert golden.passes(codes.view(dtype))


def test_zeros_and_saturated_values_do_not_hide_a_gain(dtype):
    def output(gain):
        rest = torch.tensor([0.0, torch.finfo(dtype).min]).repeat(5_000)
        return torch.cat([gm.randn(1_000, seed=0) * gain, rest]).to(dtype)

    (difference,) = Values(output(1)).failures(output(1.1))
    assert "larger overall" in difference.detail


@pytest.mark.parametrize("compare", [gm.Sketch(), gm.Masked("keep"), gm.Unordered()], ids=lambda c: c.kind)
def test_other_comparators_test_the_gain(dtype, compare):
    def output(gain):
        return {"y": (gm.randn(64, 64, seed=0) * gain).to(dtype), "keep": torch.arange(64) > 9}

    golden = Values(output(1), compare={"y": compare})
    assert golden.passes(output(1.001)) and not golden.passes(output(1.1))


def test_the_users_tolerance_wins(dtype):
    values = gm.randn(1_000, seed=0)
    assert Values(values.to(dtype), tolerance={"rtol": 0.3, "atol": 0.01}).passes((values * 1.1).to(dtype))


def test_a_small_tensor_shows_a_gain(dtype):
    for seed in range(20):
        values = gm.randn(16 if dtype == torch.float8_e4m3fn else 64, seed=seed)
        assert not Values(values.to(dtype)).passes((values * 1.1).to(dtype))


def test_an_outlier_does_not_hide_a_gain(dtype):
    values = gm.randn(1_000, seed=0)
    golden = Values(torch.cat([values, torch.tensor([400.0])]).to(dtype))
    assert not golden.passes(torch.cat([values * 1.1, torch.tensor([400.0])]).to(dtype))


@pytest.mark.parametrize("shape", [(40, 50), (2, 24), (30,)])
def test_sees_is_for_a_slice_and_not_for_the_whole(dtype, shape):
    values = gm.randn(*shape, seed=0)
    golden = Values(values.to(dtype))
    seen = sees(golden.golden, "fp32", split(golden.value, golden.options.rules))["output"]

    def passing(change):
        return any(golden.passes(each.to(dtype)) for each in with_one_slice_scaled(values, change))

    assert passing(seen / 2) and not passing(1.3 * seen)

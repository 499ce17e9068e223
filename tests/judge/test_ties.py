"""A decision that rounding tips passes with a warning, and widens no limit."""

from unittest import mock

import pytest
import torch
from deep_cases import sums_16_bits_soundly, verdict
from tiny_models import after, language_model
from torch import nn

import gm
from gm.run.float64 import Float64

WEIGHT = gm.randn(256, 256, seed=1) / 16


def product(x, reordered):
    return (
        sum(a @ b for a, b in zip(x.flip(1).split(7, 1), WEIGHT.flip(0).split(7), strict=True))
        if reordered
        else x @ WEIGHT
    )


def quantised(change):
    def run(x):
        steps = (product(x, change in ("reordered", "both")) * 2**12).round()
        return (steps % 2 - 0.5) * x * (1.001 if change in ("gain", "both") else 1)

    return run, gm.randn(64, 256)


@pytest.mark.slow
def test_a_tipped_rounding_passes_with_its_place_and_hides_no_fault(changed):
    case = changed(quantised)
    tied = case.result("reordered")
    assert tied["status"] == "pass" and "tie" in tied["warnings"][0] and "aten.round" in tied["warnings"][0]
    assert case.result("reordered", "--no-deep")["status"] == "fail", "the flips have widened no limit"
    assert case.result("gain", "--no-deep")["status"] == "fail"
    assert case.result("both")["cause"] == "model"


def test_a_tie_in_float64_itself_is_found_by_moving_last_bits(changed):
    def build(change):
        scores = gm.rand(6)
        scores[4] = scores[2] = 1.3
        scores[4] = scores[4].nextafter(torch.tensor(2.0)) if change else scores[4]
        return lambda scores, rows: rows[scores.argmax()], (scores, gm.randn(6, 32))

    result = changed(build).result()
    assert result["status"] == "pass" and "aten.argmax" in result["warnings"][0]


@pytest.mark.slow
@sums_16_bits_soundly
def test_experts_that_16_bits_choose_otherwise(changed):
    def build(change):
        model, tokens = language_model(torch.bfloat16, 96, experts=True, eager=change in ("eager", "gain"))
        after(model.mlp.experts[3], lambda y: y * (1.01 if change == "gain" else 1))
        return model, tokens

    case = changed(build)
    tied = case.result("eager")
    assert tied["status"] == "pass" and "aten.topk in mlp" in tied["warnings"][0]
    assert verdict(case.result("gain")) == ("fail", "model", "mlp.experts.3")
    assert case.use("eager").gm("regenerate", "--json").expect(0).result["status"] == "unchanged"


def test_a_tied_result_of_another_environment_is_recorded_without_a_reason(changed):
    from sandbox import another_torch

    project = changed(quantised).use("reordered")
    with another_torch("99.0.0"):
        written = project.gm("regenerate", "--json").expect(0).result
        assert (written["status"], written["divergent"]) == ("written", False)
        assert project.gm("verify", "--json").expect(0).result["checks"] == ["output"]


@pytest.mark.parametrize("blocked", [-1e4, -1e9])
def test_a_noisy_output_is_recorded_where_the_reference_is_sharp(changed, blocked):
    def build(change):
        layer = gm.seeded(nn.Linear(16, 16))
        mask = torch.zeros(8, 1).index_fill_(0, torch.tensor([7]), blocked)
        return lambda x: (layer(x) * (1.001 if change else 1) + mask).softmax(1), gm.randn(8, 16)

    case = changed(build)
    assert not case.recorded[0]["warnings"] and case.result()["cause"] == "model"


class Router(nn.Module):
    def forward(self, scores):
        return scores.cumsum(0)[scores.argmax()] * scores


@pytest.mark.parametrize("change", ["tie", "before", "after"])
def test_no_tie_is_searched_for_behind_a_module_that_differs(changed, change):
    def build(change):
        model, scores = nn.Sequential(nn.Identity(), Router(), nn.Identity()), gm.rand(32)
        scores[4] = scores[2] = 1.3
        scores[4] = scores[4].nextafter(torch.tensor(2.0)) if change == "tie" else scores[4]
        after(model[0], lambda y: y * (1.01 if change == "before" else 1))
        after(model[2], lambda y: y * (1.01 if change == "after" else 1))
        return model, scores

    case, passes = changed(build), []
    with mock.patch.object(Float64, "again", lambda *a, own=Float64.again, **k: passes.append(a) or own(*a, **k)):
        result = case.result(change, "--no-candidates")
    assert result["status"] == ("pass" if change == "tie" else "fail")
    assert (len(passes) == 2) == (change == "before")


@sums_16_bits_soundly
def test_the_indices_of_a_pool_are_decisions_without_gradients_too(changed):
    def build(change):
        layer, pool = gm.seeded(nn.Linear(256, 256, bias=False)).bfloat16(), nn.MaxPool2d(2, return_indices=True)

        def run(x):
            y = sum(map(nn.functional.linear, x.split(64, -1), layer.weight.split(64, 1))) if change else layer(x)
            values, indices = pool(y.float())
            return nn.functional.max_unpool2d(values * (1.001 if change == "gain" else 1), indices, 2)

        return run, gm.randn(1, 4, 32, 256).bfloat16()

    case = changed(build)
    tied = case.result("reordered")
    assert tied["status"] == "pass" and "max_pool2d" in tied["warnings"][0]
    assert case.result("gain", "--no-deep")["status"] == "fail"
    assert verdict(case.result("gain"))[:2] == ("fail", "model")

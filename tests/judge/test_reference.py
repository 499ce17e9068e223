"""The float64 reference sees what rounding hides, and passes the same function written otherwise."""

import numpy as np
import pytest
import torch
from deep_cases import sums_16_bits_soundly, verdict
from sandbox import another_torch
from tiny_models import after, language_model
from torch import nn
from torchscript import needs_torchscript

import gm

SETTINGS = [
    pytest.param(torch.float32, ("fp32", "bf16"), id="autocast", marks=sums_16_bits_soundly),
    pytest.param(torch.bfloat16, ("fp32",), id="bf16 weights", marks=sums_16_bits_soundly),
]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "precisions"), SETTINGS)
def test_one_percent_fails_and_equal_refactors_pass(changed, dtype, precisions):
    def build(change):
        model, tokens = language_model(dtype, eager=change == "eager")
        if change == "gain":
            after(model.mlp[0], lambda y: y * 1.01)
        if change == "fused":
            model.attention.fuse()
        return model, tokens

    case = changed(build, precisions=precisions)
    failed = case.result("gain")
    assert verdict(failed) == ("fail", "model", "mlp.0") and failed["checks"] == ["output", "reference"]
    assert failed["differences"][0]["check"] == "reference", "the output check alone passes it"
    blunt = case.result("gain", "--no-deep")
    assert blunt["status"] == "pass" and blunt["sees"] > 0.01 and "blunt" in blunt["warnings"][0]
    for refactor in ("eager", "fused"):
        for result in case.results(refactor, "--deep").values():
            assert (result["status"], result["checks"]) == ("pass", ["output", "reference", "operators"])
            assert result["sees"] < 1e-4 and not result["warnings"]


@sums_16_bits_soundly
def test_a_folded_batch_norm_channels_last_and_another_sum_pass(changed):
    def build(change):
        conv, norm, last = gm.seeded(nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 8, 3))).eval()
        layers = [nn.utils.fuse_conv_bn_eval(conv, norm), nn.Identity()] if change == "folded" else [conv, norm]
        model = nn.Sequential(*layers, nn.Hardswish(), last).eval()
        layout = torch.channels_last if change == "channels last" else torch.contiguous_format
        model.to(memory_format=layout)

        def run(x):
            y = model(x.contiguous(memory_format=layout)).float()
            values = y.numpy()[..., ::-1] if change == "numpy" else y.numpy()
            return y, np.cumsum(values, -1)[..., -1].copy()

        return run, gm.randn(2, 3, 12, 12)

    case = changed(build, precisions=("fp32", "bf16"))
    for refactor in ("folded", "channels last", "numpy"):
        assert [r["status"] for r in case.results(refactor, "--deep").values()] == ["pass"] * 2, refactor


@pytest.mark.parametrize("columns", [slice(4, None), slice(40, 41)], ids=["most columns", "one column"])
def test_small_values_are_checked_beside_large_noisy_ones(changed, columns):
    def build(change):
        layer, gain = gm.seeded(nn.Linear(32, 84)), torch.ones(84)
        gain[columns] = 1.01 if change else 1
        factors = gain.tolist()  # not a weight, whose fingerprint would show the change
        scale = torch.where(torch.arange(84) < 4, 1e3, 1e-5)
        return lambda x: layer(x) * scale * x.new_tensor(factors), gm.randn(20, 32)

    assert changed(build).result()["status"] == "fail"


def test_a_sharp_output_costs_no_deep_check(changed):
    def build(change):
        layer = gm.seeded(nn.Linear(64, 64))
        return (lambda x: x.flip(1) @ layer.weight.flip(1).T + layer.bias) if change else layer, gm.randn(32, 64)

    case = changed(build)
    assert case.recorded[0]["checks"] == ["reference", "operators"] and case.recorded[0]["sees"] < 1e-4
    for change in (False, True):
        result = case.result(change)
        assert (result["status"], result["checks"]) == ("pass", ["output"]) and 0 < result["sees"] < 1e-4


def test_a_users_tolerance_also_holds_for_the_reference(changed):
    def build(gain):
        return lambda x: x.exp() * (gain or 1), gm.randn(64)

    case = changed(build, tolerance={"rtol": 0.05, "atol": 0})
    within = case.result(1.01, "--deep")
    assert within["status"] == "pass" and 0.04 < within["sees"] < 0.06 and "`tolerance`" in within["warnings"][0]
    assert case.result(1.1)["status"] == "fail"


@pytest.mark.parametrize("cast", ["weights", "inputs"])
def test_another_dtype_is_a_finding_of_weights_or_inputs(changed, cast):
    def build(change):
        layer, x = gm.seeded(nn.Linear(8, 8)), gm.randn(4, 8)
        if change and cast == "weights":
            layer.double()
        return lambda x: layer(x.to(layer.weight.dtype)), x.half() if change and cast == "inputs" else x

    result = changed(build).result()
    assert verdict(result) == ("fail", cast, "weight" if cast == "weights" else "input.0")
    assert "and was float32" in result["diagnosis"]["summary"]


@pytest.mark.slow
@sums_16_bits_soundly
def test_a_16_bit_weight_that_another_cpu_rounds_the_other_way_is_no_alarm(changed):
    def build(change):
        model, tokens = language_model(torch.bfloat16)
        model.mlp[0].weight.data.view(torch.int16)[3, 4] += change
        return model, tokens

    case = changed(build)
    assert case.result(1, "--deep")["cause"] is not None, "on the machine that recorded, nothing excuses it"
    with another_torch("99.0.0"):
        result = case.result(1, "--deep")
        assert result["status"] == "pass" and result["sees"] > 1e-4, "and the pass says that it is worth less"
        assert case.project.gm("regenerate", "--json").expect(0).result["status"] == "written"
        assert case.result(64)["cause"] == "weights"


@pytest.mark.slow
@pytest.mark.parametrize("place", ["1", "2"] if torch.__version__ >= (2, 0) else ["1"])  # 1.13 runs no such hook
def test_a_fault_in_the_backward_pass_names_its_module(changed, place):
    def build(change):
        model = gm.seeded(nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 16), nn.Tanh()))
        if change and place == "1":
            after(model[1], lambda y: y * 1.001 - y.detach() * 0.001)
        if change and place == "2":
            model[2].bias.register_hook(lambda gradient: gradient * 1.001)
        return model, gm.randn(8, 8)

    assert verdict(changed(build, backward=True).result()) == ("fail", "model", place)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@needs_torchscript
def test_torchscript_is_not_cleared(changed):
    def build(change):
        layers = nn.Sequential(nn.Linear(8, 8), nn.ELU() if change else nn.ReLU())
        return torch.jit.script(gm.seeded(layers)), gm.randn(4, 8)

    summary = changed(build).result()["diagnosis"]["summary"]
    assert "cannot look into TorchScript" in summary and "No module" not in summary


def test_a_difference_only_in_padding_offers_the_mask(changed):
    def build(change):
        layer, keep = gm.seeded(nn.Linear(8, 8)), torch.tensor([[1, 1, 1], [0, 1, 1]])
        return lambda x, keep: layer(x) + change * (1 - keep[..., None]), {"x": gm.randn(2, 3, 8), "keep": keep}

    assert 'compare=gm.Masked(by="keep")' in changed(build).use(True).gm("verify").expect(1).out


@pytest.mark.slow
@sums_16_bits_soundly
def test_a_change_that_only_float64_shows_needs_a_reason_and_is_reviewed(changed):
    def build(change):
        model, tokens = language_model(torch.bfloat16)
        after(model.mlp, lambda y: y * (1.01 if change else 1))
        return model, tokens

    project = changed(build).use(True)
    project.commit("Record")
    failed = project.gm("verify", "--html", "report.html").expect(1).out
    assert "(bf16 weights): model changed, in mlp" in failed and "output (rerun in float64):" in failed
    assert "Errors against the allowed error" in (project.root / "report.html").read_text(encoding="utf-8")
    assert "in float64" in project.gm("review").out
    assert project.gm("accept", "--json").expect(1).result["needs"] == "reason"
    project.gm("accept", "-m", "larger").expect(0)
    assert "in float64" in project.gm("diff").out
    project.gm("verify", "--deep").expect(0)


def test_a_module_that_returns_one_more_tensor_is_not_blamed(changed):
    class Attending(nn.Linear):
        shows_weights = False

        def forward(self, x):
            return super().forward(x), x.softmax(1) if self.shows_weights else None

    def build(change):
        first, last = gm.seeded(nn.Sequential(Attending(8, 8), nn.Linear(8, 8)))
        first.shows_weights = change
        after(last, lambda y: y * (1.01 if change else 1))
        return lambda x: last(first(x)[0]), gm.randn(4, 8)

    assert verdict(changed(build).result()) == ("fail", "model", "last")


def test_a_precision_that_is_refused_leaves_the_baseline_to_the_next(changed, monkeypatch):
    monkeypatch.setattr("gm.environment.detect._cpu_has_fp16", lambda: True)
    layer = gm.seeded(nn.Linear(16, 16))
    case = changed(lambda _: (lambda x: layer(x * 1e5), gm.randn(8, 16)), records=False, precisions=("fp16", "bf16"))
    statuses = {each["precision"]: each["status"] for each in case.use(False).gm("regenerate", "--json").results}
    assert statuses["bf16"] == "written" and statuses["fp16"] != "written"

"""A training run: each fault is caught at its step and phase, and drift is no alarm."""

import pytest
import torch
from runs import place, training

PRECISIONS = ("fp32", "bf16") if torch.__version__ >= (2, 2) else ("fp32",)
FAULTS = {
    "decay": (0, "update", "0.weight"),
    "beta2": (1, "update", "0.weight"),
    "zero_grad": (1, "backward", "8.bias"),
    "late": (3, "update", "0.weight"),
    "undivided": (0, "backward", "8.bias"),
    "backward": (0, "backward", "6"),
}


@pytest.mark.slow
def test_each_fault_has_its_step_and_phase_at_the_coarsest_precision(changed):
    case = changed(lambda change: training(change, steps=4, noisy=True), precisions=PRECISIONS)
    assert not any(result["warnings"] for result in case.recorded)
    for fault, (step, phase, where) in FAULTS.items():
        result = case.quickly(fault, PRECISIONS[-1])
        assert (*place(result), result["where"]) == ("fail", "model", step, phase, where), fault


@pytest.mark.slow
def test_weights_that_differ_fail_although_the_run_yields_nothing(changed):
    case = changed(lambda change: training(change, steps=1, yields=lambda _: None))
    assert case.result(False)["checks"] == ["output"]
    assert "model changed, in step 0, update, 0.weight" in case.use("decay").gm("verify").text


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < (2, 4), reason="it has no fused optimizer and no GradScaler for the CPU")
def test_other_kernels_and_a_scaler_pass_and_lost_accuracy_does_not(changed):
    case = changed(lambda change: training(change, steps=2), precisions=PRECISIONS)
    for change in ("foreach", "fused", "scaler"):
        assert case.quickly(change, deep=True)["status"] == "pass", change
    cast = case.quickly("cast")  # Adam's first update goes by the gradient's sign alone
    assert (*place(cast), cast["where"]) == ("fail", "precision", 1, "update", "5.weight")
    assert case.quickly("16-bit backward")["status"] == "pass"
    assert place(case.quickly("16-bit backward", "bf16")) == ("fail", "model", 0, "backward")

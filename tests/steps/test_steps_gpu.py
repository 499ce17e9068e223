"""Training runs on a real GPU, against baselines from the CPU."""

import pytest
import torch
from runs import place, training

pytestmark = pytest.mark.gpu


def test_a_cpu_baseline_checks_a_run_with_dropout_shuffling_and_batchnorm(changed):
    case = changed(
        lambda change: training(change, steps=20, noisy=True), "--device", "cpu", precisions=("fp32", "tf32", "bf16")
    )
    for change in (None, "foreach", *(["fused"] if torch.__version__ >= (2, 0) else [])):
        for result in case.results(change, "--device", "cuda").values():
            assert (result["status"], result["checks"]) == ("pass", ["output", "reference", "operators"]), result
    for result in case.results("decay", "--device", "cuda").values():
        assert place(result) == ("fail", "model", 0, "update")


@pytest.mark.skipif(torch.__version__ < (2, 3), reason="it has no GradScaler for any device")
def test_a_scaler_passes_at_fp16(changed):
    case = changed(lambda _: training("scaler", steps=8), "--device", "cpu", precisions=("fp16",))
    assert case.result(None, "--device", "cuda")["status"] == "pass"

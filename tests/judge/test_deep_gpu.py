"""The deep checks on a real GPU, against baselines from the CPU."""

import dataclasses
from pathlib import Path

import pytest
import torch
from deep_cases import verdict
from tiny_models import after, language_model

from gm.cases.build import built
from gm.cases.discover import discover
from gm.config import Project
from gm.environment.detect import resolve_device
from gm.store.store import Store
from gm.variant import Variant
from gm.workflows.check.model import ModelCheck
from gm.workflows.check.path import check_model
from gm.workflows.check.verdict import Subject
from gm.workflows.request import Policy

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).parents[2]
DETECTOR = "fasterrcnn_resnet50_fpn"


def change(model, field, how):
    model.register_forward_hook(lambda _, x, found: [found[0] | {field: how(found[0][field])}])


CHANGES = {
    "none": lambda model: None,
    "threshold": lambda model: setattr(model.roi_heads, "nms_thresh", 0.45),
    "shift": lambda model: change(model, "boxes", lambda boxes: boxes + boxes.new_tensor([1, 0, 1, 0])),
    "label": lambda model: change(model, "labels", lambda labels: labels + (torch.arange(100) == 50).to(labels.device)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_small_changes_of_the_shipped_faster_rcnn_fail_at_tf32_and_fp16(name):
    """Against its GPU goldens, and against the CPU's baseline alone."""
    store = Store(Project.at(ROOT))
    case, entries = discover(store.project).cases[DETECTOR], store.entries(DETECTOR)

    def build():
        model, inputs = case.build()
        CHANGES[name](model)
        return model, inputs

    with built(dataclasses.replace(case, build=build), resolve_device("cuda")) as runner:
        for own in (entries, [entry for entry in entries if entry.is_baseline]):
            subject = Subject(store, DETECTOR, None, own)
            check = ModelCheck(subject, runner, Policy(diagnose=False, leaves_candidates=False), case.precisions)
            results = [checked.result for checked in check_model(check, [Variant("tf32"), Variant("fp16")])]
            assert [result.status for result in results] == ["pass" if name == "none" else "fail"] * 2, results


@pytest.mark.parametrize("experts", [False, True], ids=["dense", "experts"])
def test_a_language_model_at_every_precision(changed, experts):
    def build(change):
        model, tokens = language_model(
            length=64, experts=experts, eager=change == "eager", short_angle=change == "angle"
        )
        after(model.mlp, lambda y: y * (1.001 if change == "gain" else 1))
        return model, tokens

    case = changed(build, "--device", "cpu", "--precision", "fp32", precisions=("fp32", "tf32", "fp16", "bf16"))
    for change in (False, "eager"):
        assert [result["status"] for result in case.results(change, "--deep").values()] == ["pass"] * 4
    assert {verdict(result) for result in case.results("gain").values()} == {("fail", "model", "mlp")}
    assert {verdict(result) for result in case.results("angle").values()} == {("fail", "precision", "rotary")}


TRITON = """
import os

import triton
import triton.language as tl

@triton.jit
def kernel(x, out, count, GAIN: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    value = tl.load(x + at, mask=at < count).to(tl.float32)
    tl.store(out + at, (GAIN * value * tl.sigmoid(value)).to(out.dtype.element_ty), mask=at < count)

class Swish(nn.Module):
    def forward(self, x):
        if not x.is_cuda:
            return nn.functional.silu(x)
        out = torch.empty_like(x)
        gain = 1.02 if os.path.exists("broken") and x.dtype == torch.bfloat16 else 1.0
        kernel[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), gain)
        return out

@gm.case
def net():
    model = nn.Sequential(nn.Linear(64, 64), Swish(), nn.Linear(64, 64))
    return gm.seeded(model).bfloat16(), gm.randn(32, 64).bfloat16()
"""


def test_a_wrong_triton_kernel_is_named_and_shown(project):
    pytest.importorskip("triton")
    project.cases(TRITON)
    project.record("--device", "cpu")
    project.gm("verify", "--deep").expect(0)
    project.write("broken", "")
    result = project.gm("diagnose", "net", "--repro", "out", "--json").expect(1).result
    assert verdict(result) == ("fail", "backend", "1") and "repro.py shows" in (result["message"] or ""), result

"""The cases in goldens/ check something: `make verify` shows only that they pass."""

import shutil
from pathlib import Path

import pytest
import torch

import gm
from gm.cases.build import built
from gm.cases.discover import discover
from gm.config import Project
from gm.environment.flags import STRICT
from gm.run.options import Options
from gm.run.runner import Runner
from gm.store.store import Store

ROOT = Path(__file__).parent.parent
CASES = discover(Project.at(ROOT)).cases
TRAINING = "training"
SAMPLER = "diffusion_sampler"
DETECTOR = "fasterrcnn_resnet50_fpn"


@pytest.fixture(autouse=True)
def _in_the_repository(monkeypatch):
    monkeypatch.chdir(ROOT)


def fails(name, output):
    try:
        gm.lookup(name, precision="fp32").assert_close(output)
    except gm.Mismatch:
        return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in (SAMPLER, TRAINING)])
@torch.no_grad()
def test_a_case_sees_its_input_and_a_middle_layer(name):
    with built(CASES[name], torch.device("cpu")) as runner:
        model, inputs = runner.model, runner.inputs
        assert not fails(name, model(*inputs.args))
        assert fails(name, model(*inputs.map(lambda _, x: x * 0.99 if x.is_floating_point() else x.roll(1, -1)).args))
        weights = [weight for label, weight in model.named_parameters() if weight.ndim > 1 and "weight" in label]
        weights[len(weights) // 2].mul_(1.1)
        assert fails(name, model(*inputs.args))


@pytest.mark.slow
@torch.no_grad()
def test_small_changes_of_faster_rcnn_fail_at_fp32():
    with built(CASES[DETECTOR], torch.device("cpu")) as runner:
        (found,) = runner.model(*runner.inputs.args)
        assert not fails(DETECTOR, [found])
        assert fails(DETECTOR, [found | {"boxes": found["boxes"] + torch.tensor([1.0, 0, 1, 0])}])
        assert fails(DETECTOR, [found | {"labels": found["labels"] + (torch.arange(100) == 50)}])
        runner.model.roi_heads.nms_thresh = 0.45
        assert fails(DETECTOR, runner.model(*runner.inputs.args))


@pytest.mark.slow
def test_the_training_run_passes_and_sees_its_weight_decay(project):
    """Its baseline is from another torch than the oldest, on which this runs too."""
    shutil.copytree(ROOT / "goldens" / TRAINING, project.root / "goldens" / TRAINING)
    shutil.copytree(ROOT / ".dvc/store", project.root / ".dvc/store", dirs_exist_ok=True)
    source = (ROOT / "goldens/training.py").read_text(encoding="utf-8")
    for rest, expected in {"": ("pass", None, None), ", weight_decay=0.011": ("fail", 0, "update")}.items():
        project.write("goldens/training.py", source.replace("3e-3", f"3e-3{rest}"))
        result = project.gm("verify", "--precision", "fp32", "--deep", "--json").result
        assert (result["status"], result["step"], result["phase"]) == expected


def test_the_sampler_sees_its_seed_and_a_middle_layer():
    def sample(model, x, seed):
        runner = Runner(model, (x, torch.Generator().manual_seed(seed)), Options(), torch.device("cpu"))
        return runner.with_draws(runner.run(STRICT), "portable").outputs.value()

    with built(CASES[SAMPLER], torch.device("cpu")) as runner:
        model, x = runner.model, runner.inputs.args[0]
        assert not fails(SAMPLER, sample(model, x, 0)) and fails(SAMPLER, sample(model, x, 1))
        model.denoiser.middle[2].weight.data.mul_(1.001)
        assert fails(SAMPLER, sample(model, x, 0))


def test_each_case_has_a_cpu_baseline_and_gpu_goldens_in_a_small_store():
    store = Store(Project.at(ROOT))
    for name, case in CASES.items():
        entries = store.entries(name)
        assert [entry.key.backend for entry in entries if entry.is_baseline] == ["cpu"]
        assert {entry.key.precision for entry in entries if entry.key.arch == "sm_90"} == set(case.precisions)
        assert len({entry.meta.revision for entry in entries}) == 1
    assert sum(path.stat().st_size for path in (ROOT / ".dvc/store").rglob("*") if path.is_file()) < 5e6

"""The key."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gm.environment import detect
from gm.environment.libraries import library_versions
from gm.errors import UsageError
from gm.requirement import Selector
from gm.run.model_parts import ModelParts


@pytest.fixture
def fresh_platform():
    detect._platform.cache_clear()
    yield
    detect._platform.cache_clear()


@pytest.mark.parametrize(
    ("version", "properties", "slug"),
    [
        ({"cuda": "11.6", "hip": None}, {"major": 8, "minor": 6}, "cuda11.6-sm_86-cudnn8.3.2-torch"),
        (
            {"cuda": None, "hip": "6.2.41133-dd7f"},
            {"major": 9, "minor": 4, "gcnArchName": "gfx942:sramecc+"},
            "rocm6.2-gfx942-torch",
        ),
    ],
)
def test_gpu_keys_from_what_torch_reports(monkeypatch, fresh_platform, version, properties, slug):
    for name, value in version.items():
        monkeypatch.setattr(torch.version, name, value)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 8302)
    key = detect.detect_key(torch.device("cuda", 0), "tf32")
    assert key.slug.startswith(slug) and key.slug.endswith("-tf32") and "+" not in key.torch


def test_mps_and_xpu_keys(monkeypatch, fresh_platform):
    monkeypatch.setattr(torch, "xpu", SimpleNamespace(get_device_name=lambda _: "Intel(R) Arc(TM) A770"), raising=False)
    assert detect.detect_key(torch.device("xpu", 0), "fp32").platform == ("xpu", "intel_arc_a770")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert detect.detect_key(torch.device("mps"), "fp32").platform == ("mps", "arm64")


def test_cudnn_numbering():
    assert [detect.cudnn_version(number) for number in (8500, 91900, None)] == ["8.5.0", "9.19.0", ""]


def test_libraries_are_those_that_define_the_modules(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    net = torch.nn.Sequential(torchvision.ops.MLP(2, [2]))
    for model in (net, lambda x: net(x), net.forward):
        found = library_versions(ModelParts.of(model).defining_packages(), (), tmp_path)
        assert found == {"torchvision": torchvision.__version__.partition("+")[0]}
    with pytest.raises(UsageError, match="not installed"):
        library_versions((), ("no-such-library",), tmp_path)


def test_selector_spellings():
    assert {Selector.parse(cuda=text).cuda for text in ("11.6", "11.6.2", "cu116")} == {"11.6"}
    assert {Selector.parse(sm=text).sm for text in ("86", "8.6", "sm_86")} == {"sm_86"}
    with pytest.raises(UsageError, match="cu116"):
        Selector.parse(cuda="latest")


@pytest.mark.extras
@pytest.mark.slow
def test_a_scheduler_is_in_the_key_and_a_progress_bar_is_not():
    kind, bar = pytest.importorskip("diffusers").DDIMScheduler, pytest.importorskip("tqdm").tqdm
    scheduler, holder = kind(), torch.nn.Identity()
    holder.scheduler = scheduler
    ways = [
        (lambda x: [scheduler.step(x, t, x) for t in bar([1])], ()),
        (lambda x: kind().step(x, 1, x), ()),
        (lambda x, given: given.step(x, 1, x), (torch.ones(1), scheduler)),
        (holder, ()),
    ]
    for model, inputs in ways:
        packages = ModelParts.of(model, inputs).defining_packages()
        assert set(library_versions(packages, (), Path(__file__).parent)) == {"diffusers"}

"""What only a real GPU can show. The tests of TF32 need SM 8.0 or later."""

import sys

import pytest
import torch
from torch import nn

import gm

pytestmark = pytest.mark.gpu
needs_tf32 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs TF32"
)
ALL = 'precisions=("fp32", "tf32", "fp16", "bf16")'


@needs_tf32
def test_candidates_from_a_gpu_are_accepted_without_one(project):
    project.net(options=ALL)
    laptop = project.clone("laptop")
    selectors = ["--cuda", torch.version.cuda, "--sm", "{}.{}".format(*torch.cuda.get_device_capability())]
    project.gm("regenerate", *selectors, "--no-accept").expect(0)
    assert len(project.pending()) == 5, "four precisions, and the baseline from the CPU"
    laptop.gm_process("accept", "--from", project.root / "goldens/.pending", CUDA_VISIBLE_DEVICES="").expect(0)
    laptop.net(options=ALL)
    assert [r["match"] for r in laptop.gm("verify", "--json").expect(0).results] == ["exact"] * 4
    assert laptop.gm("verify", "--device", "cpu", "--precision", "fp32", "--json").expect(0).result["match"] == "exact"


@needs_tf32
def test_a_model_changed_on_a_gpu_supersedes_with_a_cpu_baseline(project):
    project.net(options=ALL)
    project.record()
    project.net(options=ALL, activation="LeakyReLU(1e-3)")
    first = project.gm("verify", "--json").expect(1).results[0]
    assert (first["cause"], first["where"]) == ("model", "act")
    project.gm("accept", "-m", "leaky").expect(0)
    project.gm("verify", "--exact").expect(0)
    project.gm("verify", "--device", "cpu").expect(0)


def test_no_gpu_key_if_nothing_ran_there(project):
    project.cases("@gm.case\ndef host():\n    return lambda x: x.cpu().exp(), gm.rand(9)")
    assert "Nothing ran on the cuda device" in project.gm("regenerate").expect(1).out


def test_a_gpu_only_case_is_its_own_baseline(project):
    case = '@gm.case({})\ndef only():\n    return lambda x: x + torch.ones(9, device="cuda"), gm.rand(9)'
    project.cases(case.format(""))
    assert 'devices=("cuda",)' in project.gm("regenerate").expect(1).out
    project.cases(case.format('devices=("cuda",), precisions=("fp32", "fp16")'))
    assert project.record().results[0]["golden"] == "goldens/only/baseline.safetensors"
    project.gm("verify", "--exact").expect(0)
    project.gm("verify", "--device", "cpu").expect(2)


@needs_tf32
def test_the_fixture_on_a_gpu(project):
    project.cases(
        """
        import os

        def test_it(golden):
            device = os.environ["GM_DEVICE"]
            model = gm.seeded(nn.Sequential(nn.Conv2d(16, 16, 3), nn.Flatten(2), nn.LSTM(36, 8))).to(device).eval()
            x = gm.randn(2, 16, 8, 8).to(device)
            assert golden.run(model, x)[0].device == x.device == model[0].weight.device
            golden.check(model(x))
        """,
        "test_it.py",
    )
    project.pytest("--gm-regenerate", GM_DEVICE="cpu").expect(0)
    project.gm("accept")
    out = project.pytest().expect(0).out
    assert "gm: cuda sm_" in out and "2 passed (2 against goldens of other" in out
    project.pytest("--gm-regenerate").expect(0)
    project.gm("accept")
    assert "gm: 2 passed, on" in project.pytest().expect(0).out
    assert sorted(path.name.rpartition("-")[2][:4] for path in project.root.glob("goldens/*/cuda*.dvc")) == [
        "fp32",
        "tf32",
    ]


FASTER_RCNN = """
from torchvision.models.detection import fasterrcnn_resnet50_fpn

class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=50, min_size=320)

    def forward(self, images):
        {}
        return self.net(images)

@gm.case(precisions=("fp32", "tf32", "fp16"))
def detector():
    return Detector().eval(), [torch.rand(3, 300, 300)]
"""


@needs_tf32
def test_faster_rcnn_passes_against_the_cpu_until_it_switches_tf32_on(project):
    project.cases(FASTER_RCNN.format("pass"))
    project.record("--device", "cpu", "--precision", "fp32")
    assert [(r["status"], r["match"]) for r in project.gm("verify", "--json").expect(0).results] == [
        ("pass", "fallback")
    ] * 3
    project.cases(FASTER_RCNN.format("torch.backends.cudnn.allow_tf32 = True"))
    out = project.gm("verify", "--precision", "fp32").expect(1).out
    print(out)
    assert "precision changed, in cuDNN TF32" in out and "switches on for itself" in out
    assert "rows swapped places" in out and "of 100 rows unmatched" in out


@needs_tf32
def test_a_filter_gradient_under_the_default_flags():
    conv, x = gm.seeded(nn.Conv2d(64, 64, 3, padding=1)).cuda(), gm.randn(8, 64, 32, 32).cuda()
    report = gm.diagnose(conv, x, backward=True)
    print(report)
    assert (report.cause, report.where) == ("precision", "cuDNN TF32") and "grad.weight" in str(report)
    errors = {probe.name: probe.error for probe in report.probes}
    assert errors["as run"] > 10 * errors["strict fp32"] > 0


ENCODER = """
@gm.case
def encoder():
    layer = nn.TransformerEncoderLayer(128, 4, 512, activation=nn.GELU(), batch_first=True)
    return gm.seeded(nn.TransformerEncoder(layer, 2)).eval(), gm.randn(2, 16, 128)
"""


def test_the_fused_encoder_computes_another_function(project):
    project.cases(ENCODER)
    project.record("--device", "cpu")
    result = project.gm("diagnose", "encoder", "--repro", "out", "--json").expect(1).result
    assert result["cause"] == "backend" and result["where"].startswith("fused transformer path in layers.")
    assert result["diagnosis"]["passes"] <= 20
    script = (project.root / "out/repro.py").read_text()
    shown = project.run(sys.executable, "out/repro.py").expect(1)
    print(project.gm("verify").expect(1).out, script, shown.text, sep="\n")
    assert "import gm" not in script and "cuda: largest error" in shown.out and "Traceback" not in shown.err

    assert project.gm("accept", "-m", "tanh GELU", "--supersede", "--json").expect(1).result["needs"] == "choice"
    project.gm("accept", "-m", "tanh GELU", "--diverge").expect(0)
    assert project.gm("verify", "--json").expect(0).result["divergent"]
    project.gm("verify", "--device", "cpu").expect(0)


ATOMICS = """
@gm.case({})
def sums():
    index, source = (gm.rand(100_000) * 16).long(), gm.randn(100_000)
    return lambda index, source: source.new_zeros(16).index_add_(0, index, source), (index, source)
"""


def test_atomics_are_recorded_with_their_spread(project):
    from gm.store.format import decode_record

    project.cases(ATOMICS.format(""))
    golden = next(r["golden"] for r in project.record().results if r["key"]["backend"] == "cuda")
    record = decode_record((project.root / golden).read_bytes(), golden)
    assert record.outputs[0].limits["fp32"].bounds[""].noise["repeat"] > 0
    for _ in range(50):
        project.gm("verify", "--exact").expect(0)
    project.cases(ATOMICS.format("tolerance=0"))
    result = project.gm("verify", "--json").expect(1).result
    print(project.gm("verify").out)
    assert (result["cause"], result["where"]) == ("nondeterministic", "aten.index_add_")
    assert "use_deterministic_algorithms(True) cures it" in result["diagnosis"]["summary"]


def test_assert_close_stays_on_the_gpu():
    expected = torch.rand(1 << 26, device="cuda")
    actual = expected + 1e-6
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gm.assert_close(actual, expected)
    assert 0 < torch.cuda.max_memory_allocated() - before <= 32e6
    actual[-1] = 2
    with pytest.raises(gm.Mismatch, match="1 of 67,108,864"):
        gm.assert_close(actual, expected)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_cudnns_recurrent_layers_pass_against_the_cpu(project, kind):
    case = f"@gm.case({ALL}, backward=True)\ndef rnn():\n    return gm.seeded(nn.{kind}(8, 8)), gm.randn(16, 2, 8)"
    project.cases(case)
    project.record("--device", "cpu", "--precision", "fp32")
    project.gm("verify").expect(0)


SIXTEEN_BITS = """
def mlp():
    return gm.seeded(nn.Sequential(nn.Linear(256, 256), nn.RMSNorm(256), nn.GELU(), nn.Linear(256, 64))).eval()

@gm.case(params={"kind": ["float16", "bfloat16"]})
def weights(kind):
    return mlp().to(getattr(torch, kind)), gm.randn(32, 256).to(getattr(torch, kind))

@gm.case
def stored():
    model = mlp()
    return lambda x: model(x.float()), gm.randn(32, 256).bfloat16()

@gm.case
def cast_on_the_way():
    first, second = nn.Linear(256, 256), mlp()
    return lambda x: (second(first(x).bfloat16().float()), first(x)), gm.randn(32, 256)

@gm.case
def masked():
    model = mlp()
    return lambda x: model(x).masked_fill(x[:, :64] > 0, torch.finfo(x.dtype).min), gm.randn(32, 256)
"""


def test_models_with_16_bits_of_their_own_pass_against_the_cpu(project):
    project.cases(SIXTEEN_BITS)
    project.record("--device", "cpu")
    assert len(project.gm("verify", "--json").expect(0).results) == 5

"""Cases that draw, through the command line."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from gm.run.blame import Unavailable
from gm.store.format import decode

ROOT = Path(__file__).parents[3]
NOISY = """
@gm.case({options})
def noisy():
    layer = gm.seeded(nn.Linear(8, 8))
    return lambda x, generator: {result}, (gm.randn(16, 8), torch.Generator().manual_seed({seed}))
"""


def declare(project, result, options="", seed=0):
    project.cases(NOISY.format(result=result, options=options, seed=seed))


def record_of(project):
    return decode((project.root / "goldens/noisy/baseline.safetensors").read_bytes(), "").record


def test_a_generator_made_inside_the_pass_is_found(project):
    result = "{} * layer(x) + torch.randn(x.shape, generator=torch.Generator().manual_seed(3))"
    declare(project, result.format(1))
    assert not project.record().result["warnings"]
    assert record_of(project).draws == "portable" and record_of(project).reference
    project.gm("verify", "--deep").expect(0)
    declare(project, result.format(1.001))
    assert project.gm("verify", "--json").expect(1).result["cause"] == "model"


def test_the_seed_is_an_input(project):
    declare(project, result := "layer(x) + torch.rand(8, generator=generator)")
    project.record()
    declare(project, result, seed=1)
    failed = project.gm("verify", "--json").expect(1).result
    assert (failed["cause"], failed["where"]) == ("inputs", "seed of input.1")


def test_a_fault_that_leaves_the_tokens_as_they_are_shows_in_their_odds(project):
    result = "({} * layer(x)).softmax(1).multinomial(1, generator=generator)"
    declare(project, result.format(1))
    project.record()
    project.gm("verify", "--deep").expect(0)
    declare(project, result.format(1.001))
    failed = project.gm("verify", "--json").expect(1).result
    assert failed["cause"] == "model" and [found["path"] for found in failed["differences"]] == ["(odds)"]


def test_one_hot_samples_have_odds_and_a_golden_without_them_still_passes(project):
    result = "torch.eye(8)[({} * layer(x)).softmax(1).multinomial(1, generator=generator)]"
    declare(project, result.format(1))
    with mock.patch("gm.run.draws.odds.Odds.added_to", lambda _, outputs: outputs):
        project.record()
    assert "lacks the odds" in project.gm("verify").expect(0).out
    project.gm("verify", "--deep").expect(0)
    shutil.rmtree(project.root / "goldens/noisy")
    project.record()
    declare(project, result.format(1.001))
    failed = project.gm("verify", "--json").expect(1).result
    assert failed["cause"] == "model" and [found["path"] for found in failed["differences"]] == ["(odds)"]


def test_a_golden_of_format_1_keeps_torchs_own_draws_until_it_is_superseded(project):
    declare(project, "nn.functional.dropout(layer(x))", 'allow="random"')
    unaware = mock.patch("gm.run.runner.Runner.with_draws", lambda _, ordinary, *rest: ordinary)
    shallow = mock.patch("gm.run.float64.Float64.run", side_effect=Unavailable("format 1 has none"))
    with unaware, shallow, mock.patch("gm.measure.assemble.FORMAT", 1):
        project.record()
    assert (record_of(project).format, record_of(project).draws) == (1, None)
    project.gm("verify").expect(0)
    assert "--supersede" in project.record().result["warnings"][0] and record_of(project).draws == "torch"
    project.gm("verify", "--deep").expect(0)
    assert project.record(decision=("--supersede", "-m", "portable draws")) and record_of(project).draws == "portable"
    project.gm("verify", "--deep").expect(0)


def test_a_draw_that_is_not_portable_is_named(project):
    operator = """
    if not hasattr(torch.ops.noisy, "shake"):
        torch.noisy = torch.library.Library("noisy", "DEF")  # the operator lasts as long as this object
        torch.noisy.define("shake(Tensor x) -> Tensor")
        torch.noisy.impl("shake", lambda x: x + torch.rand_like(x), "CPU")

    @gm.case(allow="random")
    def noisy():
        return lambda x: torch.ops.noisy.shake(x), gm.randn(16, 8)
    """
    project.cases(operator)
    assert "cannot make the draws of noisy.shake portable" in project.record().result["warnings"][0]
    project.gm("verify").expect(0)


@pytest.mark.extras
@pytest.mark.slow
def test_schedulers_and_pipelines_of_diffusers_need_no_glue(project, monkeypatch):
    pytest.importorskip("diffusers")
    shutil.copy(ROOT / "tests/support/diffusers_cases.py", project.root / "goldens")
    cases = ("loop-DDPM", "loop-UniPCMultistep", "image_to_image")
    project.record(*cases)
    monkeypatch.setenv("GAIN", "1.001")
    assert {result["status"] for result in project.gm("verify", *cases, "--no-diagnose", "--json").results} == {"fail"}


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs TF32")
def test_samplers_recorded_on_a_cpu_pass_on_a_gpu(project):
    shutil.copy(ROOT / "goldens/sampling.py", project.root / "goldens")
    on_the_device = "torch.randn(x.shape, generator=generator, device=x.device)"
    options = 'allow="random", precisions=("fp32", "tf32", "bf16")'
    declare(project, f"nn.functional.dropout(layer(x)) + {on_the_device}", options)
    project.record("--device", "cpu")
    results = project.gm("verify", "--device", "cuda", "--json").expect(0).results
    assert [(result["status"], result["match"]) for result in results] == [("pass", "fallback")] * 6


@pytest.mark.gpu
def test_a_draw_inside_cudnn_fails_as_random_on_a_gpu(project):
    case = """
    @gm.case(allow="random")
    def recurrent():
        return gm.seeded(nn.LSTM(8, 8, 2, dropout=0.5)), gm.randn(4, 2, 8)
    """
    project.cases(case)
    project.record("--device", "cpu")
    failed = project.gm("verify", "--device", "cuda", "--json").expect(1).result
    assert failed["cause"] == "random" and "_cudnn_rnn" in failed["where"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_run_leaves_counters_and_generators_where_one_pass_does(project, device):
    test = f"""
    class Stepper(nn.Linear):
        index = 0

        def forward(self, x, generator):
            self.index += 1
            self.total += 1
            return self.index * super().forward(x) + torch.randn(x.shape, generator=generator).to(x.device)

    def test_state(golden):
        model, generator, twin = gm.seeded(Stepper(4, 4)), *(torch.Generator().manual_seed(1) for _ in "12")
        model.total, x = torch.zeros(2), gm.randn(8, 4)
        got = golden.run(model, (x, generator), device={device!r})
        gm.assert_close(got.cpu(), nn.Linear.forward(model, x) + torch.randn(8, 4, generator=twin))
        assert (model.index, model.total.tolist()) == (1, [1, 1])
        assert torch.equal(generator.get_state(), twin.get_state())
    """
    project.cases(test, "tests/test_it.py")
    project.pytest("--gm-regenerate").expect(0)
    project.gm("accept")  # where DVC is not installed, the candidates have stayed pending
    project.pytest().expect(0)

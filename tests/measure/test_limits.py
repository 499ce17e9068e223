"""A measured limit passes another order of summation, and fails a small real change."""

import copy
import itertools
import math

import pytest
import torch
from measured import Recorded, Values, linear
from torch import nn
from torchscript import needs_torchscript

import gm
from gm.errors import Refusal
from gm.run import float64
from gm.run.decisions import Decisions

WEIGHT, X, DRIFTED = linear()
MASK = torch.arange(64) % 16 > 0
HEADS = {
    "plain": lambda y: y,
    "1e-20": lambda y: y * 1e-20,
    "1e20": lambda y: y * 1e20,
    "scalar": lambda y: y.square().mean(),
    "python number": lambda y: y.abs().mean().item(),
    "sum that cancels": lambda y: (y - y.mean()).sum() + y[0, 0],
    "rectified": lambda y: y.relu(),
    "peaked softmax": lambda y: (y * 12).softmax(1),
    "masked with -1e9": lambda y: y.masked_fill(MASK, -1e9),
    "mask of -1e4 added": lambda y: y - 1e4 * MASK,
    "masked with the least float": lambda y: y.masked_fill(MASK, torch.finfo(torch.float32).min),
    "masked with its dtype's least": lambda y: y.masked_fill(MASK, torch.finfo(y.dtype).min),
    "masked with -inf": lambda y: y.masked_fill(MASK, -math.inf),
    "complex": lambda y: torch.fft.rfft(y),
}


@pytest.mark.parametrize("kind", HEADS)
def test_drift_passes_and_half_a_percent_fails(kind):
    head, allow = HEADS[kind], ["nonfinite"] * ("inf" in kind)
    for golden in (Recorded(lambda x: head(x @ WEIGHT), X, allow=allow), Values(head(X @ WEIGHT), allow=allow)):
        assert golden.passes(head(DRIFTED))
        assert not golden.passes(head(X @ WEIGHT * 1.005))


def test_a_measured_limit_sees_a_hundredth_of_a_percent():
    golden = Recorded(lambda x: x @ WEIGHT, X)
    (difference,) = golden.failures(golden.value * 1.0001)
    assert difference.index == divmod(int(golden.value.abs().argmax()), 64) and difference.ratio > 1


def test_small_elements_are_seen_beside_large_ones():
    softmax = Recorded(lambda x: (x @ WEIGHT * 12).softmax(1), X)
    small = (softmax.value < 1e-8) & (softmax.value > 1e-12)
    assert not softmax.passes(torch.where(small, softmax.value * 1.02, softmax.value))

    scale = torch.where(MASK, 1e6, 1e-3)
    blocks = Recorded(lambda x: x @ WEIGHT * scale, X)
    assert blocks.passes(DRIFTED * scale)
    assert not blocks.passes(torch.where(MASK, blocks.value, blocks.value * 1.2))


def test_integers_booleans_and_strings_are_exact():
    golden = Values(
        {"n": torch.tensor([2**60]), "flag": True, "name": "a", "y": torch.ones(2)}, tolerance={"atol": 0.5}
    )
    for change in ({"n": torch.tensor([2**60 + 1])}, {"flag": False}, {"name": "b"}):
        assert [found.path for found in golden.failures(golden.value | change)] == list(change)


def test_a_users_tolerance_wins_by_path():
    golden = Recorded(lambda x: {"a": x @ WEIGHT, "b": [x @ WEIGHT]}, X, tolerance={"b.*": {"rtol": 0.1, "atol": 0}})
    (off,) = golden.failures({"a": golden.value["a"] * 1.01, "b": [golden.value["a"] * 1.01]})
    assert (off.path, off.source) == ("a", "measured")
    (off,) = golden.failures({"a": golden.value["a"], "b": [golden.value["a"] * 1.2]})
    assert (off.path, off.source) == ("b.0", "user")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"tolerance": {"logit": {"atol": 1e-3}}}, "Did you mean 'logits'"),
        ({"tolerance": 1e-3}, "rtol"),
        ({"tolerance": {"atol": -1}}, "from 0 up"),
        ({"compare": gm.Sketch}, r"Sketch\(\)"),
        ({"compare": gm.Detections()}, "does not suit"),
        ({"allow": ["nonfinit"]}, "Did you mean 'nonfinite'"),
    ],
)
def test_wrong_options_are_explained(options, text):
    with pytest.raises(gm.GmError, match=text):
        Values({"logits": X}, **options)


def mlp():
    return gm.seeded(nn.Sequential(nn.Linear(256, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 64))).eval()


def test_coarser_precisions_get_wider_limits_that_cover_the_real_thing():
    model = mlp()
    del model[1]  # torch 1.13 cannot run a LayerNorm under the CPU's autocast
    golden = Recorded(model, X, also=("tf32", "fp16", "bf16"))
    limits = {precision: limit.bounds[""].atol for precision, limit in golden.record.outputs[0].limits.items()}
    assert 20 * limits["fp32"] < limits["tf32"] < limits["bf16"] < 0.1 and limits["fp16"] < limits["bf16"]
    with torch.autocast("cpu", torch.bfloat16):
        real = model(X)
    assert golden.passes(real, "bf16") and not golden.passes(real.float(), "tf32")
    assert not golden.passes(real * 1.1, "bf16")
    assert golden.failures(real, "fp32")[0].kind == "structure"


class Casting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(256, 64), WEIGHT.clone()

    def forward(self, x):
        return self.layer(x.float()).to(torch.float32) + x.float() @ self.table + torch.ones(64, dtype=torch.float32)


class OwnAutocast(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


def closure():
    inner = mlp()
    return lambda x: inner(x) + x @ WEIGHT


@pytest.mark.parametrize(
    ("make", "inputs", "change"),
    [
        (lambda: gm.seeded(Casting()), X, 1.001),
        (closure, X, 1.001),
        (lambda: gm.seeded(nn.Sequential(nn.Embedding(50, 256), mlp())), torch.arange(50), 1.001),
        (lambda: mlp().bfloat16(), X.bfloat16(), 1.1),
        (lambda: gm.seeded(OwnAutocast(256, 64)), X, 1.1),
        (lambda: mlp().double(), X.double(), 1 + 1e-10),
        pytest.param(lambda: torch.jit.script(mlp()), X, 1.001, marks=needs_torchscript),
    ],
    ids=["casts", "closure", "integer inputs", "bf16 weights", "own autocast", "float64", "TorchScript"],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_awkward_models_get_a_sound_limit(make, inputs, change):
    model = make()
    weights = copy.deepcopy(model.state_dict()) if isinstance(model, nn.Module) else {}
    golden = Recorded(model, inputs)
    assert not golden.record.unavailable and not golden.warnings
    with torch.no_grad():
        assert golden.passes(torch.cat([model(row[None]) for row in inputs]))
    assert not golden.passes(golden.value * change)
    gm.assert_close(dict(model.state_dict()) if weights else {}, dict(weights), rtol=0, atol=0)


SHORT_WEIGHT, MASK_16 = WEIGHT.bfloat16(), MASK.bfloat16()


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (lambda x: (x.float() @ WEIGHT,), X.bfloat16()),
        (lambda x: (x @ SHORT_WEIGHT.T.float().T,), X),
        (lambda x: (x @ WEIGHT * MASK.bfloat16() * MASK_16,), X),
        (lambda x: (x @ WEIGHT, (x @ WEIGHT).bfloat16()), X),
        (lambda x: (x @ WEIGHT, x.bfloat16() @ SHORT_WEIGHT), X),
        (lambda x: (((x @ WEIGHT).softmax(1) ** 4 + torch.finfo(x.dtype).eps).log(),), X),
    ],
    ids=["16-bit input", "16-bit storage", "16-bit mask", "cast beside it", "product beside it", "finfo's eps"],
)
def test_a_float32_output_keeps_a_float32_limit(model, inputs):
    golden = Recorded(model, inputs)
    assert not golden.passes((golden.value[0] * 1.001, *golden.value[1:]))


def test_a_cast_to_16_bits_on_the_way_is_covered():
    def head(y):
        return y.bfloat16().float() @ WEIGHT[:64]

    golden = Recorded(lambda x: head(x @ WEIGHT), X)
    assert golden.passes(head(X @ WEIGHT * (1 + 1e-5))) and not golden.passes(golden.value * 1.05)


@pytest.mark.skipif(not hasattr(nn, "RMSNorm"), reason="torch is older than RMSNorm")
def test_the_default_eps_of_rmsnorm_is_no_noise():
    golden = Recorded(nn.RMSNorm(256), X / 50)
    assert not golden.passes(nn.RMSNorm(256, eps=1e-6)(X / 50))


@pytest.mark.skipif(not hasattr(torch, "compile"), reason="torch is older than torch.compile")
def test_a_model_is_compiled_once_as_it_is_and_once_for_its_regions():
    graphs = itertools.count(1)  # gm would rewind a list that it can reach
    model = torch.compile(mlp(), backend=lambda graph, _: next(graphs) and graph.forward, fullgraph=True)
    golden = Recorded(model, X, also=("bf16",))
    assert next(graphs) == 3 and not golden.record.unavailable and golden.record.weights[0] == "0.weight"
    assert not golden.passes(golden.value * 1.001)


def test_a_model_too_large_to_copy_still_runs_in_float64(monkeypatch):
    monkeypatch.setattr(float64, "fits", lambda *_: False)
    layer = nn.Linear(256, 64, bias=False)
    layer.weight.data = WEIGHT.T.clone()
    golden = Recorded(layer, X)
    assert not golden.record.unavailable
    assert golden.passes(DRIFTED) and not golden.passes(DRIFTED * 1.001)
    assert torch.equal(layer.weight.data, WEIGHT.T)

    golden = Recorded(layer, X, backward=True)
    assert "memory" in golden.record.unavailable["float64"], "gradients need the copy, so nudges serve"
    assert golden.record.outputs[0].limits["fp32"].bounds[""].noise["nudge"] > 0


def test_gradients_are_recorded_and_the_models_own_are_left_alone():
    model = gm.seeded(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0))
    golden = Recorded(model, gm.randn(5, 2, 16), backward=True, also=("bf16",))
    paths = [output.path for output in golden.record.outputs]
    assert {"output", "grad.input.0", "grad.linear1.weight"} <= set(paths) and not golden.record.refused
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_model_that_calls_backward_itself():
    layer = gm.seeded(nn.Linear(256, 4))

    def gradient(x):
        layer(x).square().sum().backward()
        return layer.weight.grad

    golden = Recorded(gradient, X)
    assert not golden.passes(golden.value * 1.001)


@pytest.mark.parametrize(
    ("model", "word"),
    [
        (lambda x: x.log(), "nonfinite"),
        (lambda x: x[:0], "vacuous"),
        (lambda x: x * 0, "vacuous"),
        (lambda x: None, "vacuous"),
        (lambda x: (x, x @ WEIGHT - x.flip(1) @ WEIGHT.flip(0)), "vacuous"),
        (lambda x: x @ WEIGHT > x.flip(1) @ WEIGHT.flip(0), "unstable"),
        (lambda x: (x @ WEIGHT)[x @ WEIGHT > x.flip(1) @ WEIGHT.flip(0)], "unstable"),
    ],
)
def test_refusals_name_their_word_and_it_waives_them(model, word):
    with pytest.raises(Refusal, match=f'allow=\\("{word}",\\)') as refused:
        Recorded(model, X)
    assert refused.value.word == word
    assert Recorded(model, X, allow=word).record.precisions == ("fp32",)


def test_a_precision_is_refused_on_its_own():
    """A rounding that Python makes is no decision that gm can replay."""
    record = Recorded(lambda x: [round(y * 8) for y in (x @ WEIGHT)[0].tolist()], X, also=("bf16",)).record
    assert record.precisions == ("fp32",) and record.refused["bf16"].word == "unstable"


def test_integers_that_only_16_bits_flip_are_left_to_the_reference():
    record = Recorded(lambda x: (x @ WEIGHT * 8).round().long()[:2], X, also=("bf16",)).record
    assert record.precisions == ("fp32", "bf16") and record.reference


def test_warnings():
    assert "zero" in Recorded(lambda x: (x @ WEIGHT, torch.zeros(3)), X).warnings[0]
    assert "does not depend on the input" in Recorded(lambda x: WEIGHT + 1e-12 * x.sum(), X).warnings[0]
    assert "below its rounding noise" in Recorded(lambda x: x @ WEIGHT, X, tolerance=0).warnings[0]
    assert not Recorded(lambda x: x.sum(), X).warnings


def test_inference_mode_changes_no_limit_and_hides_no_decision():
    def model(mode):
        cell, weight = gm.seeded(nn.GRU(32, 32)), gm.randn(32, 32, seed=1)

        def run(x):
            with mode():
                y = cell(torch.einsum("bi,ij->bj", x, weight) / 6)[0]
                return y, y.gather(1, y.argsort(1))

        return Recorded(run, gm.randn(16, 32, seed=2), also=("tf32",))

    inferring, plain = model(torch.inference_mode), model(torch.no_grad)
    assert [output.limits for output in inferring.record.outputs] == [output.limits for output in plain.record.outputs]
    inferring.runner.again(within=[decisions := Decisions()])
    assert len(decisions.taken) == 1


def test_a_check_that_would_pass_one_percent_is_refused_unless_it_may_be_blunt():
    def cancelling(x):
        return (x + 1e-5 * x.sin()) - x.flip(0).flip(0) * torch.ones(1).exp().log()

    with pytest.raises(Refusal, match="could grow by 1%") as refused:
        Recorded(cancelling, gm.randn(256, seed=1))
    assert refused.value.word == "blunt" and Recorded(cancelling, gm.randn(256, seed=1), allow="blunt").golden.reference

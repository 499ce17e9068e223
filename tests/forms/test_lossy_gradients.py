"""A budget holds for gradients too."""

import functools

import pytest
import torch
from deep_cases import Changed
from own_kernels import trained
from torch import nn

import gm


class Coarse(torch.autograd.Function):
    """Rounds to about 4 bits in both directions, as training in FP8 does."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return _coarse(x)

    @staticmethod
    def backward(ctx, upstream):
        return _coarse(upstream) * ctx.gain, None


def _coarse(x):
    fraction, exponent = torch.frexp(x)
    return torch.ldexp((fraction * 16).round() / 16, exponent)


def _model():
    """The first bias has no gradient but rounding."""
    layers = nn.Linear(32, 64), nn.BatchNorm1d(64, track_running_stats=False), nn.GELU(), nn.Linear(64, 16)
    return gm.seeded(nn.Sequential(*layers))


@pytest.mark.parametrize("is_run", [False, True])
def test_a_backward_pass_beyond_the_budget_fails(project, monkeypatch, is_run):
    gains, models = [1.0], []

    def build(_):
        models.append(model := _model())
        return trained(model, gm.randn(64, 32)) if is_run else (model, gm.randn(64, 32))

    def convert(model, _):
        models[-1][0].register_forward_hook(lambda _, __, y: Coarse.apply(y, gains[0]))
        return model

    case = Changed(project, monkeypatch, build, backward=not is_run, forms=gm.Form("coarse", convert, budget=0.1))
    form = functools.partial(case.use(False).gm, "verify", "--json")
    assert form().expect(0).results[-1]["warnings"] == []
    gains[0] = 1.2
    result = form().expect(1).results[-1]
    assert (result["form"], result["cause"]) == ("coarse", "form")
    assert {each["path"] for each in result["differences"]} >= {"grad.0.weight"}


def test_a_form_for_inference_says_that_it_has_no_gradients(project, monkeypatch):
    def frozen(model, _):
        model[0].weight.requires_grad_(False).copy_(_coarse(model[0].weight))
        return lambda x: torch.from_numpy(model(x).numpy())

    form = gm.Form("frozen", frozen, budget=0.1)
    case = Changed(project, monkeypatch, lambda _: (_model(), gm.randn(64, 32)), backward=True, forms=form)
    (warning,) = case.use(False).gm("verify", "--json").expect(0).results[-1]["warnings"]
    assert "gradients were not checked" in warning

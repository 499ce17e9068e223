"""What the built-in forms do to a model, without a golden."""

import pytest
import torch
from torch import nn

import gm
from gm.forms.builtin.wrapping import in_place
from gm.forms.engine import Engine


def converted(name, model, inputs):
    engine = Engine.of(name)
    if engine.absent:
        pytest.skip(engine.absent)
    with torch.no_grad():
        return engine.form.convert(model, inputs)


def test_the_hooks_of_a_module_that_is_converted_in_place_run_once():
    module, x = nn.Tanh(), gm.randn(4).requires_grad_()
    module.register_forward_pre_hook(lambda _, args: args[0] + 1)
    module.register_forward_hook(lambda _, args, output: output * 2)
    module.register_full_backward_hook(lambda _, gradients, upstream: (gradients[0] * 3,))

    def step(x):
        return (output := module(x)), torch.autograd.grad(output.sum(), x)

    expected, form = step(x), in_place(step, nn.Sequential)
    for _ in range(2):
        gm.assert_close(form(x), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("name", ["export", "onnx"])
def test_a_number_that_a_graph_computes_follows_the_inputs(name):
    def model(x):
        return {"mean": x.mean().item(), "best": x.argmax().item(), "rows": len(x)}

    form, other = converted(name, model, gm.randn(4, 8)), gm.randn(4, 8)
    assert form(other) == pytest.approx(model(other), rel=1e-5)


@pytest.mark.slow
@pytest.mark.extras
def test_onnx_runtime_does_not_go_on_with_another_provider(monkeypatch):
    """Only a GPU's provider fails by itself, so the first run of the CPU's is made to."""
    onnxruntime = pytest.importorskip("onnxruntime")
    state, x = onnxruntime.capi.onnxruntime_pybind11_state, gm.randn(4, 8)
    form, run = converted("onnx", nn.Tanh().eval(), x), state.InferenceSession.run

    def fail_once(*_):
        monkeypatch.setattr(state.InferenceSession, "run", run)
        raise state.EPFail("the provider failed")

    monkeypatch.setattr(state.InferenceSession, "run", fail_once)
    with pytest.raises(state.EPFail):
        form(x)
    gm.assert_close(form(x), x.tanh())

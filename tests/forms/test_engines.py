"""The engines that need a new torch or ONNX Runtime."""

import pytest

pytestmark = pytest.mark.slow


def require_named(found, name, sees=1e-3):
    assert found[name]["status"] == "pass", found[name]
    assert found[name]["sees"] < sees
    bad = found[f"bad-{name}"]
    assert (bad["status"], bad["cause"], bad["where"]) == ("fail", "form", "block.up"), bad


@pytest.mark.extras
@pytest.mark.parametrize("name", ["export", "onnx"])
def test_a_small_fault_is_named(check, name):
    text = f"gm.case(name='net', backward=True, forms=[{name!r}, with_fault({name!r})])(lambda: net())"
    found = check(text)
    require_named(found, name)
    assert ("onnxruntime" in found[f"bad-{name}"]["environment"][-1]) == (name == "onnx")


@pytest.mark.extras
def test_a_small_fault_is_named_inside_a_compiled_graph(check):
    """The faulty form does without Inductor, whose two further compilations would take half a minute."""
    text = """
def traced_only(model, inputs):
    larger(model.block.up)
    return torch.compile(model, backend='aot_eager')
gm.case(name='net', forms=['compile', gm.Form('bad-compile', traced_only)])(lambda: net())"""
    require_named(check(text), "compile")


@pytest.mark.extras
def test_a_function_with_nested_inputs_and_outputs_is_exported(check):
    text = """
@gm.case(forms='export', backward=True)
def nested():
    model, tokens = net()
    run = lambda batch, scale: {"logits": model(batch["tokens"]) * scale, "label": "net"}
    return run, {"batch": {"tokens": tokens}, "scale": 2.0}"""
    assert check(text)["export"]["status"] == "pass"


@pytest.mark.extras
def test_compiling_nothing_is_no_pass(check):
    import torch._dynamo

    with torch._dynamo.config.patch(disable=True):
        result = check("gm.case(name='net', forms='compile')(lambda: net())")["compile"]
    assert result["status"] == "error" and "compiled nothing" in result["message"]


@pytest.mark.extras
def test_a_compiled_case_gets_the_eager_limits(project):
    text = """
    def backend(graph, _):
        return lambda *args: [each * {gain} for each in graph(*args)]

    @gm.case
    def net():
        torch._dynamo.reset()
        return torch.compile(gm.seeded(nn.Sequential(nn.Linear(8, 8), nn.Tanh())), backend=backend), gm.randn(8, 8)
    """
    project.cases(text.format(gain=1.001))
    refused = project.gm("regenerate", "--json").expect(1).result
    assert (refused["status"], refused["cause"], refused["where"]) == ("refused", "backend", "torch.compile")
    assert "differs from the eager one" in project.gm("regenerate", "--no-deep", "--json").expect(1).result["message"]
    project.cases(text.format(gain=1 + 2**-21))
    project.record()
    assert project.gm("verify", "--json").expect(0).result["sees"] < 1e-4
    project.cases(text.format(gain=1.001))
    project.gm("verify").expect(1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["compile", "export"])
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("bf16", "float32"), ("fp32", "bfloat16")])
def test_on_a_gpu_against_a_cpu_baseline(project, check, monkeypatch, name, precision, dtype):
    options = f"name='net', backward=True, precisions=('fp32', 'bf16'), forms=[{name!r}, with_fault({name!r})]"
    monkeypatch.setenv("GM_DEVICE", "cpu")
    found = check(f"gm.case({options})(lambda: net(torch.{dtype}))", "--device", "cuda", "--precision", precision)
    assert (found[name]["key"]["backend"], found[name]["golden_key"]["backend"]) == ("cuda", "cpu")
    require_named(found, name, 1e-3 if (precision, dtype) == ("fp32", "float32") else 0.02)  # of its 16-bit code

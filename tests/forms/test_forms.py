"""Forms that run in one process, from the case to the report."""

import sys
from xml.etree import ElementTree

import pytest
import torch
from torchscript import needs_torchscript

import gm
from gm.environment.detect import TORCH_RELEASE


def sound_and_faulty(form):
    return f"forms=({form!r}, with_fault({form!r}))"


def place(result):
    return result["status"], result["cause"], result["where"]


def test_a_fault_is_the_forms_and_leaves_no_candidate(project, check, form):
    found = check(
        f"gm.case(name='net', backward=True, {sound_and_faulty(form)})(lambda: net())",
        "--junit",
        "out.xml",
        "--html",
        "out.html",
    )
    assert [result["status"] for result in found.values()] == ["pass", "pass", "fail"]
    assert place(found[f"bad-{form}"]) == ("fail", "form", "block.up")
    assert f"torch {torch.__version__}" in found[f"bad-{form}"]["environment"][-1]
    assert found[form]["sees"] < 1e-3
    assert not project.pending()
    names = [test.get("name") for test in ElementTree.parse(project.root / "out.xml").iter("testcase")]
    assert names == ["net[fp32]", f"net[fp32-{form}]", f"net[fp32-bad-{form}]"]
    assert f"<h3>net (bad-{form})</h3>" in (project.root / "out.html").read_text()
    assert project.gm("status", "--json").json["cases"][0]["forms"] == {form: "pass", f"bad-{form}": "fail"}
    assert f"bad-{form}" in project.gm("status").out
    assert project.gm("regenerate", "--failing", "--no-accept", "--json").result["status"] == "unchanged"


def test_the_option_selects_forms(project, check, form):
    assert list(check(f"gm.case(name='net', {sound_and_faulty(form)})(lambda: net())", "--form", form)) == [form]
    assert project.gm("verify", "--form", "eager", "--json").expect(0).result["form"] is None
    assert "Did you mean" in project.gm("verify", "--form", f"{form},{form}t").expect(2).err
    text = project.gm("verify", "--form", f"bad-{form}").expect(1).out
    assert f"net (bad-{form}): form disagrees, in block.up" in text
    assert f"gm diagnose net --form bad-{form}" in text


@pytest.mark.slow
def test_a_worker_hands_forms_back(check, form):
    found = check(
        f"gm.case(name='net', {sound_and_faulty(form)})(lambda: net())",
        "--jobs",
        1,
        "--shard",
        "1/1",
        "--form",
        f"bad-{form}",
    )
    assert [place(result) for result in found.values()] == [("fail", "form", "block.up")]


def test_a_form_is_not_blamed_where_the_eager_model_fails(project, check, form):
    check(f"gm.case(name='net', forms={form!r})(lambda: net())")
    cases = project.root / "goldens/cases.py"
    cases.write_text(cases.read_text().replace("lambda: net()", "lambda: (gm.seeded(Net(), seed=1), net()[1])"))
    eager, converted = project.gm("verify", "--form", form, "--json").expect(1).results
    assert (eager["cause"], converted["status"], converted["cause"]) == ("weights", "unsupported", None)


def test_16_bit_weights_are_also_converted_as_a_float32_copy(project, check, form):
    found = check(f"gm.case(name='net', {sound_and_faulty(form)})(lambda: net(torch.bfloat16))")
    assert found[form]["checks"] == ["output", "reference", "operators"]
    assert found[form]["sees"] < 0.05 and "16-bit code" in found[form]["warnings"][0]
    assert place(found[f"bad-{form}"]) == ("fail", "form", "block.up")
    shallow = project.gm("verify", "--no-deep", "--form", f"bad-{form}", "--json").result
    assert shallow["sees"] > 1e-3 and "blunt" in shallow["warnings"][0]


def test_a_form_that_takes_no_float32_copy_is_inconclusive_unless_it_may_be_blunt(check):
    text = """
def short_only(model, inputs):
    assert model.head.weight.dtype == torch.bfloat16
    return model
gm.case(name='net', forms=gm.Form('short', short_only))(lambda: net(torch.bfloat16))"""
    assert place(check(text)["short"]) == ("fail", "inconclusive", None)
    result = check(text.replace("name='net'", "name='net', allow='blunt'"))["short"]
    assert (result["status"], result["checks"]) == ("pass", ["output"])
    assert result["sees"] > 1e-3 and "float32 copy" in result["warnings"][-1]


def test_a_lossy_form_has_a_budget_and_shares(project, check):
    forms = "gm.Form('int8', int8, budget=0.05), gm.Form('doubled', int8_with_doubled_scale, budget=0.05)"
    found = check(
        f"gm.case(name='net', forms=[{forms}, gm.Form('exact', int8)])(lambda: net())", "net", command="diagnose"
    )
    assert (found["int8"]["status"], found["exact"]["status"]) == ("pass", "fail")
    assert place(found["doubled"]) == ("fail", "form", "block.down")
    shares = {layer["module"]: layer["share"] for layer in found["int8"]["diagnosis"]["layers"]}
    assert list(shares) == ["block.up", "block.down", "head"] and sum(shares.values()) == pytest.approx(1)
    assert "share of error" in project.gm("diagnose", "net", "--form", "int8").expect(0).out


def test_a_layer_that_absorbed_others_keeps_its_share(check):
    text = """
def static(model, x):
    quantization = torch.ao.quantization
    model = quantization.QuantWrapper(quantization.fuse_modules(model, [["0", "1", "2"]]))
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    model = quantization.prepare(model)
    model(x)
    model = quantization.convert(model)
    model.module[3].scale *= 0.25
    return model
@gm.case(forms=gm.Form('static', static, budget=0.1))
def net():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)
    return gm.seeded(nn.Sequential(*layers)).eval(), gm.randn(2, 3, 8, 8)"""
    result = check(text)["static"]
    assert place(result) == ("fail", "form", "3")
    assert {"1", "2"}.isdisjoint(layer["module"] for layer in result["diagnosis"]["layers"])


def test_where_the_module_cannot_be_found_it_says_why(check):
    text = """
def loaded(model, x):
    larger(model.block.up)
    other = Net()
    other.load_state_dict(model.state_dict())
    return traced(other, x)
def first_only(model, x):
    larger(model.block.up)
    graph = traced(model, x)
    return lambda x: (lambda out: out[0] if isinstance(out, tuple) else out)(graph(x))
def engine(model, x):
    graph = loaded(model, x)
    return lambda x: torch.from_numpy(graph(x).numpy())
forms = gm.Form('loaded', loaded), gm.Form('traced', first_only), gm.Form('outside', lambda m, _: lambda x: m(x) * GAIN)
gm.case(name='net', forms=(*forms, gm.Form('engine', engine)))(lambda: net())"""
    found = check(text)
    assert place(found["traced"]) == place(found["loaded"]) == ("fail", "form", "block.up")
    assert place(found["engine"]) == place(found["outside"]) == ("fail", "form", None)
    assert "cannot get the modules' outputs" in found["engine"]["diagnosis"]["summary"]
    assert "code around the model" in found["outside"]["diagnosis"]["summary"]


@needs_torchscript
def test_a_frozen_script_has_no_modules_and_is_placed_by_value(check):
    text = """
def frozen(model, x):
    larger(model.block.up)
    return torch.jit.freeze(torch.jit.script(model))
gm.case(name='net', forms=gm.Form('frozen', frozen))(lambda: net())"""
    assert place(check(text)["frozen"]) == ("fail", "form", "block.up")


TIED = """
class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)
    def forward(self, x):
        hidden = self.first(x)
        return {output}
def tied():
    model, x = gm.seeded(Tied()), gm.randn(4, 8)
    model.first.bias.data[0] -= model.first(x)[0, 0].item() - 1e-7
    return model, x
def rounds_otherwise(model, x):
    model.first.register_forward_hook(lambda _, args, output: output - 2 * torch.finfo(output.dtype).eps)
    return model
def wrong(model, x):
    larger(model.last)
    return rounds_otherwise(model, x)
gm.case(name='net', forms=[gm.Form('tips', rounds_otherwise), gm.Form('wrong', wrong)], {options})(tied)"""


@pytest.mark.parametrize(
    ("output", "options"),
    [("self.last(hidden.relu())", "backward=True"), ("self.last(hidden + (hidden > 0))", "allow='unstable'")],
    ids=["gradient", "forward"],
)
def test_a_tie_is_no_alarm_and_no_excuse(check, output, options):
    found = check(TIED.format(output=output, options=options))
    assert found["tips"]["status"] == "pass" and "tie" in found["tips"]["warnings"][0]
    assert (found["wrong"]["status"], found["wrong"]["cause"]) == ("fail", "form")


def test_a_conversion_that_goes_wrong_is_an_error_and_spares_the_others(check):
    text = """
SHARED = net()
def in_place(model, inputs):
    larger(model.head)
forms = gm.Form('none', in_place), gm.Form('raises', lambda *_: 1 / 0), gm.Form('same', lambda m, _: m)
gm.case(name='net', forms=[*forms, gm.Form('lacks', in_place, libraries='no-such-engine')])(lambda: SHARED)"""
    found = check(text)
    assert [result["status"] for result in found.values()] == ["pass", "error", "error", "pass", "error"]
    assert "must return the converted model" in found["none"]["message"]
    assert "ZeroDivisionError" in found["raises"]["message"]
    assert "not installed" in found["lacks"]["message"]


def test_a_model_that_draws_is_compared_under_the_same_draws(check, form):
    text = f"""
@gm.case(allow='random', forms=({form!r}, 'onnx', with_fault({form!r}, '2')))
def net():
    return gm.seeded(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8))), gm.randn(8, 8)"""
    found = check(text)
    assert (found[form]["status"], found["onnx"]["status"]) == ("pass", "unsupported")
    assert place(found[f"bad-{form}"]) == ("fail", "form", "2")


@pytest.mark.slow
def test_a_run_of_steps_is_converted_in_place(check):
    text = """
def slower(train, inputs):
    train.__self__.optimizer.param_groups[0]['weight_decay'] *= 1.1
    return train
gm.case(name='net', forms=('export', gm.Form('decay', slower)))(lambda: training())"""
    found = check(text)
    assert found["export"]["status"] == "unsupported"
    assert (found["decay"]["cause"], found["decay"]["step"], found["decay"]["phase"]) == ("form", 0, "update")


@pytest.mark.slow
@needs_torchscript
def test_a_run_of_steps_is_scripted(check):
    assert check("gm.case(name='net', forms='script')(lambda: training())")["script"]["status"] == "pass"


@pytest.mark.skipif(hasattr(torch.jit, "script"), reason="needs a torch without TorchScript")
def test_without_torchscript_its_form_is_skipped_and_a_strict_run_passes(project, check):
    result = check("gm.case(name='net', forms='script')(lambda: net())")["script"]
    assert result["status"] == "unsupported" and "no longer has TorchScript" in result["message"]
    project.gm("verify", "--strict").expect(0)


@pytest.mark.slow
def test_the_fixture_converts_copies(project, form):
    text = f"""
    import os

    import pytest

    def doubles(model, x):
        model.weight.data *= float(os.environ["GAIN"])
        return model

    def test_net(golden):
        model, x = gm.seeded(nn.Linear(8, 8)), gm.randn(8, 8)
        value = golden.run(lambda x: model(x), x, name="function", forms={form!r})
        try:
            golden.run(model, x, forms=[{form!r}, gm.Form("own", doubles)])
        finally:
            assert torch.equal(model(x), value)
        with pytest.raises(gm.GmError, match="several processes"):
            golden.run(model, x, name="function", forms="ddp")
    """
    project.cases(text, "test_net.py")
    project.pytest("--gm-regenerate", GAIN="2").expect(0)
    assert "test_net (own): form disagrees, in Linear" in project.pytest(GAIN="2").expect(1).out
    assert not project.pending()
    found = project.gm_process("verify", "--form", "own", "--json", GAIN="1").expect(0).results
    assert [result["form"] for result in found if result["status"] == "pass"] == ["own"]


@pytest.mark.skipif(TORCH_RELEASE >= (2, 0), reason="needs the oldest torch")
def test_an_old_torch_lacks_forms(check):
    found = check("gm.case(name='net', forms=('compile', 'export', 'fsdp'))(lambda: net())")
    assert [result["status"] for result in found.values()] == ["pass", *["unsupported"] * 3]


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: gm.case(forms="compiel"), "Did you mean"),
        (lambda: gm.case(forms=["onnx", gm.Form("onnx", print)]), "Two forms"),
        (lambda: gm.case(forms=print), "gm.Form"),
        (lambda: gm.Form("eager", print), "cannot be named"),
        (lambda: gm.Form("int8", "quantise"), "needs a function"),
        (lambda: gm.Form("int8", print, budget=5), "0.05 for 5%"),
        (lambda: gm.Form("tp", print, processes=0), "whole number"),
    ],
)
def test_bad_declarations(declare, words):
    with pytest.raises(gm.GmError, match=words):
        declare()


@pytest.mark.slow
@pytest.mark.fresh_processes
def test_a_check_without_forms_imports_none_of_them(recorded):
    code = "import atexit, sys; from gm.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    modules = recorded.run(sys.executable, "-c", code, "verify").expect(0).out.split()
    assert "gm.run.runner" in modules
    assert [name for name in modules if name.startswith("gm.") and name.endswith(".forms")] == []


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < (2, 7), reason="its export does not say that it is at work")
@pytest.mark.parametrize(("gain", "expected"), [(1.0, ("pass", None)), (1.01, ("fail", "1"))])
def test_a_form_with_a_discrete_result_is_checked_by_its_modules(check, gain, expected):
    found = check(f"""
class Gain(nn.Module):
    def forward(self, x):
        return x * ({gain} if torch.compiler.is_exporting() else 1.0)

class Labels(nn.Sequential):
    def forward(self, x):
        return super().forward(x).argmax(-1)

build = lambda: (gm.seeded(Labels(nn.Linear(8, 4), Gain())), gm.randn(6, 8))
gm.case(name="net", forms=["export", gm.Form("own", lambda model, _: model)])(build)""")
    assert (found["export"]["status"], found["export"]["where"]) == expected
    assert any("cannot see what the form chooses it by" in warning for warning in found["own"]["warnings"])

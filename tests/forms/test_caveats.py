"""Forms that would pass without having checked what the user ships."""

from torchscript import needs_torchscript

METHOD = """
class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.norm, self.gain = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), 1.0

    def forward(self, x):
        return self.norm(self.head(x)) * self.gain

    @torch.jit.export
    def generate(self, x):
        return self.head(x) * (2 if torch.jit.is_scripting() else 1)

@gm.case(forms="script")
def decoder():
    model = gm.seeded(Decoder()).train()

    def predict(x):
        model.eval()
        model.gain = 0.5
        return model(x)

    return {}, gm.randn(8, 4)"""


@needs_torchscript
def test_script_compiles_an_exported_method(check):
    assert check(METHOD.format("model.generate"))["script"]["cause"] == "form"


@needs_torchscript
def test_script_follows_what_the_case_sets(check):
    assert check(METHOD.format("predict"))["script"]["status"] == "pass"


@needs_torchscript
def test_a_trace_that_keeps_a_value_fails_with_torchs_warning(check):
    text = """
class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) / x.abs().max().item()

trace = gm.Form("trace", torch.jit.trace)
gm.case(name="scaled", forms=trace)(lambda: (gm.seeded(Scaled(4, 4)).eval(), gm.randn(8, 4)))"""
    result = check(text)["trace"]
    assert result["cause"] == "form" and "cases.py:" in result["warnings"][0], result


def test_a_budget_that_hides_all_is_warned_of(check):
    text = """
idle = gm.Form("idle", lambda model, _: model, budget=0.05)
gm.case(name="linear", forms=idle)(lambda: (gm.seeded(torch.nn.Linear(4, 4)).eval(), gm.randn(8, 4)))

blank = gm.Form("blank", lambda *_: lambda x: x > 99, budget=0.05)
sparse = gm.Form("sparse", lambda *_: lambda x: x > 2.2, budget=0.05)
gm.case(name="mask", forms=[blank, sparse])(lambda: (lambda x: x > 2, gm.randn(400)))"""
    found = check(text)
    assert found["blank"]["status"] == "fail"  # it gives the same for other inputs
    for form, words in {"idle": "loses nothing", "sparse": "A constant would fit"}.items():
        assert found[form]["status"] == "pass" and words in found[form]["warnings"][0], found[form]


def test_a_form_that_only_runs_the_eager_model_is_warned_of(check):
    text = """
def falling_back(model, _):
    def call(x):
        try:
            return torch.ops.absent.engine(x)
        except (AttributeError, RuntimeError):
            return model(x)

    return call

def swapped(model, _):
    model[1] = type("Own", (torch.nn.Module,), {"forward": lambda _, x: x.relu()})()
    return model

forms = {"same": lambda model, _: model, "fallback": falling_back, "swapped": swapped, "trace": traced}
layers = lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
gm.case(name="net", forms=[gm.Form(*each) for each in forms.items()])(lambda: (gm.seeded(layers()), gm.randn(8, 4)))"""
    found = check(text)
    assert {result["status"] for result in found.values()} == {"pass"}
    warned = {form for form, result in found.items() if any("fall back" in each for each in result["warnings"])}
    assert warned == {"same", "fallback"}


def test_a_case_with_gradients_checks_the_inference_path_too(check):
    text = """
class Hasty(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 if torch.is_grad_enabled() else 2)

def faulty(model, _):
    return lambda x: model(x) * (1 if torch.is_grad_enabled() else 1.001)

for name, kind in (("plain", torch.nn.Linear), ("hasty", Hasty)):
    forms = [gm.Form(f"{name}-faulty", faulty), gm.Form(f"{name}-trace", traced)]
    gm.case(name=name, forms=forms, backward=True)(lambda kind=kind: (gm.seeded(kind(4, 4)), gm.randn(8, 4)))"""
    found = check(text)
    for name in ("plain", "hasty"):
        assert found[f"{name}-trace"]["status"] == "pass", found[f"{name}-trace"]
        assert "does not under torch.no_grad()" in found[f"{name}-faulty"]["diagnosis"]["summary"]

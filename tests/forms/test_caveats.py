"""Forms that would pass without having checked what the user ships."""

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


def test_script_compiles_an_exported_method(check):
    assert check(METHOD.format("model.generate"))["script"]["cause"] == "form"


def test_script_follows_what_the_case_sets(check):
    assert check(METHOD.format("predict"))["script"]["status"] == "pass"


def test_a_trace_that_keeps_a_value_and_a_budget_that_hides_all_are_warned_of(check):
    text = """
class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) / x.abs().max().item()

forms = gm.Form("trace", torch.jit.trace), gm.Form("idle", lambda model, _: model, budget=0.05)
gm.case(name="scaled", forms=forms)(lambda: (gm.seeded(Scaled(4, 4)).eval(), gm.randn(8, 4)))

blank = gm.Form("blank", lambda *_: lambda x: x > 99, budget=0.05)
gm.case(name="mask", forms=[blank])(lambda: (lambda x: x > 2, gm.randn(400)))"""
    found = check(text)
    for form, words in {"trace": "cases.py:", "idle": "loses nothing", "blank": "A constant would fit"}.items():
        assert found[form]["status"] == "pass" and words in found[form]["warnings"][0], found[form]

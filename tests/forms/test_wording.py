"""A form that is declared or converted wrongly is told what to change."""

import pytest

pytestmark = pytest.mark.extras


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ('gm.Form("one", lambda model: model)', "cannot be called so (too many positional arguments)"),
        ('gm.Form("three", lambda model, x, device: model)', "'device'"),
        ('gm.Form("two words", lambda model, x: model)', "cannot be named"),
    ],
)
def test_a_bad_declaration_is_placed_at_its_line(project, form, words):
    project.cases(f"form = {form}")
    message = project.gm("verify", "--json").result["message"]
    assert words in message and message.endswith("cases.py:6")


def test_another_structure_and_lost_gradients_are_explained(check):
    text = """
from collections import OrderedDict

def renamed(model, _):
    return torch.nn.Sequential(OrderedDict(dense=torch.nn.utils.weight_norm(model.head)))

def frozen(model, _):
    model.head.bias.requires_grad_(False)
    return model

forms = {
    "nested": lambda model, _: lambda x: [model(x)],
    "flat": lambda model, _: lambda x: model(x).flatten(),
    "renamed": renamed,
    "frozen": frozen,
}

@gm.case(forms=[gm.Form(*each) for each in forms.items()], backward=True)
def net():
    return gm.seeded(torch.nn.Sequential(OrderedDict(head=torch.nn.Linear(4, 4)))), gm.randn(8, 4)"""
    found = check(text)
    expected = {
        "nested": "another structure: output is gone",
        "flat": "another structure: output has shape [32]",
        "renamed": "It trains dense.weight_g, which is no parameter of the eager model",
        "frozen": "no gradient for head.bias. Look for a tensor that the conversion freezes",
    }
    for form, words in expected.items():
        assert words in found[form]["diagnosis"]["summary"], found[form]["diagnosis"]["summary"]

"""Forms that are placed by value: a model against itself in pieces, and a port."""

import operator

import pytest
import torch
from torch import nn

import gm
from gm.environment.flags import STRICT, Flags
from gm.forms.itself import check_itself

CPU = torch.device("cpu")
MASK = (torch.arange(8) >= torch.tensor([[0], [2], [5]])).long()


class Pooler(nn.Module):
    def __init__(self, bug=None):
        super().__init__()
        self.bug, self.words, self.places, self.mix = bug, nn.Embedding(30, 16), nn.Embedding(8, 16), Mix(bug)

    def forward(self, ids, attention_mask):
        places = (
            (attention_mask.cumsum(1) - 1).clamp(min=0) if self.bug != "places" else torch.arange(ids.shape[1])[None]
        )
        tokens = self.mix(self.words(ids) + self.places(places), attention_mask[..., None])
        return {"tokens": tokens, "last": tokens[:, -1], "mean": tokens.mean()}


class Mix(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug, self.out = bug, nn.Linear(16, 16)

    def forward(self, x, mask):
        counted = mask + 1e-3 * (self.bug == "mask")
        return self.out(x + (x * counted).sum(1, keepdim=True) / mask.sum(1, keepdim=True))


def padded(bug=None):
    return gm.seeded(Pooler(bug)), ((gm.rand(3, 8) * 30).long(), MASK)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_rows_that_do_not_depend_on_their_batch_pass(precision):
    found = check_itself("alone", *padded(), CPU, Flags.of(precision))
    assert found.diagnosis.cause is None and found.sees < 1e-4
    assert found.caveats == ("The form `alone` left out what has no part for each row: mean.",)


@pytest.mark.parametrize(("bug", "where"), [("places", "places"), ("mask", "mix")])
def test_padding_that_matters_is_placed(bug, where):
    found = check_itself("alone", *padded(bug), CPU, STRICT).diagnosis
    assert (found.cause, found.where) == ("form", where) and "test_itself.py" in found.source


def test_a_list_with_an_item_for_each_row_is_left_out_with_a_warning():
    def model(x):
        return {"scores": x.softmax(1), "text": ["word"] * len(x), "cache": None}

    found = check_itself("alone", model, gm.randn(2, 8), CPU, STRICT)
    assert found.diagnosis.cause is None and found.caveats[0].endswith(": text.0, text.1.")


@pytest.mark.parametrize(("axis", "cause"), [(1, None), (0, "form")])
def test_rows_of_an_array_and_a_model_without_a_signature(axis, cause):
    x, softmax = gm.randn(4, 8), operator.methodcaller("softmax", axis)
    for model, inputs in ((softmax, x), (lambda array: softmax(torch.from_numpy(array)), x.numpy())):
        assert check_itself("alone", model, inputs, CPU, STRICT).diagnosis.cause == cause


def test_rows_that_affect_each_other_fail_without_a_mask():
    model = gm.seeded(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh()))
    assert check_itself("alone", model, gm.randn(4, 3, 8, 8), CPU, STRICT).diagnosis.where == "1"
    assert check_itself("alone", model.eval(), gm.randn(4, 3, 8, 8), CPU, STRICT).diagnosis.cause is None


@pytest.mark.parametrize(
    ("form", "model", "rows", "words"),
    [
        ("alone", torch.tanh, 1, "needs inputs whose first axis is a batch"),
        ("alone", torch.mean, 4, "no result with a part for each row"),
        ("cached", nn.Linear(8, 8), 4, "needs a causal model of transformers"),
    ],
)
def test_a_form_that_would_check_nothing_is_an_error(form, model, rows, words):
    with pytest.raises(gm.GmError, match=words):
        check_itself(form, model, gm.randn(rows, 8), CPU, STRICT)


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return gm.seeded(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=30, **sizes))).eval()


@pytest.mark.extras
@pytest.mark.slow
def test_a_cache_is_checked_on_all_logits_however_few_the_case_keeps():
    model, inputs = llama(), {"input_ids": (gm.rand(1, 4) * 30).long(), "logits_to_keep": 3}
    assert check_itself("cached", model, inputs, CPU, STRICT).diagnosis.cause is None


@pytest.mark.slow
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_cache_is_checked_token_by_token_and_in_chunks(is_wrapped):
    model, inputs = llama().bfloat16(), {"input_ids": (gm.rand(3, 8) * 30).long(), "attention_mask": MASK.flip(1)}
    attention, calls = model.model.layers[1].self_attn, {"single": {1}, "several": {2}}

    def check():
        program = (lambda **given: model(**given).logits.log_softmax(-1)) if is_wrapped else model
        return check_itself("cached", program, inputs, CPU, STRICT).diagnosis

    assert check().cause is None
    for kind, variation in (("single", None), ("several", "a cache that takes several tokens at a time")):

        def spoil(module, args, kwargs, result, lengths=calls[kind]):
            follows_a_cache = kwargs["position_ids"].min() > 0
            return result[0] * (1.001 if follows_a_cache and result[0].shape[1] in lengths else 1), *result[1:]

        with attention.register_forward_hook(spoil, with_kwargs=True):
            found = check()
        assert (found.cause, found.where, found.variation) == ("form", "model.layers.1.self_attn", variation)


@pytest.mark.extras
@pytest.mark.slow
def test_generated_tokens_are_compared_without_their_padding():
    model, ids = llama(), (gm.rand(3, 8) * 27 + 3).long()

    def generate(input_ids, attention_mask, heeds_mask=True):
        mask = attention_mask if heeds_mask else torch.ones_like(attention_mask)
        return model.generate(input_ids, attention_mask=mask, max_new_tokens=4, min_new_tokens=4, pad_token_id=0)

    inputs = {"input_ids": ids, "attention_mask": MASK}
    assert check_itself("alone", generate, inputs, CPU, STRICT).diagnosis.cause is None
    assert check_itself("alone", generate, inputs | {"heeds_mask": False}, CPU, STRICT).diagnosis.cause == "form"


@pytest.mark.slow
def test_both_are_forms_of_a_case_and_of_its_reports(project, check):
    results = check(
        "import sys\n"
        f"sys.path.append({str(__file__.rpartition('/')[0])!r})\n"
        "import gm\nfrom ports import Port, ported\nfrom test_itself import padded\n"
        "@gm.case(forms='alone')\n"
        "def rows():\n    return padded('places')\n"
        "@gm.case(forms=[gm.Form('port', lambda m, _: Port(m, 'scale')), gm.Form('right', lambda m, _: Port(m))])\n"
        "def language():\n    return ported()[1:]\n",
        "--html",
        "report.html",
    )
    alone, port = results["alone"], results["port"]
    assert (alone["status"], alone["cause"], alone["where"]) == ("fail", "form", "places")
    assert (port["cause"], port["where"], port["expected_where"]) == ("form", "cells.1", "blocks.1")
    assert "ports.py:" in port["source"] and "ports.py:" in port["expected_source"]
    assert results["right"]["status"] == "pass" and results["right"]["source"] is None
    page = (project.root / "report.html").read_text()
    assert f"actual: cells.1 at {port['source']}" in page and "last agreed: cells.1" in page
    assert "Fix the model, which disagrees with itself" in page and "--form alone" not in page


@pytest.mark.parametrize("leaks", [False, True])
def test_a_result_with_fewer_positions_is_checked(leaks):
    layer = gm.seeded(nn.Conv1d(4, 4, 3, stride=2, padding=1))

    def model(x, attention_mask):
        return layer((x if leaks else x * attention_mask[..., None]).mT).mT

    found = check_itself(
        "alone", model, (gm.randn(3, 8, 4), (torch.arange(8) < torch.tensor([[8], [5], [3]])).long()), CPU, STRICT
    )
    assert (found.diagnosis.cause, found.caveats) == ("form" if leaks else None, ())

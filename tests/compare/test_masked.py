import math

import pytest
import torch
from measured import Recorded, Values

import gm
from gm.compare.differences import failures, masked_by
from gm.compare.outputs import split, stored_outputs
from gm.errors import Refusal

MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
X = gm.randn(2, 5, 8, seed=0)
INPUTS = {"x": X, "attention_mask": MASK}


def model(x, attention_mask, padding=0.0):
    hidden = x.exp().masked_fill(attention_mask[..., None] == 0, padding)
    return {"hidden": hidden, "ids": hidden.argmax(-1), "pooled": x.sum(1)}


def failed(golden, value, inputs=INPUTS):
    return [found.path for found in failures(split(value, golden.options.rules, inputs=inputs), golden.golden, "fp32")]


@pytest.mark.parametrize("padding", [0.0, 1e30, math.nan])
def test_masked_positions_may_hold_anything(padding):
    golden = Recorded(model, INPUTS | {"padding": padding}, compare=gm.Masked(by="attention_mask"))
    kinds = {output.path: output.comparator.kind for output in golden.record.outputs}
    assert kinds == {"hidden": "masked", "ids": "masked", "pooled": "elementwise"}
    assert not failed(golden, model(X, MASK, math.nan)) and not failed(golden, model(X, MASK, -7.0))
    wrong = model(X, MASK)
    wrong["hidden"][1, 2, 0] *= 1.001
    assert failed(golden, wrong) == ["hidden"]


def test_nan_in_a_checked_position_is_refused():
    with pytest.raises(Refusal, match="NaN"):
        Recorded(lambda x, attention_mask: x.log(), INPUTS, compare=gm.Masked("attention_mask"))


@pytest.mark.parametrize(
    ("inputs", "by"), [((X, MASK), 1), ((X, MASK), "input.1"), ((X, [MASK]), "1[0]"), ((X, {"keep": MASK}), "1.keep")]
)
def test_the_mask_is_named_by_position_or_path(inputs, by):
    golden = Recorded(lambda x, _: x.exp(), inputs, compare=gm.Masked(by))
    assert torch.equal(stored_outputs(golden.golden).value(), X.exp())


def test_another_mask_fails():
    golden = Recorded(model, INPUTS, compare={"hidden": gm.Masked("attention_mask")})
    assert failed(golden, golden.value, INPUTS | {"attention_mask": torch.ones_like(MASK)}) == ["hidden.mask"]


def test_plain_values_bring_their_mask_with_them():
    golden = Values({"y": X.masked_fill(MASK[..., None] == 0, 900.0), "keep": MASK}, compare=gm.Masked("keep"))
    assert golden.passes({"y": X, "keep": MASK})
    assert not golden.passes({"y": X * 1.001, "keep": MASK})


def test_one_mask_covers_all_channels():
    keep, image = gm.rand(2, 1, 4, 4, seed=0) > 0.3, gm.randn(2, 3, 4, 4, seed=0)
    assert Values({"y": image, "keep": keep}, compare=gm.Masked("keep")).passes({"y": image * keep, "keep": keep})


@pytest.mark.parametrize(
    ("compare", "mask", "text"),
    [
        (gm.Masked("attention_msk"), MASK, "They are: x, attention_mask"),
        (gm.Masked(1), MASK, "no tensor among the inputs"),
        ({"pooled": gm.Masked("attention_mask")}, MASK, r"starts with that of the mask, \[2, 5\]"),
        (gm.Masked("attention_mask"), MASK[:, :4], r"starts with that of the mask, \[2, 4\]"),
        (gm.Masked("attention_mask"), (MASK - 1) * 1e9, "additive"),
        (gm.Masked("attention_mask"), MASK * 0, "every position"),
    ],
)
def test_a_wrong_mask_is_explained(compare, mask, text):
    with pytest.raises(gm.GmError, match=text):
        Recorded(lambda x, attention_mask: model(x, MASK), INPUTS | {"attention_mask": mask}, compare=compare)


def test_a_mask_that_is_not_at_hand_is_explained():
    with pytest.raises(gm.GmError, match="Put the mask into the result"):
        Values(X, compare=gm.Masked("attention_mask"))
    with pytest.raises(gm.GmError, match="not a Tensor"):
        gm.Masked(MASK)


def test_a_mask_is_offered_only_if_it_covers_every_failure():
    golden = Recorded(model, INPUTS)
    inputs = {"segments": MASK, "ids": MASK * 5, "other_mask": 1 - MASK} | INPUTS

    def offered(value):
        return masked_by(split(value, golden.options.rules), golden.golden, "fp32", inputs)

    padded = model(X, MASK, math.nan)
    assert offered(padded) == "attention_mask"
    assert offered(golden.value) is None
    assert offered(padded | {"pooled": padded["pooled"] + 1}) is None
    assert offered(padded | {"hidden": padded["hidden"] * 1.01}) is None
    assert offered(padded | {"hidden": padded["hidden"][:1]}) is None


def test_a_mask_through_the_store(project):
    case = """
    @gm.case(compare=gm.Masked(by="keep"))
    def padded():
        return lambda x, keep: (x.exp() * {}).where(keep, x * {}), dict(x=gm.randn(9, seed=0), keep=torch.arange(9) > 2)
    """
    project.cases(case.format(1, 0))
    project.record()
    project.cases(case.format(1, 5))
    project.gm("verify").expect(0)
    with project.entered():
        found = gm.lookup("padded")
        found.assert_close(found.expected.index_fill(0, torch.tensor([1]), math.nan))
        with pytest.raises(gm.Mismatch):
            found.assert_close(found.expected * 1.01)
    project.cases(case.format(2, 5))
    project.gm("verify").expect(1)
    project.gm("accept", "-m", "doubled").expect(0)
    project.gm("verify").expect(0)

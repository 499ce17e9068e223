"""What a form keeps from its first call, what only its 16-bit code does, and what a budget must not hide."""

import pytest
import torch
from deep_cases import sums_16_bits_soundly, verdict

import gm
from gm.run.inputs import Inputs
from gm.run.other_values import left_as_they_are, with_other_values


def other(*tensors):
    return with_other_values(Inputs.of(tensors)).args


def test_other_values_keep_to_what_a_model_may_assume():
    odds, times = gm.randn(5, 7).softmax(1), gm.rand(9).sort().values
    boxes = torch.cat([gm.rand(6, 2), 1 + gm.rand(6, 2)], 1)
    masked = gm.randn(4, 4).masked_fill(torch.eye(4).bool(), -torch.inf)
    given = odds, times, boxes, masked
    new_odds, new_times, new_boxes, new_masked = found = other(*given)
    assert not any(map(torch.equal, found, given))
    assert torch.allclose(new_odds.sum(1), torch.ones(5)) and (new_times.diff() >= 0).all()
    assert (new_boxes[:, :2] < new_boxes[:, 2:]).all() and torch.equal(new_masked.isinf(), masked.isinf())


def test_rotations_stay_rotations_and_whole_boxes_whole():
    rotations = torch.linalg.qr(gm.randn(3, 3, 3)).Q
    regions = torch.tensor([[0.0, 10, 20, 300, 400], [1, 50, 5, 60, 9]])
    new_rotations, new_regions = other(rotations, regions)
    assert torch.equal(new_rotations, rotations.roll(1, 0))
    assert new_regions.tolist() == [[0, 20, 16, 240, 302], [1, 40, 9, 120, 107]]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([[7, 9, 1, 1], [0, 5, 2, 8]], [[6, 8, 1, 1], [0, 4, 2, 7]]),
        ([0, 3, 7], [0, 2, 7]),
        ([500], [499]),
        (0.5, 0.375),
        ([[1, 1, 0]], [[1, 1, 0]]),
        ([2, 0, 1], [2, 0, 1]),
    ],
    ids=["padded tokens", "offsets", "a timestep", "a time", "a mask", "a permutation"],
)
def test_whole_numbers_keep_their_order_and_their_padding(given, expected):
    tensors = torch.tensor(given), gm.randn(2)
    assert other(*tensors)[0].tolist() == expected
    assert left_as_they_are(dict(enumerate(tensors))) == [0] * (given == expected)


def test_the_items_of_a_batch_trade_places_with_their_masks_and_labels():
    tokens, labels = torch.tensor([[7, 9, 4, 3], [5, 8, 0, 0], [6, 0, 0, 0]]), torch.tensor([0, 1, 1])
    new_tokens, new_mask, new_labels = other(tokens, tokens > 0, labels)
    assert torch.equal(new_mask, new_tokens > 0) and new_mask.sum(1).tolist() == [1, 4, 2]
    assert new_labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "ordered", [torch.tensor([4, 3, 1]), torch.ones(3, 3).tril().bool()], ids=["lengths", "causal"]
)
def test_what_has_an_order_keeps_its_place(ordered):
    mask = torch.tensor([[1, 1], [1, 0], [1, 0]])
    assert torch.equal(other(gm.randn(3, 2), mask, ordered)[1], mask)


def test_a_form_that_keeps_a_mask_fails(check):
    found = check("""
def stale(model, inputs):
    return lambda x, _: model(x, inputs[1])

@gm.case(forms=[gm.Form("stale", stale), gm.Form("ok", lambda model, _: lambda x, mask: (mask * x).sum(1))])
def pooled():
    return lambda x, mask: (x * mask).sum(1), (gm.randn(3, 4), torch.arange(4) < torch.tensor([[4], [2], [3]]))""")
    assert (found["stale"]["cause"], found["ok"]["status"]) == ("form", "pass")


def test_a_form_that_keeps_its_input_or_its_result_fails(check):
    found = check("""
def stale(model, tokens):
    kept = tokens.clone()
    return lambda _: model(kept)

def cached(model, _):
    results = []
    return lambda tokens: (results or results.append(model(tokens)) or results)[0]

forms = [gm.Form("stale", stale), gm.Form("cached", cached), gm.Form("lossy", stale, budget=0.9)]
gm.case(name="net", forms=[*forms, gm.Form("ok", traced)])(lambda: net())""")
    assert [found[name]["cause"] for name in ("stale", "cached", "lossy", "ok")] == ["form"] * 3 + [None]
    assert "second call" in found["cached"]["diagnosis"]["summary"]


def test_a_model_that_refuses_other_values_is_called_once(check):
    result = check("""
def picky(x):
    assert torch.allclose(x, x.T, atol=1e-3)
    return x.sin()

@gm.case(forms=gm.Form("same", lambda model, _: torch.sin))
def net():
    return picky, (x := gm.randn(4, 4)) + x.T""")["same"]
    assert result["status"] == "pass" and "called only once" in result["warnings"][0]


@sums_16_bits_soundly
def test_a_fault_of_the_16_bit_code_alone_fails(check):
    found = check("""
def with_gain(gain):
    return lambda model, _: lambda x: (y := model(x)) * (gain if y.dtype == torch.bfloat16 else 1)

gm.case(name="net", forms=[gm.Form("off", with_gain(1.03)), gm.Form("ok", traced)])(lambda: net(torch.bfloat16))""")
    assert (found["off"]["cause"], found["ok"]["status"]) == ("form", "pass") and found["ok"]["sees"] < 0.03


@sums_16_bits_soundly
def test_a_relu_excuses_no_wrong_gradient_at_16_bits(check):
    found = check("""
def patched(model, _):
    def leaking(x):
        y = x.relu()
        return y + 0.25 * (y - y.detach()) if x.dtype == torch.bfloat16 else y

    model[1].forward = leaking
    return model

@gm.case(backward=True, forms=gm.Form("patched", patched))
def relu():
    model = gm.seeded(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)))
    return model.bfloat16(), gm.randn(64, 32).bfloat16()""")
    assert found["patched"]["cause"] == "form"


@pytest.mark.parametrize("lost", ["[-1, -1]", "[:, :, 5]"], ids=["token", "channel"])
def test_a_budget_does_not_hide_a_lost_part(check, lost):
    found = check(f"""
def losing(model, _):
    def call(x):
        y = model(x).half().float()
        y{lost} = 0
        return y

    return call

forms = [gm.Form("losing", losing, budget=0.08), gm.Form("int8", int8, budget=0.08)]
gm.case(name="net", forms=forms)(lambda: (gm.seeded(nn.Sequential(nn.Linear(8, 512))), gm.randn(16, 32, 8)))""")
    assert (found["losing"]["cause"], found["int8"]["status"]) == ("form", "pass")
    assert "in one row, column or channel" in found["losing"]["differences"][0]["detail"]


def test_a_wrong_backward_and_a_port_have_their_modules(check):
    found = check("""
class Leaking(nn.GELU):
    def forward(self, x):
        y = super().forward(x)
        return y + 0.01 * (y - y.detach())

def patched(model, _):
    model.block.act = Leaking()
    return model

class Port(nn.Module):
    def __init__(self, model, act):
        super().__init__()
        block = model.block
        self.table, self.out = model.embed, model.head
        self.mlp = nn.Sequential(block.norm, block.up, act, block.down)

    def forward(self, tokens):
        x = self.table(tokens)
        return self.out(x + self.mlp(x))

def port(act):
    return lambda model, _: Port(copy.deepcopy(model), act)

import copy
forms = {"patched": patched, "port": port(nn.GELU()), "tanh": port(nn.GELU("tanh"))}
gm.case(name="net", backward=True, forms=[gm.Form(*each) for each in forms.items()])(lambda: net())""")
    assert [verdict(found[name]) for name in ("patched", "port", "tanh")] == [
        ("fail", "form", "block.act"),
        ("pass", None, None),
        ("fail", "form", "mlp.2"),
    ]


def test_a_form_that_drops_a_mask_of_ones_fails(check):
    found = check("""
class Pooled(nn.Linear):
    def forward(self, x, mask):
        return (super().forward(x) * mask[..., None]).sum(1)

forms = {"same": lambda model, _: model, "drops": lambda model, _: lambda x, mask: model(x, torch.ones_like(mask))}
build = lambda: (gm.seeded(Pooled(8, 4)), (gm.randn(1, 6, 8), torch.ones(1, 6, dtype=torch.long)))
gm.case(name="net", forms=[gm.Form(*each) for each in forms.items()])(build)""")
    assert (found["same"]["status"], found["drops"]["status"]) == ("pass", "fail")

"""A float32 pass that is as exact as the reference needs no deep checks, and any other gets them."""

import pytest
import torch
from deep_cases import verdict
from torch import nn
from torch.nn import functional as F

import gm

SHALLOW, DEEP = ["output"], ["output", "reference", "operators"]
LIBRARY = torch.library.Library("gm_due", "DEF")
LIBRARY.define("head(Tensor x, Tensor weight, Tensor is_wrong) -> Tensor")


def head(x, weight, is_wrong):
    """Only the lowest score is wrong, so no token changes, and no winner's score."""
    scores = F.linear(x, weight)
    if is_wrong and x.dtype != torch.float64:
        return scores.scatter(-1, scores.argmin(-1, keepdim=True), 1.25 * scores.amin(-1, keepdim=True))
    return scores


LIBRARY.impl("head", head, "CompositeExplicitAutograd")


def in_halves(layer, x):
    """The same function, with other rounding."""
    return F.linear(x[:, :16], layer.weight[:, :16]) + F.linear(x[:, 16:], layer.weight[:, 16:], layer.bias)


def faintly_cast(x):
    return x + (x.half().float() - x) / 10_000


def decoder(change, *, yields=False, mask=-torch.inf):
    model = gm.seeded(nn.ModuleList([nn.Embedding(500, 32), nn.Linear(32, 32), nn.Linear(32, 500, bias=False)]))

    @torch.no_grad()
    def steps(token):
        for step in range(8):
            x, is_due = model[0](token), step == 6
            x = in_halves(model[1], x) if change == "refactor" else model[1](x)
            x = faintly_cast(x) if change == "cast" and is_due else x
            x = x * 1.0002 if change == "gain" and is_due else x
            scores = torch.ops.gm_due.head(x, model[2].weight, torch.tensor(change == "kernel" and is_due))
            yield (token := scores.index_fill(-1, torch.arange(8, device=x.device), mask).argmax(-1))

    return steps if yields else lambda token: torch.stack(list(steps(token))), torch.tensor([11, 12])


@pytest.mark.parametrize("yields", [False, True])
def test_tokens_need_no_float64_pass_unless_something_is_off(changed, yields):
    case = changed(lambda change: decoder(change, yields=yields))
    same, refactored, asked = case.result(False), case.result("refactor"), case.result("refactor", "--deep")
    assert [(each["status"], each["checks"]) for each in (same, refactored, asked)] == [
        ("pass", SHALLOW),
        ("pass", SHALLOW),
        ("pass", DEEP),
    ]
    assert refactored["sees"] == asked["sees"] < 1e-4
    assert verdict(case.result("gain"))[:2] == ("fail", "model")
    assert case.result("cast")["checks"] == DEEP


@pytest.mark.parametrize("mask", [-torch.inf, -1e4, torch.finfo(torch.float32).min])
def test_a_kernel_that_is_once_wrong_in_a_losing_score_fails(changed, mask):
    case = changed(lambda change: decoder(change, mask=mask))
    assert case.result("refactor")["checks"] == SHALLOW
    result = case.result("kernel")
    assert (result["status"], result["operator"]) == ("fail", "gm_due.head")


def sampler(change, rate=0.05):
    layer = gm.seeded(nn.Linear(32, 32))

    @torch.no_grad()
    def sample(x):
        for step in range(8):
            score = in_halves(layer, x) if change == "refactor" else layer(x)
            score = faintly_cast(score) if change == "cast" and step == 6 else score
            yield (x := x + rate * score.sin() * (1.001 if change == "gain" and step == 6 else 1))

    return sample, gm.randn(16, 32)


def test_nor_does_a_run_that_trains_nothing(changed):
    case = changed(sampler)
    refactored, scaled = case.result("refactor"), case.result("gain")
    assert (refactored["status"], refactored["checks"]) == ("pass", SHALLOW)
    assert (*verdict(scaled)[:2], scaled["step"]) == ("fail", "model", 6)


def test_a_run_that_amplifies_its_errors_gets_the_deep_checks(changed):
    result = changed(lambda change: sampler(change, rate=2)).result("refactor")
    assert (result["status"], result["checks"]) == ("pass", DEEP)


def test_so_does_training(changed):
    def build(is_refactored):
        layer = gm.seeded(nn.Linear(32, 32))

        def train(x):
            optimizer = torch.optim.SGD(layer.parameters(), 0.1)
            for _ in range(3):
                loss = (in_halves(layer, x) if is_refactored else layer(x)).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                yield loss

        return train, gm.randn(16, 32)

    result = changed(build).result()
    assert (result["status"], result["checks"]) == ("pass", DEEP)


def test_a_rough_model_is_known_by_its_digest_and_else_checked_deeply(changed):
    def build(is_refactored):
        layer = gm.seeded(nn.Linear(32, 32))
        return lambda x: ((in_halves(layer, x) if is_refactored else layer(x)) + 512 - 512).argmax(-1), gm.randn(16, 32)

    case = changed(build)
    assert [case.result(each)["checks"] for each in (False, True)] == [SHALLOW, DEEP]


def test_a_blunt_output_is_settled_by_a_sharp_reference(changed):
    def build(change):
        layer, sizes = gm.seeded(nn.Linear(32, 32)), torch.logspace(0, -3, 32)
        sizes[-1] *= 1.0005 if change == "gain" else 1
        return lambda x: (in_halves(layer, x) if change else layer(x)) * sizes, gm.randn(64, 32)

    case = changed(build)
    assert case.result("gain", "--no-deep")["status"] == "pass"
    assert verdict(case.result("gain"))[:2] == ("fail", "model")
    refactored = case.result("refactor")
    assert (refactored["checks"], refactored["sees"] < 1e-4) == (SHALLOW, True)


def test_an_image_is_not_since_its_levels_are_rounded(changed):
    image = pytest.importorskip("PIL.Image")

    def build(gain):
        layer = gm.seeded(nn.Linear(8, 8))
        return lambda x: image.fromarray((layer(x).sigmoid() * 255 * (gain or 1)).byte().numpy()), gm.randn(8, 8)

    assert verdict(changed(build).result(1.00005))[:2] == ("fail", "model")

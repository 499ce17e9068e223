"""The scores behind labels, text and masks."""

import pytest
import torch
from deep_cases import verdict
from torch import nn

import gm

RESULTS = {
    "text beside a number": lambda y, x: {"text": str(y.argmax(-1).tolist()), "temperature": 0.7},
    "a label beside a number": lambda y, x: {"label": y[0].argmax().item(), "temperature": 0.7},
    "a list beside a tensor": lambda y, x: {"ids": y.argmax(-1).tolist(), "other": x * 2},
    "NumPy's labels beside a tensor": lambda y, x: {"labels": y.numpy().argmax(-1), "other": x * 2},
}


def case_of(result, *, yields=False):
    def build(change):
        layer = gm.seeded(nn.Linear(16, 40))

        @torch.no_grad()
        def run(x):
            y = layer(x) * (1.001 if change == "gain" else 1)
            if change == "logs":
                assert (y.abs() < 100).all() and y.mean().item() < 100
            return result(y, x)

        def steps(x):
            yield from (run(x + step) for step in range(3))

        return steps if yields else run, gm.randn(8, 16)

    return build


@pytest.mark.parametrize("yields", [False, True])
@pytest.mark.parametrize("name", RESULTS)
def test_their_scores_are_checked_and_logs_are_not(changed, name, yields):
    case = changed(case_of(RESULTS[name], yields=yields))
    assert verdict(case.result("gain"))[:2] == ("fail", "model")
    assert case.result("logs")["status"] == "pass"


def test_a_count_beside_tensors_leaves_numpy_free(changed):
    def build(looks_twice):
        return case_of(lambda y, x: [y.numpy(), looks_twice and x.numpy()] and {"y": y, "step": 3})(False)

    assert changed(build).result(True, "--deep")["status"] == "pass"


def test_a_late_cast_shows_in_a_run_whose_picked_rows_stay_equal(changed):
    def build(casts):
        layer, table = gm.seeded(nn.Linear(16, 40)), gm.randn(40, 16)

        def steps(x):
            for step in range(8):
                scores = layer(x).half().float() if casts and step > 3 else layer(x)
                yield (x := table[scores.argmax(-1)])

        return steps, gm.randn(4, 16)

    result = changed(build).result(True, "--deep")
    assert (*verdict(result)[:2], result["step"]) == ("fail", "precision", 4)


def test_an_error_in_a_run_is_shown_without_gms_own_signal(changed):
    def steps(x):
        yield x.reshape(3)

    case = changed(lambda _: (steps, gm.randn(4)), records=False)
    done = case.project.gm("regenerate", "--json")
    assert "is invalid for input of size 4" in done.out and "During handling" not in done.out


def labeller(choose, change=lambda y: y, classes=40):
    def build(is_changed):
        layer = gm.seeded(nn.Linear(16, classes))
        return lambda x: choose(change(layer(x)) if is_changed else layer(x), is_changed), gm.randn(64, 16)

    return build


def lower_a_loser(y):
    return y - 0.01 * (torch.arange(y.numel(), device=y.device).view_as(y) == y.shape[-1] + 1)


CHOICES = {
    "argmax": lambda y: y.argmax(-1),
    "topk": lambda y: y.topk(3).indices[:, 0],
    "max": lambda y: y.max(-1).indices,
    "argsort": lambda y: y.argsort(-1, descending=True)[:, 0],
    "NumPy": lambda y: torch.from_numpy(y.numpy().argmax(-1)),
    "by row": lambda y: torch.stack([row.argmax() for row in y]),
    "in chunks": lambda y: torch.cat([part.argmax(-1) for part in y.split(27)]),
    "equal": lambda y: (y == y.amax(-1, keepdim=True)).nonzero()[:, 1],
    "twice": lambda y: torch.maximum(y.argmax(-1), y.topk(1).indices[:, 0]),
}


@pytest.mark.parametrize("classes", [10, 5_000])
@pytest.mark.parametrize("beside", [False, True])
def test_it_does_not_matter_what_picks_the_labels(changed, classes, beside):
    def build(name):
        layer, choose = gm.seeded(nn.Linear(16, classes)), CHOICES[name or "argmax"]
        return lambda x: [choose(y := layer(x)), *[y[:, :4]] * beside], gm.randn(64, 16)

    case = changed(build)
    for name in CHOICES:
        result = case.result(name, "--deep")
        assert (name, result["status"], result["warnings"]) == (name, "pass", [])


@pytest.mark.parametrize("classes", [10, 5_000])
@pytest.mark.parametrize("name", ["argmax", "topk", "NumPy"])
def test_a_change_of_one_losing_score_fails(changed, name, classes):
    case = changed(labeller(lambda y, _: CHOICES[name](y), lower_a_loser, classes))
    assert case.result(True, "--no-deep")["status"] == "pass"
    assert verdict(case.result()) == ("fail", "model", "(scores)")


def test_sees_holds_for_a_single_class_among_many(changed):
    def build(gain):
        layer, gains = gm.seeded(nn.Linear(16, 5_000)), torch.ones(5_000)
        gains[77] += gain
        return lambda x: (layer(x) * gains).argmax(-1), gm.randn(64, 16)

    case = changed(build)
    sees = case.result(False)["sees"]
    assert sees < 1e-3 and case.result(sees)["status"] == "fail"


def test_so_do_the_odds_of_tokens_that_are_not_drawn(changed):
    def build(change):
        layer = gm.seeded(nn.Linear(16, 40))

        def sample(x, generator):
            rare, rest = layer(x).split([2, 38], -1)
            y = torch.cat([(rare.flip(-1) if change == "swap" else rare) - 8, rest], -1)
            return torch.multinomial(y.exp() if change == "unscaled" else y.softmax(-1), 1, generator=generator)

        return sample, (gm.randn(8, 16), torch.Generator().manual_seed(0))

    case = changed(build)
    assert case.result("swap", "--no-deep")["status"] == "pass"
    assert verdict(case.result("swap")) == ("fail", "model", "(scores)")
    assert case.result("unscaled")["status"] == "pass"


def test_scores_count_on_either_side_of_a_comparison(changed):
    case = changed(labeller(lambda y, _: torch.full_like(y, 0.1) < y, lambda y: y * 1.00005, 4))
    assert verdict(case.result()) == ("fail", "model", "(scores)")


def test_so_does_the_threshold(changed):
    ways = {False: lambda y: y > 0.1, "moved": lambda y: y > 0.10001, "subtracted": lambda y: y - 0.1 > 0}

    def build(change):
        layer = gm.seeded(nn.Linear(16, 4))
        return lambda x: ways[change](layer(x)), gm.randn(8, 16)

    case = changed(build)
    assert (case.result("moved", "--no-deep")["status"], case.result("subtracted")["status"]) == ("pass", "pass")
    assert verdict(case.result("moved")) == ("fail", "model", "(scores)")


def two_heads(change):
    first, second = gm.seeded(nn.ModuleList([nn.Linear(16, 6), nn.Linear(16, 6)]))
    first.bias.data[:2] -= 9  # these never win

    def swapped(y):
        return y[:, [1, 0, 2, 3, 4, 5]]

    ways = {
        False: lambda x: [first(x).argmax(1), second(x).argmax(1)],
        "lines": lambda x: [second(x).argmax(1), first(x).argmax(1)][::-1],
        "transposed": lambda x: [head(x).T.contiguous().argmax(0) for head in (first, second)],
        "by row": lambda x: list(torch.stack([torch.stack([first(r).argmax(), second(r).argmax()]) for r in x], 1)),
        "softmax": lambda x: [first(x).softmax(1).argmax(1), (-second(x)).argmin(1)],
        "lines and a gain": lambda x: [second(x).argmax(1), (first(x) * 1.001).argmax(1)][::-1],
        "classes": lambda x: [swapped(first(x)).argmax(1), second(x).argmax(1)],
        "lines and classes": lambda x: [second(x).argmax(1), swapped(first(x)).argmax(1)][::-1],
    }
    way = ways[change]
    return lambda x: way(x) if first and second else None, gm.randn(12, 16)


def test_the_same_scores_in_another_order_or_scale_pass_with_a_warning(changed):
    case = changed(two_heads)
    for change in ("lines", "transposed", "by row", "softmax"):
        result = case.result(change)
        assert (change, result["status"], len(result["warnings"]), result["sees"]) == (change, "pass", 1, None)
    for change in ("lines and a gain", "classes", "lines and classes"):
        assert case.result(change, "--no-deep")["status"] == "pass"
        assert (change, *verdict(case.result(change))[:2]) == (change, "fail", "model")


@pytest.mark.parametrize("outside", [False, True])
def test_printing_changes_no_scores(changed, outside):
    def choose(y, prints):
        if prints:
            print(y, f"{y.softmax(-1)}", "" if outside else y.softmax(-1).amax(-1).tolist())
        return y.numpy().argmax(-1).tolist() if outside else y.argmax(-1).tolist()

    result = changed(labeller(choose)).result()
    assert (result["status"], result["warnings"], result["sees"] is None) == ("pass", [], outside)


@pytest.mark.parametrize("yields", [False, True])
def test_an_assert_on_rounding_noise_is_no_loss_of_accuracy(changed, yields):
    def build(asserts):
        layer = gm.seeded(nn.Linear(16, 40))

        @torch.no_grad()
        def run(x):
            total = (y := layer(x)).softmax(-1).sum(-1)
            if asserts:
                assert ((total - 1).abs() < 1e-3).all()
                torch.testing.assert_close(total, torch.ones_like(total))
            return y

        return (lambda x: (run(x + step) for step in range(2))) if yields else run, gm.randn(64, 16)

    assert changed(build).result(True, "--deep")["status"] == "pass"


def test_other_scores_are_not_excused_together_with_other_labels(changed):
    def build(saturates):
        layer = gm.seeded(nn.Linear(16, 300))
        return lambda x: ((layer(x) * 8).sigmoid() if saturates else layer(x) * 8).argmax(1), gm.randn(100, 16)

    assert verdict(changed(build).result()) == ("fail", "model", "(scores)")


def test_many_classes_are_no_reason_to_warn(changed):
    def build(_):
        layer, copy = gm.seeded(nn.Linear(16, 8_000)), nn.Linear(16, 8_000)
        copy.load_state_dict(layer.state_dict())
        return lambda x: (11 * layer(x) - 10 * copy(x)).argmax(-1), gm.randn(256, 16)  # it amplifies last bits

    (result,) = changed(build).recorded
    assert result["sees"] > 1e-3 and not result["warnings"]


def test_a_blunt_check_claims_no_sensitivity_for_labels_that_numpy_picks(changed):
    def build(_):
        layer, copy = gm.seeded(nn.Linear(16, 40)), nn.Linear(16, 40)
        copy.load_state_dict(layer.state_dict())
        return lambda x: (501 * layer(x) - 500 * copy(x)).numpy().argmax(-1), gm.randn(8, 16)

    (result,) = changed(build).recorded
    assert result["sees"] is None and "blunt" in result["warnings"][0].lower()

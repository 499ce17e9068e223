import pytest
import torch
from measured import Recorded, Values, linear

import gm
from gm.errors import Refusal

WEIGHT, X, DRIFTED = linear()
SHUFFLE = torch.arange(32).flip(0)


def detections(y, count=32):
    corner = y[:, :2] * 40 + 150
    found = {
        "boxes": torch.cat([corner, corner + 30 + 5 * y[:, 2:4].abs()], 1),
        "scores": y[:, 4].sigmoid(),
        "labels": torch.arange(len(y)) % 5,
        "masks": y[:, 8:24].view(-1, 1, 4, 4).sigmoid(),
    }
    return {name: rows[:count] for name, rows in found.items()}


@pytest.fixture(scope="module")
def detector():
    return Recorded(lambda x: [detections(x @ WEIGHT)], X, also=("bf16",))


@pytest.mark.slow
def test_detections_match_in_any_order(detector):
    assert detector.record.outputs[0].comparator.kind == "detections"
    assert detector.passes([{name: rows[SHUFFLE] for name, rows in detections(DRIFTED).items()}])


@pytest.mark.parametrize(
    ("field", "amount", "text"),
    [
        ("boxes", 1, "off by 1 in its box"),
        ("labels", 1, "has label"),
        ("scores", 0.01, "0.01 in its score"),
        ("masks", 0.01, "1 of 32 matched"),
    ],
)
@pytest.mark.parametrize("row", [3, int((X @ WEIGHT)[:, 4].argmin())], ids=["any", "lowest score"])
def test_one_changed_detection_fails(detector, field, amount, text, row):
    found = detections(X @ WEIGHT)
    found[field][row] += amount
    (difference,) = detector.failures([found])
    assert difference.kind == "rows" and text in difference.detail


@pytest.mark.parametrize("count", [0, 31])
def test_another_number_of_detections_is_a_comparison(detector, count):
    (difference,) = detector.failures([detections(X @ WEIGHT, count)])
    assert (difference.kind, difference.count) == ("rows", 32 - count)


def test_some_rows_may_stay_unmatched_only_at_a_coarse_precision(detector):
    assert detector.passes([detections(X @ WEIGHT, 30)], "bf16")
    assert not detector.passes([detections(X @ WEIGHT, 10)], "bf16")


def test_no_detections_are_vacuous():
    with pytest.raises(Refusal, match="empty"):
        Recorded(lambda x: detections(x @ WEIGHT, 0), X)


@pytest.mark.parametrize("rows", [32, 5_000])
@pytest.mark.parametrize("columns", [1, 3])
def test_unordered(rows, columns):
    weight, x, drifted = linear(rows, 32, columns)
    golden = Recorded(lambda x: x @ weight, x, compare=gm.Unordered())
    assert golden.passes(drifted.flip(0))
    drifted[5] = drifted[6]
    assert not golden.passes(drifted.flip(0))


def test_unordered_keeps_the_rows_of_several_tensors_together():
    golden = Values({"y": X, "id": torch.arange(32)}, compare=gm.Unordered())
    assert golden.passes({"y": X[SHUFFLE], "id": SHUFFLE})
    assert not golden.passes({"y": X[SHUFFLE], "id": torch.arange(32)})


def tied(y):
    """Classes 0 and 1 tie for the first place in every row."""
    return torch.cat([y[:, :1] + 10, y[:, :1] + 10, y[:, 2:]], 1)


def test_an_argmax_may_differ_only_at_a_tie():
    golden = Recorded(
        lambda x: {"scores": tied(x @ WEIGHT), "class": tied(x @ WEIGHT).argmax(1)},
        X,
        compare={"class": gm.Choices("scores")},
    )
    assert [output.path for output in golden.record.outputs] == ["class"]
    assert golden.passes({"scores": tied(DRIFTED), "class": torch.ones(32, dtype=torch.long)})
    (wrong,) = golden.failures({"scores": tied(DRIFTED), "class": torch.full((32,), 2)})
    assert wrong.kind == "choice" and "chose 2" in wrong.detail
    assert [found.path for found in golden.failures(golden.value | {"scores": tied(DRIFTED) * 1.001})] == ["scores"]


def test_a_top_k_may_swap_ties_but_not_repeat_them():
    golden = Recorded(lambda x: (tied(x @ WEIGHT).topk(3).indices, tied(x @ WEIGHT)), X, compare=gm.Choices("1"))
    picks, scores = golden.value
    assert golden.passes((picks[:, [1, 0, 2]], scores))
    assert not golden.passes((picks[:, [0, 2, 1]], scores))
    assert not golden.passes((picks[:, [0, 0, 2]], scores))


@pytest.mark.parametrize("vocabulary", [64, 5_000])
def test_a_generated_sequence_is_compared_up_to_its_first_tie(vocabulary):
    steps = [gm.randn(2, vocabulary, seed=step) for step in range(4)]
    steps[1] = tied(steps[1])
    prompt = torch.tensor([[7, 8], [9, 9]])

    def generated(scores, *changes):
        tokens = torch.cat([prompt, torch.stack([step.argmax(1) for step in scores], 1)], 1)
        for index, token in changes:
            tokens[index] = token
        return {"sequences": tokens, "scores": tuple(scores)}

    golden = Values(generated(steps), compare={"sequences": gm.Choices("scores")})
    other_tie = 1 - golden.value["sequences"][:, 3]
    assert golden.passes(generated([*steps[:2], -steps[2]], ((slice(None), 3), other_tie)))
    assert not golden.passes(generated([*steps[:2], -steps[2], steps[3]], ((0, 3), other_tie[0])))
    assert not golden.passes(generated(steps, ((0, 2), steps[0][0].argmin())))
    assert not golden.passes(generated(steps, ((0, 0), 1)))
    assert not golden.passes(generated(steps[:3]))


def test_choices_that_do_not_fit_their_scores_are_explained():
    with pytest.raises(gm.GmError, match="output_scores=True"):
        Values(torch.arange(3), compare=gm.Choices("scores"))
    with pytest.raises(gm.GmError, match="do not fit"):
        Values((torch.arange(3), X), compare=gm.Choices("1"))


def test_a_sketch_is_small_and_sees_one_changed_element():
    weight, x, drifted = linear(1_000, 32, 1_000)
    golden = Recorded(lambda x: x @ weight, x, compare=gm.Sketch())
    assert sum(t.numel() for name, t in golden.golden.tensors.items() if name.startswith("out/")) < 4_000
    assert golden.passes(drifted)
    assert golden.failures(drifted.view(500, 2_000))[0].kind == "structure"
    assert not golden.passes(drifted * 1.001)
    for value in (drifted[123, 456] + 0.05, float("nan")):
        drifted[123, 456] = value
        assert not golden.passes(drifted)


def test_a_sketch_of_integers_is_exact():
    labels = torch.arange(100_000) % 7
    golden = Values(labels, compare=gm.Sketch())
    assert golden.passes(labels)
    assert not golden.passes(labels.index_fill(0, torch.tensor([54_321]), 9))


class UpToSign:
    def distance(self, actual, expected):
        return float((actual["vectors"].abs() - expected["vectors"].abs()).abs().max())


def test_a_users_own_comparator_gets_a_measured_limit():
    assert isinstance(UpToSign(), gm.Metric)
    for golden in (
        Recorded(lambda x: {"vectors": x @ WEIGHT}, X, compare=UpToSign()),
        Values({"vectors": X @ WEIGHT}, compare=UpToSign()),
    ):
        assert golden.passes({"vectors": -DRIFTED})
        assert "UpToSign distance" in golden.failures({"vectors": DRIFTED * 1.005})[0].detail


@pytest.mark.slow
def test_a_users_own_comparator_through_the_store(project):
    case = """
    class UpToSign:
        def distance(self, actual, expected):
            return float((actual.abs() - expected.abs()).abs().max())

    @gm.case(compare=UpToSign())
    def signs():
        return lambda x: x.exp() * {}, gm.randn(9)
    """
    project.cases(case.format(1))
    project.record()
    project.cases(case.format(-1))
    project.gm("verify").expect(0)
    with project.entered():
        found = gm.lookup("signs")
        found.assert_close(-found.expected)
    project.cases(case.format(2))
    project.gm("verify").expect(1)
    assert project.gm("accept", "--json").expect(1).result["needs"] == "reason"
    project.gm("accept", "-m", "doubled").expect(0)
    project.gm("verify").expect(0)


def test_a_metric_that_needs_probabilities_gets_a_real_limit():
    class KL:
        def distance(self, actual, expected):
            return float((expected * (expected.log() - actual.log())).sum(-1).abs().max())

    recorded = Recorded(lambda x: (6 * x).softmax(-1), X, compare=KL())
    assert recorded.passes(recorded.value) and not recorded.passes((6.06 * X).softmax(-1))
    with pytest.raises(Refusal, match="KL.distance gives nan"):
        Recorded(torch.sin, X, compare=KL())


def test_a_sketch_tells_nan_from_infinity():
    def with_one(value):
        return X.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(value))

    recorded = Values(with_one(-torch.inf), compare=gm.Sketch(), allow="nonfinite")
    assert [recorded.passes(with_one(each)) for each in (-torch.inf, torch.inf, torch.nan)] == [True, False, False]


def test_an_additive_mask_does_not_widen_the_limit_of_its_zeros():
    recorded = Values(mask := torch.full((8, 8), -1e9).triu(1))
    assert recorded.passes(mask) and not recorded.passes(mask - 1e4)


def test_a_masked_output_of_zeros_is_recorded_beside_another():
    inputs = X, torch.arange(len(X)) < 20
    recorded = Recorded(lambda x, _: {"a": x.sin(), "z": x * 0}, inputs, compare=gm.Masked(by=1))
    assert recorded.warnings[0].startswith("z: zero")


class Cosine:
    def distance(self, actual, expected):
        return float((1 - torch.cosine_similarity(actual, expected, -1)).abs().max())


@pytest.mark.parametrize("seed", range(4))
def test_a_metric_is_allowed_its_own_rounding(seed):
    x = gm.randn(1, 256, seed=seed)
    recorded = Values(x.sin(), compare=Cosine())
    assert all(recorded.passes(factor * x.sin()) for factor in (0.7, 3, 5, 11))
    assert not recorded.passes((1.01 * x).sin())
    gm.assert_same(lambda x: 3 * x.sin(), torch.sin, x, compare=Cosine())


def test_a_metric_cannot_broadcast_a_new_axis_away():
    (found,) = Values(X, compare=Cosine()).failures(X.expand(3, -1, -1))
    assert found.kind == "structure"

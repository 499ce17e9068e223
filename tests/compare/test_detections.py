"""What excuses a row of a detector, and what does not."""

import pytest
import torch
from calibrated import Calibrated
from measured import Recorded, Values

import gm
from gm.compare.outputs import split
from gm.compare.sharpness import sees
from gm.result import UNBOUNDED


def table(rows=8, **extra):
    corner = gm.rand(rows, 2, seed=0) * 20 + torch.arange(rows)[:, None] * 60
    boxes = torch.cat([corner, corner + 30], 1)
    return {"boxes": boxes, "scores": torch.linspace(0.9, 0.2, rows), "labels": torch.arange(rows), **extra}


def changed(found, row, **fields):
    found = {name: rows.clone() for name, rows in found.items()}
    for name, value in fields.items():
        found[name][row] = torch.as_tensor(value)
    return found


ELSEWHERE = [900.0, 900.0, 950.0, 950.0]
TIED = changed(table(), 7, scores=table()["scores"][6])


def test_the_last_row_is_not_excused_without_a_tie():
    assert not Calibrated(table()).passes(changed(table(), 7, boxes=ELSEWHERE, labels=77))


@pytest.mark.parametrize("row", [6, 7])
def test_a_row_that_is_tied_for_the_last_place_may_be_another_object(row):
    other = changed(TIED, row, boxes=ELSEWHERE, labels=77)
    assert Calibrated(TIED).passes(other)
    assert not Calibrated(TIED, exact_rows=True).passes(other)
    assert not Calibrated(TIED).passes(changed(other, row, scores=0.1))


def test_a_tie_excuses_no_other_row_no_new_label_and_no_repeat():
    golden = Calibrated(TIED)
    assert not golden.passes(changed(TIED, 5, boxes=ELSEWHERE))
    assert not golden.passes(changed(TIED, 7, labels=77))
    assert not golden.passes(changed(TIED, 7, boxes=TIED["boxes"][6], labels=6))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3,), (17, 3), (1, 28, 28), (1, 500, 500)], ids=str)
def test_an_extra_field_gets_no_allowance_when_its_box_crosses_a_pixel(shape):
    found = changed(table(extra=gm.rand(8, *shape, seed=0)), 0, boxes=[10.0, 10.0, 40.0, 40.0])
    golden, moved = Calibrated(found), found | {"boxes": found["boxes"] * (1 - 2e-7)}
    assert golden.passes(moved)
    (difference,) = golden.failures(changed(moved, 0, extra=found["extra"][0].roll(1, -1)))
    assert difference.path == "extra" and "1 of 8 matched" in difference.detail


def test_an_extra_field_of_integers_is_exact():
    found = table(track=torch.arange(8))
    assert Values(found).passes({name: rows.flip(0) for name, rows in found.items()})
    assert not Values(found).passes(changed(found, 2, track=9))


def pasted(boxes, seed=0):
    paste = pytest.importorskip("torchvision.models.detection.roi_heads").paste_masks_in_image
    logits = torch.nn.functional.interpolate(gm.randn(len(boxes), 1, 5, 5, seed=seed), 28, mode="bicubic")
    masks = paste((3 * logits + 1).sigmoid(), boxes, (128, 128))
    return {
        "boxes": boxes,
        "scores": torch.full((len(boxes),), 0.9),
        "labels": torch.arange(len(boxes)),
        "masks": masks,
    }


def at_a_crossing(side, edge, seed=0):
    """Two results whose boxes differ by rounding, which takes an edge of the widened box across a whole pixel."""
    box = torch.tensor([[20.3, 20.4, 20.3 + side, 20.4 + side]], dtype=torch.float64)
    widened = box[0, edge] + side / 28 * (1 if edge > 1 else -1)
    box[0, edge % 2 :: 2] += widened.round() - widened
    before, after = (pasted((box + step).float(), seed) for step in (-1e-5, 1e-5))
    assert not torch.equal(before["masks"], after["masks"])
    return before, after


@pytest.mark.parametrize("side", [2, 5, 9, 20, 80])
@pytest.mark.parametrize("edge", range(4))
def test_a_pasted_mask_may_shift_where_its_box_crosses_a_pixel(side, edge):
    for seed in range(5):
        before, after = at_a_crossing(side, edge, seed)
        assert Calibrated(before).passes(after)
        assert Calibrated(before, exact_rows=True, local=True).passes(after)


@pytest.mark.parametrize(
    "fault",
    [torch.zeros_like, lambda m: m * 0.9, lambda m: m.roll(4, -1), lambda m: m.mT, lambda m: m + 0.01, lambda m: m / 0],
    ids=["gone", "fainter", "far", "transposed", "outside", "NaN"],
)
def test_a_crossing_excuses_no_more_than_a_shift(fault):
    before, after = at_a_crossing(80, 0)
    assert not Calibrated(before, [after]).passes(after | {"masks": fault(after["masks"])})


def test_a_mask_may_not_shift_where_no_edge_crosses():
    found = pasted(torch.tensor([[20.3, 20.3, 70.3, 70.3]]))
    moved = found | {"boxes": found["boxes"] * (1 + 2e-7), "masks": found["masks"].roll(1, -1)}
    assert not Calibrated(found).passes(moved)


@pytest.mark.parametrize("jitter", [0.1, 1.0, 2.5])
def test_a_tie_in_nms_does_not_widen_the_bounds(jitter):
    nms = pytest.importorskip("torchvision.ops").nms
    clusters = table()["boxes"].repeat_interleave(3, 0) + jitter * gm.rand(24, 4, seed=3)

    def detect(boxes, scores):
        keep = nms(boxes, scores, 0.5)
        return {"boxes": boxes[keep], "scores": scores[keep], "labels": torch.ones_like(keep)}

    scores = table()["scores"].repeat_interleave(3)
    golden = Recorded(detect, (clusters, scores))
    assert golden.record.outputs[0].limits["fp32"].bounds["boxes"].atol < 0.01
    (shifted,) = golden.failures(golden.value | {"boxes": golden.value["boxes"] + 0.5})
    assert "same amount" in shifted.detail
    assert all("tie" in found.detail for found in golden.failures(detect(clusters.flip(0), scores.flip(0))))


def test_tipped_samples_give_a_share_of_rows_and_no_bound():
    tipped = changed(table(), 2, boxes=table()["boxes"][2] + 0.005)
    golden = Calibrated(table(), tipped=[tipped])
    assert golden.limit.bounds == Calibrated(table()).limit.bounds
    assert golden.passes(tipped) and not Calibrated(table(), tipped=[tipped], exact_rows=True).passes(tipped)


def test_free_rows_and_ties_make_a_detector_blunt():
    def seen(golden):
        return sees(golden.golden, "fp32", split(golden.value, golden.options.rules))["output"]

    assert seen(Calibrated(table())) < 1e-4 and seen(Calibrated(TIED, exact_rows=True)) < 1e-4
    assert seen(Calibrated(TIED)) == UNBOUNDED
    assert seen(Calibrated(table(), tipped=[changed(table(), 2, boxes=ELSEWHERE)])) == UNBOUNDED

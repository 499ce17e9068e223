"""Of a large vocabulary, gm.Choices keeps the highest scores and the classes that hold them."""

import math

import pytest
import torch
from calibrated import Calibrated
from measured import Values

import gm

COMPARE = {"ids": gm.Choices("logits")}
LOGITS = gm.randn(3, 5_000, seed=0)
KEPT = 257


def chosen(logits):
    return {"ids": logits.argmax(-1), "logits": logits}


def traded(logits, first, second):
    """The classes at two ranks of the last row trade their scores."""
    logits, classes = logits.clone(), logits[-1].argsort(descending=True)[[first, second]]
    logits[-1, classes] = logits[-1, classes.flip(0)]
    return logits


@pytest.mark.parametrize("ranks", [(1, 2), (5, 200), (100, 4_000)])
@pytest.mark.parametrize("local", [False, True])
def test_other_classes_with_the_same_scores_fail(ranks, local):
    golden = Calibrated(chosen(LOGITS), compare=COMPARE, local=local)
    (difference,) = golden.failures(chosen(traded(LOGITS, *ranks)))
    assert difference.path == "logits" and "row 2: the score of class" in difference.detail


@pytest.mark.parametrize("rank", [7, KEPT - 1], ids=["among the kept", "at the cut-off"])
def test_near_equal_scores_may_trade_places(rank):
    logits, order = LOGITS.clone(), LOGITS[-1].argsort(descending=True)
    logits[-1, order[rank + 1]] = logits[-1, order[rank]] - 1e-6
    assert Calibrated(chosen(logits), compare=COMPARE).passes(chosen(traded(logits, rank, rank + 1)))


def test_noise_that_reorders_most_of_the_kept_classes_passes():
    noisy = [chosen(LOGITS + 0.02 * gm.randn(3, 5_000, seed=seed)) for seed in range(1, 9)]
    golden = Calibrated(chosen(LOGITS), noisy[:3], compare=COMPARE, rounds_itself=True)
    assert all(golden.passes(other) for other in noisy)
    assert not golden.passes(chosen(traded(LOGITS, 3, 4_000)))


def test_classes_that_are_ruled_out_may_come_in_any_order():
    few = LOGITS.masked_fill(LOGITS < 2.5, -math.inf)
    golden = Values(chosen(few), compare=COMPARE)
    assert golden.passes(chosen(few * (1 + 1e-6)))
    assert not golden.passes(chosen(traded(few, 3, 4_000)))


def test_the_classes_of_generated_steps_are_checked():
    def generated(*steps):
        return {"ids": torch.stack([step.argmax(1) for step in steps], 1), "logits": steps}

    golden = Values(generated(LOGITS, -LOGITS), compare=COMPARE)
    (difference,) = golden.failures(generated(LOGITS, traded(-LOGITS, 2, 3_000)))
    assert "row 2, step 1" in difference.detail


@pytest.mark.parametrize("classes", [10, 5_000])
def test_a_tie_excuses_only_a_pick_that_the_new_scores_make(classes):
    def tied(gap):
        logits = LOGITS[:, :classes].clone()
        logits[-1, :2] = torch.tensor([6 + gap, 6])
        return logits

    golden = Values(chosen(tied(5e-6)), compare=COMPARE)
    assert golden.passes(chosen(tied(-5e-6)))
    (difference,) = golden.failures(chosen(tied(-5e-6)) | {"logits": tied(5e-6)})
    assert "chose 1, expected 0, and no tie explains that: its own scores rank it 2, not 1" in difference.detail

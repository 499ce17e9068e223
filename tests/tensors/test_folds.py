import pytest
import torch

import gm
from gm.tensors import folds
from gm.tensors.folds import WIDTH, Fold, joined


def fold_of(*parts):
    return joined(map(Fold.of, parts))


@pytest.mark.parametrize("size", [1, 7, WIDTH, WIDTH + 1, 2 * WIDTH, 3_333])
def test_it_does_not_matter_where_a_row_is_cut(size):
    row = gm.randn(10_000).double()
    (whole,), (cut,) = fold_of(row), fold_of(*row.split(size))
    assert whole.length == cut.length == 10_000
    torch.testing.assert_close(cut.sums, whole.sums, rtol=0, atol=1e-13)


def test_a_short_row_is_its_own_fold():
    (fold,) = fold_of(torch.tensor([1.0, 2]), torch.tensor([[3.0]]), torch.zeros(0))
    assert (fold.length, fold.sums.tolist()) == (3, [1, 2, 3])


@pytest.mark.parametrize("mask", [-torch.inf, -1e4, torch.finfo(torch.float32).min, torch.inf, 1e9, torch.nan])
@pytest.mark.parametrize("length", [100, 5_000])
def test_masks_count_as_zero(mask, length):
    row, where = gm.randn(length), torch.arange(length) % 7 == 0
    assert torch.equal(fold_of(row.masked_fill(where, mask))[0].sums, fold_of(row.masked_fill(where, 0))[0].sums)


def test_a_long_row_gets_more_folds(monkeypatch):
    monkeypatch.setattr(folds, "_LONGEST", 4_000)
    assert [each.length for each in fold_of(*gm.randn(5, 3_000))] == [6_000, 6_000, 3_000]

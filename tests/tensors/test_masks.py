"""Which low values are masks."""

import math

import pytest
import torch

import gm
from gm.judge.errors import error_of, fetched
from gm.tensors.masks import is_masked


@pytest.mark.parametrize(
    ("values", "masks"),
    [
        ([30.0, -2.0, -10_030.0, -2e4], [2, 3]),
        ([0.0, -1e9], [1]),
        ([-1e9, -math.inf], [0, 1]),
        ([-33_000.0, -21_000.0], []),
        ([0.0, -33_000.0, -21_000.0], []),
        ([5e4, -8e3, -6e4], []),
        ([-33_000.0, -21_000.0, -3e38, -math.inf], [2, 3]),
    ],
)
def test_a_mask_stands_apart_from_what_it_would_drown(values, masks):
    assert is_masked(torch.tensor(values)).nonzero()[:, 0].tolist() == masks


def test_an_error_counts_log_likelihoods_and_leaves_out_their_mask():
    exact = (-2e4 - gm.rand(64, seed=0).double() * 1e4).index_fill(0, torch.tensor([3]), -1e30)
    assert fetched([error_of((exact * 1.01).float().clamp(min=-1e9), exact)])[0].rms == pytest.approx(0.01, rel=1e-3)

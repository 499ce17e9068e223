"""The changes that `sees` speaks of."""

import itertools

import torch

from gm.compare.slices import slice_counts, slice_range
from gm.compare.weakest import SLICE_ELEMENTS


def with_one_slice_scaled(value, change):
    shape = torch.atleast_1d(value).shape
    for axis, count in enumerate(slice_counts(shape, SLICE_ELEMENTS)):
        for number, sign in itertools.product(range(count), (1, -1)):
            scaled = value.clone()
            scaled.view(shape).movedim(axis, 0)[slice_range(number, count, shape[axis])] *= 1 + sign * change
            yield scaled

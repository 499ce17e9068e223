"""Outputs that are tables: tensors that share their first dimension."""

from __future__ import annotations

import torch
from torch import Tensor

from gm.compare.comparators.base import Fields, field_path, structural, tensors_of
from gm.result import Difference


def row_count(fields: Fields) -> int:
    return next((len(tensor) for tensor in tensors_of(fields).values() if tensor.ndim), 0)


def is_table(fields: Fields) -> bool:
    rows = row_count(fields)
    return bool(fields) and all(isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) for leaf in fields.values())


def take_rows(fields: Fields, rows: Tensor) -> Fields:
    return {field: tensor[rows] for field, tensor in tensors_of(fields).items()}


def flat_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1) if len(tensor) else tensor.new_zeros(0, 1)


def row_maxima(tensor: Tensor) -> Tensor:
    flat = flat_rows(tensor)
    return flat.amax(1) if flat.shape[1] else flat.new_zeros(len(flat))


def other_row_shapes(path: str, actual: Fields, expected: Fields) -> list[Difference]:
    now, before = tensors_of(actual), tensors_of(expected)
    return [
        structural(field_path(path, field), f"has shape {list(now[field].shape)}, expected {list(tensor.shape)}")
        for field, tensor in before.items()
        if now[field].shape[1:] != tensor.shape[1:]
    ]


def assign(cost: Tensor) -> tuple[Tensor, Tensor]:
    """The one-to-one pairing of rows and columns with the least total cost."""
    if cost.numel() and len((best := cost.argmin(1)).unique()) == len(cost):  # as a rule, and SciPy takes 0.3 s to load
        return torch.arange(len(cost), device="cpu"), best

    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(cost.numpy())
    return torch.from_numpy(rows).long(), torch.from_numpy(columns).long()

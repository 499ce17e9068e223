"""Rows in any order."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from gm.compare.comparators.base import Comparator, Fields, tensors_of
from gm.compare.comparators.rows import assign, flat_rows, is_table, take_rows
from gm.schema import Node
from gm.tensors.kinds import is_inexact, widened
from gm.tensors.tree import Tree, fields_under

_DENSE_ROWS = 2_000  # the assignment of this many rows takes about a second at worst
_EXACT_WEIGHT = 1e3  # floats are scaled to at most 1, so rows pair up by their integers first


class Unordered(Comparator):
    """Compare the rows of a tensor, or of tensors that share their first dimension, in any order."""

    kind = "unordered"

    def takes(self, node: Node, tree: Tree) -> bool:
        return is_table({field: tree.leaves[path] for field, path in fields_under(node).items()})

    def lined_up(self, actual: Fields, expected: Fields) -> Fields:
        return _aligned(actual, expected)


def _aligned(actual: Fields, expected: Fields) -> Fields:
    """The rows of `actual` in the order of the expected ones that they are nearest to."""
    now, before = tensors_of(actual), tensors_of(expected)
    if {field: t.shape for field, t in now.items()} != {field: t.shape for field, t in before.items()}:
        return actual
    if any(tensor.numel() == 0 for tensor in before.values()):
        return actual
    points, targets = (
        torch.cat([_coordinates(side[field], tensor) for field, tensor in before.items()], 1) for side in (now, before)
    )
    return take_rows(actual, _pairing(points, targets))


def _coordinates(tensor: Tensor, expected: Tensor) -> Tensor:
    rows, model = (widened(flat_rows(side)) for side in (tensor, expected))
    if expected.is_complex():
        rows, model = (torch.view_as_real(side.to(torch.complex128)).flatten(1) for side in (rows, model))
    if not is_inexact(expected):
        return rows * _EXACT_WEIGHT
    scale = model.abs().nan_to_num(0.0, 0.0).amax(0)
    # A column that is only noise must not weigh as much as the others.
    return (rows / scale.clamp(min=1e-3 * float(scale.max()) or 1)).nan_to_num(3.0, 2.0, -2.0)


def _pairing(points: Tensor, targets: Tensor) -> Tensor:
    """For each target, its point."""
    order = torch.full((len(targets),), -1, device="cpu")
    if points.shape[1] == 1:
        order[targets[:, 0].argsort()] = points[:, 0].argsort()
        return order
    if len(targets) > _DENSE_ROWS:
        order = _mutual_neighbours(points, targets)
    free = torch.ones(len(points), dtype=torch.bool, device="cpu")
    free[order[order >= 0]] = False
    open_targets, open_points = (order < 0).nonzero()[:, 0], free.nonzero()[:, 0]
    if len(open_targets) > _DENSE_ROWS:  # many equal rows, or a real failure: sorting pairs the equal ones
        rows, columns = _lexical_order(targets[open_targets]), _lexical_order(points[open_points])
    else:
        distance = torch.cdist(targets[open_targets], points[open_points], compute_mode="donot_use_mm_for_euclid_dist")
        rows, columns = assign(distance.square())
    order[open_targets[rows]] = open_points[columns]
    return order


def _mutual_neighbours(points: Tensor, targets: Tensor) -> Tensor:
    from scipy.spatial import KDTree

    nearest_point = torch.from_numpy(KDTree(points.numpy()).query(targets.numpy())[1]).long()
    nearest_target = torch.from_numpy(KDTree(targets.numpy()).query(points.numpy())[1]).long()
    return torch.where(nearest_target[nearest_point] == torch.arange(len(targets), device="cpu"), nearest_point, -1)


def _lexical_order(rows: Tensor) -> Tensor:
    return torch.from_numpy(np.lexsort(rows.numpy().T[::-1])).long()

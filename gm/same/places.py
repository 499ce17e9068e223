"""Where two computations part, found by value.

A tensor is vouched for if it, or anything that is computed from it, also occurs on the other side. The answer is the
first that is not.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gm.limits import MODULE
from gm.result import Difference
from gm.run.blame import Unavailable
from gm.run.nudge import Nudge
from gm.run.settings import plain_attention
from gm.run.steps.progress import FirstSteps
from gm.run.trace.flow import Flow, Node
from gm.same.constants import Reference
from gm.same.side import Side
from gm.tensors.moments import gaps

_LEAST_NOISE = 1e-9  # of the averages: what float32's last bits do to those of 10,000 elements
_JUMP = 4  # noises: a folded norm, whose weights are rounded three times, reaches 2
_SCALED = 1e-6  # of the averages: some last bits of float32
_AHEAD = 8  # operators: a block adds its input to its result within so many of its last product
_NEIGHBOURS = 64  # by RMS: a tensor that is further off than so many others has no counterpart

_Setting = Callable[[], contextlib.AbstractContextManager[object]]


class Place(NamedTuple):
    node: Node
    agreed: Node | None  # the last before it that both sides have
    is_vouched_for: bool = False  # the other side has its values, and those of all before it


def parting(references: Sequence[Reference], differences: Sequence[Difference]) -> list[Place | None]:
    """The place on each side. The first is the one whose paths the differences have."""
    flows = [_flow(each, plain_attention) for each in references]
    found: list[Place | None] = []
    for reference, flow, other in zip(references, flows, reversed(flows), strict=True):
        ratios = _ratios(flow, other, _nudged(reference.side, flow, plain_attention))[0]
        roots = roots_of(flow, differences)
        if reference is not references[0] and len(roots) < len(differences) and differences[0].site.is_backward:
            roots = [at for at in flow.gradient_nodes.values() if ratios[at] > _JUMP]
        found.append(first_unvouched(flow.nodes, ratios, roots, others=other.nodes))
    return found


def losing(references: Sequence[Reference], differences: Sequence[Difference]) -> list[Place | None]:
    """Where the first side starts to round worse than the second, and the same values on the second."""
    flows = [_flow(each) for each in references]
    if not all(flow.nodes for flow in flows):
        return [None, None]
    errors = [_errors(each.side, flow) for each, flow in zip(references, flows, strict=True)]
    apart, partners = _ratios(flows[0], flows[1], _nudged(references[0].side, flows[0]))
    floor, nodes = references[0].side.unit, flows[0].nodes
    ratios = [
        error / max(errors[1][partner], floor) if gap <= _JUMP else math.inf
        for error, gap, partner in zip(errors[0], apart, partners, strict=True)
    ]
    roots = roots_of(flows[0], differences)
    levels, reached = _levels(nodes, ratios), ancestors(nodes, roots)
    cut = _cut([levels[at] for at in reached], MODULE.rms.margin)
    unvouched = [at for at in reached if levels[at] > cut] or roots
    if not unvouched:
        return [None, None]
    shown = next((at for at in unvouched if ratios[at] < math.inf), unvouched[-1])
    before = set(unvouched).intersection(ancestors(nodes, [shown]))
    at = min((at for at in before if nodes[at].operator and errors[0][at] >= errors[0][shown] / 2), default=shown)
    theirs = Place(flows[1].nodes[partners[shown]], None) if ratios[shown] < math.inf else None
    return [Place(nodes[at], _agreed(nodes, ratios, cut, at)), theirs]


def first_unvouched(
    nodes: Sequence[Node], ratios: Sequence[float], roots: Sequence[int], others: Sequence[Node] | None = None
) -> Place | None:
    """`ratios` say how far each node is from the other side, in noises. `roots` are the results that differ.

    Without `others`, a ratio is of the very tensor that the node should be, so one that is large is itself the place.
    """
    levels, reached = _levels(nodes, ratios), ancestors(nodes, roots)
    cut = _cut([levels[at] for at in reached], _JUMP)
    unvouched = [at for at in reached if levels[at] > cut and nodes[at].operator and nodes[at].moments]
    if not unvouched:
        last = next((at for at in reversed(reached) if nodes[at].operator), None)
        return None if last is None else Place(nodes[last], None, True)
    telling = [at for at in unvouched if _is_telling(nodes[at])]
    if others is None and (measured := [at for at in unvouched if ratios[at] < math.inf]):
        before = set(ancestors(nodes, measured[:1]))
        at = next((at for at in telling if at in before and nodes[at].module == nodes[measured[0]].module), measured[0])
    else:
        at = next(itertools.chain((at for at in telling if nodes[at].varies), telling, unvouched))
        read = (parent for each in unvouched[:_AHEAD] for parent in nodes[each].parents if parent < at)
        scaled = (each for each in read if ratios[each] > cut and _is_scaled(nodes[each], others or ()))
        at = min(scaled, default=at)  # a norm has undone its fault, and so vouched for it
        tables = ancestors(nodes, [parent for parent in nodes[at].parents if not nodes[parent].varies])
        at = min(set(tables).intersection(telling), default=at)
    return Place(nodes[at], _agreed(nodes, ratios, cut, at))


def _flow(reference: Reference, attention: _Setting = contextlib.nullcontext) -> Flow:
    flow = Flow(reference.side.runner)
    if reference.side.obstacle is None:
        with attention(), contextlib.suppress(Unavailable):
            reference.run([FirstSteps(1), flow])
    return flow


def _ratios(flow: Flow, other: Flow, noises: Sequence[float]) -> tuple[list[float], list[int]]:
    """For each node, how far the nearest of the other side is, in noises, and which that is."""
    known = sorted(
        (node.moments.averages[0], at)
        for at, node in enumerate(other.nodes)
        if node.moments and _is_telling(node) and np.isfinite(node.moments.averages).all()
    )
    sizes, theirs = np.array([size for size, _ in known]), [at for _, at in known]
    averages = np.array([moments.averages for at in theirs if (moments := other.nodes[at].moments)])
    ratios, partners = [], []
    for node, moved in zip(flow.nodes, noises, strict=True):
        ratio, partner = math.inf, 0
        if node.moments and _is_telling(node) and theirs:
            start = max(0, int(np.searchsorted(sizes, node.moments.averages[0])) - _NEIGHBOURS)
            apart = gaps(node.moments.averages, averages[start : start + 2 * _NEIGHBOURS])
            ratio, partner = float(apart.min()) / max(moved, _LEAST_NOISE), theirs[start + int(apart.argmin())]
        ratios.append(ratio)
        partners.append(partner)
    return ratios, partners


def _nudged(side: Side, flow: Flow, attention: _Setting = contextlib.nullcontext) -> list[float]:
    """How far last bits move each node's averages."""
    plain, moved = Flow(side.runner), Flow(side.runner)
    with attention(), contextlib.suppress(Unavailable):
        if flow.nodes:
            side.float64.again([FirstSteps(1), plain])
            side.nudged(Nudge(0), [FirstSteps(1), moved])
    before, after = (dict(zip(_names(each.nodes), each.nodes, strict=True)) for each in (plain, moved))
    pairs = ((before.get(name), after.get(name)) for name in _names(flow.nodes))
    found = (
        gaps(a.moments.averages, b.moments.averages) if a and b and a.moments and b.moments else 0 for a, b in pairs
    )
    return [float(each) if each < math.inf else 0.0 for each in found]


def _errors(side: Side, exact: Flow) -> list[float]:
    """The relative error of each node in the real pass."""
    real = Flow(side.runner)
    with contextlib.suppress(Unavailable):
        side.runner.again(side.flags, within=[real])
    own = {name: node.moments for name, node in zip(_names(real.nodes), real.nodes, strict=True)}
    found = []
    for name, node in zip(_names(exact.nodes), exact.nodes, strict=True):
        wide, narrow = node.moments, own.get(name)
        size = float(np.linalg.norm(wide.sample)) if wide else 0.0
        found.append(float(np.linalg.norm(narrow.sample - wide.sample)) / size if wide and narrow and size else 0.0)
    return found


def _names(nodes: Iterable[Node]) -> Iterator[Hashable]:
    """What each node is called in another pass of the same side."""
    counts = Counter[Hashable]()
    for node in nodes:
        name = node.operator, node.module, node.line, node.count
        counts[name] += 1
        yield name, counts[name]


def roots_of(flow: Flow, differences: Sequence[Difference]) -> list[int]:
    """The results that differ. Else the gradients that do, as far as this side has their names."""
    if paths := {each.path for each in differences if each.site.role != "gradient"}:
        own = {at for path, at in flow.results.items() if path in paths} or set(flow.results.values())
        return sorted(own) or list(range(len(flow.nodes))[-1:])
    return sorted(flow.gradient_nodes[each.site.name] for each in differences if each.site.name in flow.gradient_nodes)


def _levels(nodes: Sequence[Node], ratios: Sequence[float]) -> list[float]:
    """The least ratio of each node and of all that is computed from it."""
    levels = [max(1.0, ratio) for ratio in ratios]
    for at in reversed(range(len(nodes))):
        for parent in nodes[at].parents:
            levels[parent] = min(levels[parent], levels[at])
    return levels


def _cut(levels: Iterable[float], healthy: float) -> float:
    """The highest level that still vouches: that before the largest jump, unless all of them are `healthy`."""
    steps = sorted({1.0, *(level for level in levels if level < math.inf)})
    if steps[-1] <= healthy:
        return healthy
    return max(itertools.pairwise(steps), key=lambda pair: pair[1] / pair[0])[0]


def ancestors(nodes: Sequence[Node], roots: Iterable[int]) -> list[int]:
    """With the roots, in the order of the pass."""
    found = set(roots)
    for at in reversed(range(max(found, default=-1) + 1)):
        if at in found:
            found.update(nodes[at].parents)
    return sorted(found)


def _agreed(nodes: Sequence[Node], ratios: Sequence[float], cut: float, at: int) -> Node | None:
    earlier = ancestors(nodes, [at])[:-1] if nodes[at].varies else range(at)
    return next(
        (
            nodes[each]
            for each in reversed(earlier)
            if ratios[each] <= cut and nodes[each].varies and nodes[each].operator
        ),
        None,
    )


def _is_scaled(node: Node, others: Sequence[Node]) -> bool:
    """Whether the other side has its values times some factor."""
    if node.moments is None or not (node.varies and node.operator and node.moments.is_telling):
        return False
    alike = (each.moments.averages for each in others if each.moments and each.count == node.count)
    own = node.moments.averages / node.moments.averages[0]
    return any(each[0] and gaps(own, each / each[0]) < _SCALED for each in alike)


def _is_telling(node: Node) -> bool:
    return node.moments is not None and node.moments.is_telling

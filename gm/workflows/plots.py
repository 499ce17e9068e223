"""What the plots of a failure show, as small plain values.

An element's *level* is its error as a multiple of its limit, on a log scale: level n holds the multiples above
10^((n - 1) / STEPS) and up to 10^(n / STEPS). So an element fails exactly if its level is above 0.
"""

from __future__ import annotations

from gm.schema import Value

STEPS = 4  # levels per factor of ten
LOWEST, HIGHEST = -4 * STEPS, 8 * STEPS  # float32 holds 7 digits, so its errors seldom lie outside of these
EQUAL = LOWEST - 1  # no error at all
UNLIMITED = HIGHEST + 1  # an integer that differs, a NaN, or a row with no partner


class HeatMap(Value, frozen=True):
    """The highest level in each block of a tensor. `down` and `across` say what the two axes run over."""

    rows: tuple[tuple[int, ...], ...]
    down: str
    across: str
    per_cell: int  # elements, at most


class Box(Value, frozen=True):
    corners: tuple[float, ...]  # x1, y1, x2, y2
    label: str
    score: float


class Group(Value, frozen=True):
    """How many rows there are, and those with the highest scores that can be drawn."""

    count: int
    best: tuple[Box, ...]


class Boxes(Value, frozen=True):
    matched: Group
    gone: Group  # only in the golden
    new: Group  # only in this run


class Images(Value, frozen=True):
    """One image of an output, scaled down. Pixels are RGB bytes, row by row."""

    width: int
    height: int
    golden: bytes
    actual: bytes
    difference: bytes  # white is `largest`
    largest: float
    index: int  # among the `count` images of the output
    count: int


class Curve(Value, frozen=True):
    """One number that a run yields, by step."""

    label: str
    golden: dict[int, float]
    actual: dict[int, float]


class Plot(Value, frozen=True):
    """One tensor of a failing output, or one table of detections."""

    path: str
    shape: tuple[int, ...]
    histogram: dict[int, int]  # level: elements
    heat_map: HeatMap | None = None
    boxes: Boxes | None = None
    images: Images | None = None


class Plots(Value, frozen=True):
    plots: tuple[Plot, ...] = ()
    absent: str | None = None  # why there are none, if some would be expected
    curve: Curve | None = None
    step_ratios: tuple[float, ...] = ()  # each step's worst gradient or update, as a multiple of its limit

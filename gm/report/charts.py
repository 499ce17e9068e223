"""Where the marks of each chart go. templates/charts.html turns them into SVG."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Mapping, Sequence

from gm.report.text import times
from gm.result import Layer
from gm.schema import Value
from gm.workflows.plots import EQUAL, HIGHEST, LOWEST, STEPS, UNLIMITED, Box, Boxes, Curve, HeatMap, Images

LEFT, RIGHT, TOP, BOTTOM = 42, 354, 16, 140  # the plotting area, within a view of 360 by 160
_SIDE = 36  # the width of a histogram's slot for equal elements, and of that for unlimited errors
_BARS = 150  # of drift by layer: each is then two pixels wide
_POINTS = 312  # of a curve: one to a pixel
_TICKS = 5  # as many labels as fit along either axis
_UNDER = (188, 212, 238), (66, 120, 190)  # blue and orange stay apart for the colour-blind, on white and on black
_OVER = (253, 196, 90), (190, 24, 52)
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Rect(Value, frozen=True):
    x: float
    y: float
    width: float
    height: float
    kind: str
    title: str


class Tick(Value, frozen=True):
    at: float
    text: str


class Bars(Value, frozen=True):
    bars: list[Rect]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    limit: float  # along x in a histogram, and along y for layers
    blamed: Tick | None = None


class Lines(Value, frozen=True):
    golden: str  # SVG paths
    actual: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    blamed: Tick


class Picture(Value, frozen=True):
    cells: str  # data URIs
    scale: str
    lowest: str
    highest: str


def histogram(counts: Mapping[int, int], unlimited: str) -> Bars:
    """Both axes are logarithmic: a few elements over the limit matter as much as a million under it."""
    finite = [level for level in counts if LOWEST <= level <= HIGHEST]
    low, high = (min([*finite, 0]) - 1) // STEPS, math.ceil(max([*finite, 1]) / STEPS)
    left, right = LEFT + _SIDE * (EQUAL in counts), RIGHT - 2 * _SIDE * (UNLIMITED in counts) - 10
    step, top = (right - left) / (high - low) / STEPS, max(1, math.ceil(math.log10(max(counts.values(), default=1))))
    sides = {EQUAL: Tick(LEFT + _SIDE / 3, "0"), UNLIMITED: Tick(RIGHT - _SIDE * 0.8, unlimited)}
    bars = []
    for level, count in counts.items():
        x = sides[level].at - 6 if level in sides else left + (level - 1 - low * STEPS) * step
        y = _height(math.log10(count), -0.5, top)
        what = (
            "equal"
            if level == EQUAL
            else unlimited
            if level == UNLIMITED
            else f"up to {_multiple(level)} the allowed error"
        )
        width = 12 if level in sides else step * 0.88
        bars.append(Rect(x, y, width, BOTTOM - y, "over" if level > 0 else "under", f"{count:,} {what}"))
    x_ticks = [Tick(left + (power - low) * STEPS * step, f"{_power(power)}x") for power in _powers(low, high)]
    y_ticks = [Tick(_height(power, -0.5, top), _power(power)) for power in _powers(0, top)]
    return Bars(
        bars, x_ticks + [sides[level] for level in sides if level in counts], y_ticks, left - low * STEPS * step
    )


def drift(layers: Sequence[Layer], where: str | None) -> Bars:
    """In a deep model, each bar stands for the worst of several module calls."""
    size = math.ceil(len(layers) / _BARS)
    groups = [layers[start : start + size] for start in range(0, len(layers), size)]
    low, high = -2, min(max(1, math.ceil(math.log10(max(1, *(layer.ratio for layer in layers))))), HIGHEST // STEPS)
    step, bars, blamed = (RIGHT - LEFT) / len(groups), [], None
    for at, group in enumerate(groups):
        worst, x = max(group, key=lambda layer: layer.ratio), LEFT + at * step
        y = min(_height(min(math.log10(worst.ratio or 10**low), high), low, high), BOTTOM - 1.5)
        what = f"{worst.module} ({worst.type}): drift {worst.drift:.2g}," if worst.type else f"{worst.module}:"
        title = f"{what} {times(worst.ratio)} the allowed error"
        bars.append(Rect(x + step * 0.08, y, step * 0.84, BOTTOM - y, "over" if worst.ratio > 1 else "under", title))
        if where and blamed is None and any(layer.module == where and layer.ratio > 0 for layer in group):
            blamed = Tick(x + step / 2, where)
    ticks = [Tick(_height(power, low, high), f"{_power(power)}x") for power in _powers(low, high)]
    return Bars(
        bars, [Tick(LEFT, layers[0].module), Tick(RIGHT, layers[-1].module)], ticks, _height(0, low, high), blamed
    )


def steps(ratios: Sequence[float], first_bad: int) -> Bars:
    layers = [Layer(f"step {step}", "", 0.0, ratio) for step, ratio in enumerate(ratios)]
    return drift(layers, f"step {first_bad}")


def lines(curve: Curve, first_bad: int) -> Lines:
    values, last = [*curve.golden.values(), *curve.actual.values()], max(1, first_bad, *curve.golden, *curve.actual)
    margin = 0 if max(values) > min(values) else abs(values[0]) or 1
    low, high = min(values) - margin, max(values) + margin

    def x_of(step: int) -> float:
        return LEFT + (RIGHT - LEFT) * step / last

    def path(points: Mapping[int, float]) -> str:
        shown = sorted(points)[:: math.ceil(len(points) / _POINTS) or 1]
        return "".join(
            f"{'L' if at else 'M'}{x_of(n):.1f} {_height(points[n], low, high):.1f}h0" for at, n in enumerate(shown)
        )

    return Lines(
        path(curve.golden),
        path(curve.actual),
        [Tick(LEFT, "step 0"), Tick(RIGHT, f"step {last:,}")],
        [Tick(_height(value, low, high), f"{value:.3g}") for value in (low, (low + high) / 2, high)],
        Tick(x_of(first_bad), f"step {first_bad:,}"),
    )


def photographs(images: Images) -> dict[str, str]:
    """Data URIs, by caption."""
    size = images.width, len(images.golden) // (3 * images.width)
    shown = {"golden": images.golden, "this run": images.actual, "difference": images.difference}
    return {caption: _encoded(size, pixels) for caption, pixels in shown.items()}


def outlines(boxes: Boxes) -> list[Rect]:
    """All boxes at one scale, centred in the view. Unmatched ones come last, and so lie on top."""
    groups = {"matched": boxes.matched, "gone": boxes.gone, "new": boxes.new}
    drawn = [(kind, box) for kind, group in groups.items() for box in group.best]
    if not drawn:
        return []
    xs, ys = ([value for _, box in drawn for value in box.corners[axis::2]] for axis in (0, 1))
    width, height = (max(xs) - min(xs)) or 1, (max(ys) - min(ys)) or 1
    scale = min(352 / width, 152 / height)
    left, top = 180 - (min(xs) + width / 2) * scale, 80 - (min(ys) + height / 2) * scale
    return [_outline(kind, box, scale, left, top) for kind, box in drawn]


def picture(heat_map: HeatMap) -> Picture:
    """A PNG takes a hundredth of the bytes of as many SVG cells."""
    finite = [level for row in heat_map.rows for level in row if LOWEST <= level <= HIGHEST]
    low, high = min([*finite, -STEPS]), max([*finite, STEPS])
    palette = b"".join(_colour(level, low, high) for level in range(EQUAL, UNLIMITED + 1))
    halves = [round(low * (1 - i / 15)) for i in range(16)] + [round(1 + (high - 1) * i / 15) for i in range(16)]
    return Picture(_png(heat_map.rows, palette), _png([halves], palette), _multiple(low), _multiple(high))


def _outline(kind: str, box: Box, scale: float, left: float, top: float) -> Rect:
    x1, y1, x2, y2 = (value * scale for value in box.corners)
    title = f"{kind}: label {box.label}, score {box.score:.4g}"
    return Rect(left + x1, top + y1, max(x2 - x1, 1), max(y2 - y1, 1), kind, title)


def _height(power: float, low: float, high: float) -> float:
    return BOTTOM - (power - low) / (high - low) * (BOTTOM - TOP)


def _powers(low: int, high: int) -> list[int]:
    every = math.ceil((high - low) / _TICKS)
    return [power for power in range(low, high + 1) if power % every == 0]


def _power(power: int) -> str:
    return f"{10.0**power:g}" if -2 <= power <= 3 else f"10{str(power).translate(_SUPERSCRIPTS)}"


def _multiple(level: int) -> str:
    return times(float(f"{10 ** (level / STEPS):.2g}"))


def _colour(level: int, low: int, high: int) -> bytes:
    ends, share = (_OVER, (level - 1) / (high - 1)) if level > 0 else (_UNDER, 1 - level / low)
    return bytes(round(first + (last - first) * min(max(share, 0), 1)) for first, last in zip(*ends, strict=True))


def _png(rows: Sequence[Sequence[int]], palette: bytes) -> str:
    """With a palette whose first colour, that of equal elements, is transparent."""
    return _encoded((len(rows[0]), len(rows)), bytes(level - EQUAL for row in rows for level in row), palette)


def _encoded(size: tuple[int, int], pixels: bytes, palette: bytes | None = None) -> str:
    from PIL import Image  # only a page with pictures pays for the import

    image, file = Image.frombytes("P" if palette else "RGB", size, pixels), io.BytesIO()
    if palette:
        image.putpalette(palette)
        image.info["transparency"] = 0
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

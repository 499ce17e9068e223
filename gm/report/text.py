"""Results as plain text, for the terminal, for pytest and for exceptions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gm.names import output_name
from gm.report.advice import next_steps
from gm.result import UNBOUNDED, Diagnosis, Difference, Experiment, Layer, Result

Role = Literal["plain", "golden", "warning", "next", "finding"]
_OUTPUTS_SHOWN = 8  # with the cause, the golden and the advice, a failure then fits a screen of 24 lines
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Line:
    """A line of a report, and the role by which a terminal colours it."""

    text: str
    role: Role = "plain"


def printable(text: str) -> str:
    """Names and reasons come from other people's candidates, and must not steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def headline(result: Result) -> str:
    """Without the status, which each view shows in its own way."""
    detail = ", ".join(
        filter(
            None,
            [
                result.precision,
                result.form,
                result.weights and f"{result.weights} weights",
                result.lane and f"lane {result.lane}",
            ],
        )
    )
    title = f"{result.case} ({detail})" if detail else result.case
    if result.cause and result.status not in ("written", "unchanged"):
        return printable(f"{title}: {result.cause}" + "".join(f", {part}" for part in place_of(result)))
    if result.status in ("pass", "written", "unchanged"):
        where = result.match if result.status == "pass" else result.golden
        return printable(f"{title}: {where}" + ", divergent" * result.divergent)
    return printable(f"{title}: {result.message}" if _is_skip(result) else title)


def place_of(result: Result) -> list[str]:
    """Such as `step 3`, `update` and `head.weight`."""
    return list(filter(None, [None if result.step is None else f"step {result.step}", result.phase, result.where]))


def details(result: Result, *, full: bool = False, advice: bool = True, sources: Sequence[str] = ()) -> list[Line]:
    """The lines below the headline. `full` adds every output, every probe and every layer."""
    lines = result.message.splitlines() if result.message and not _is_skip(result) else []
    if result.status in ("fail", "pending") or full:
        lines += evidence(result.diagnosis, result.differences, full=full)
    if result.form and result.status == "error":
        lines += result.environment
    if result.golden and result.status in ("fail", "pending"):
        lines.append(
            f"golden: {result.golden} ({result.match}{', divergent' * result.divergent})"
            if result.match
            else result.golden
        )
        lines.append(f"since then: {'; '.join(result.environment) or 'the environment is the same'}")
    return [
        *(Line(printable(line)) for line in lines),
        *(Line(printable(f"warning: {warning}"), "warning") for warning in result.warnings),
        *(Line(printable(f"next: {step}"), "next") for step in next_steps(result, sources) if advice),
    ]


def message(result: Result, *, advice: bool = True) -> str:
    return "\n".join(
        [f"{result.status.upper()} {headline(result)}", *(f"  {line.text}" for line in details(result, advice=advice))]
    )


def evidence(diagnosis: Diagnosis | None, differences: Sequence[Difference], *, full: bool = False) -> list[str]:
    shown = differences if full else differences[:_OUTPUTS_SHOWN]
    lines = [diagnosis.summary] if diagnosis else []
    lines += [describe(difference) for difference in shown]
    if len(shown) < len(differences):
        lines.append(f"and {len(differences) - len(shown)} more outputs")
    lines += _places(diagnosis) if diagnosis else []
    probes = [probe for probe in diagnosis.probes if full or _is_telling(probe, diagnosis)] if diagnosis else []
    if full:
        lines += [f"probe {_probe(probe)}" for probe in probes] + _layers(diagnosis.layers if diagnosis else ())
    elif probes:
        lines.append(f"probes: {'; '.join(map(_probe, probes))}")
    return lines


def name_of(difference: Difference) -> str:
    return output_name(difference.path) + " in float64" * (difference.check == "reference")


def describe(difference: Difference) -> str:
    path = name_of(difference)
    whose = {"user": "your limit", "default": "the default limit", "budget": "the budget"}.get(
        difference.source, "the limit"
    )
    over = f" ({times(difference.ratio)} {whose})" if difference.ratio < UNBOUNDED else ""
    if difference.detail or difference.index is None:
        return f"{path}{' ' if difference.kind in ('structure', 'values') else ': '}{difference.detail}{over}"
    where = (
        f"{difference.count:,} of {difference.total:,} off; worst at {list(difference.index)} is "
        if difference.index
        else ""
    )
    error = f", error {difference.error:.2g}" if difference.error and difference.error < UNBOUNDED else ""
    return f"{path}: {where}{difference.actual}, expected {difference.expected}{error}{over}"


def tally(results: Sequence[Result]) -> str:
    """Such as `3 exact, 2 fallback, 1 failed`."""
    words = {"fail": "failed", "error": "could not run", "unsupported": "skipped"}
    counts = Counter(str(r.match) if r.status == "pass" else words.get(r.status, r.status) for r in results)
    order = ["exact", "fallback", "written", "unchanged", "failed"]
    if counts.keys() & {"exact", "fallback", "failed"}:
        counts.update(dict.fromkeys(["exact", "fallback", "failed"], 0))
    ordered = sorted(counts, key=lambda word: (order.index(word) if word in order else len(order), word))
    return ", ".join(f"{counts[word]} {word}" for word in ordered) or "nothing checked"


def times(ratio: float) -> str:
    if ratio >= UNBOUNDED:
        return "far over"
    return f"{ratio:,.0f}x" if 100 <= ratio < 1e7 else f"{ratio:.3g}x" if ratio >= 1 else f"{ratio:.2g}x"


def _places(found: Diagnosis) -> list[str]:
    rows = {
        "actual": [found.where, found.source] if found.source else [],
        "expected": [found.expected_where, found.expected_source],
        "last agreed": [found.agreed_where, found.agreed_source],
        "exposed by": [found.variation],
    }
    return [f"{label}: {' at '.join(filter(None, parts))}" for label, parts in rows.items() if any(parts)]


def _is_skip(result: Result) -> bool:
    return result.status == "unsupported" or result.unchecked is not None


def _is_telling(probe: Experiment, diagnosis: Diagnosis) -> bool:
    """That the fingerprints match and that repeats agree goes without saying once a later cause is named."""
    if probe.kind == "switch":
        return diagnosis.cause == "backend"
    return probe.kind != "fingerprint" and (probe.kind, probe.outcome) != ("repeat", "pass")


def _probe(probe: Experiment) -> str:
    outcome = {"pass": "passes", "fail": "fails"}.get(probe.outcome, probe.outcome)
    error = f"error {probe.error:.2g}" if probe.error is not None and probe.error < UNBOUNDED else ""
    notes = ", ".join(filter(None, [probe.detail, error]))
    return f"{probe.name} {outcome}" + (f" ({notes})" if notes else "")


def _layers(layers: Sequence[Layer]) -> list[str]:
    if not layers:
        return []
    names = [f"{layer.module} ({layer.type})" for layer in layers]
    width = max(map(len, names))
    if layers[0].share is not None:
        shares = (
            f"{name:<{width}}  {layer.share or 0:>14.1%}  {times(layer.ratio):>19}"
            for name, layer in zip(names, layers, strict=True)
        )
        return [f"{'layer':<{width}}  share of error  of budget, if alone", *shares]
    rows = [
        f"{name:<{width}}  {layer.drift:>8.2g}  {times(layer.ratio):>10}{'  over' * (layer.ratio > 1)}"
        for name, layer in zip(names, layers, strict=True)
    ]
    return [f"{'layer':<{width}}  {'drift':>8}  {'of limit':>10}", *rows]

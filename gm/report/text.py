"""Results as plain text, for the terminal, for pytest and for exceptions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gm.names import output_name
from gm.report.advice import after_diagnosis, next_steps
from gm.report.words import DIVERGENT, agreement, cause_in, golden_of, is_from_elsewhere, place, variant_of
from gm.result import UNBOUNDED, Diagnosis, Difference, Experiment, Layer, Result, Status

Role = Literal["plain", "golden", "warning", "next", "finding"]
_OUTPUTS_SHOWN = 8  # with the cause, the golden and the advice, a failure then fits a screen of 24 lines
_TALLIED: dict[Status, str] = {
    "pass": "passed",
    "written": "written",
    "unchanged": "unchanged",
    "fail": "failed",
    "error": "could not run",
    "missing": "without a golden",
    "pending": "pending",
    "refused": "refused",
    "unsupported": "skipped",
}
_ALLOWED = {"user": "your tolerance", "default": "the error allowed by default", "budget": "the form's error budget"}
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
    title = title_of_check(result)
    if result.status in ("written", "unchanged"):
        return printable(f"{title}: {result.golden}" + f" ({DIVERGENT})" * result.divergent)
    if result.cause:
        return printable(f"{title}: {cause_in(result.cause, [place_of(result)])}")
    if result.status == "pass":
        return printable(f"{title}: {agreement(result)}")
    return printable(f"{title}: {result.message}" if _is_skip(result) else title)


def title_of_check(result: Result) -> str:
    detail = ", ".join(filter(None, [variant_of(result), result.lane and f"lane {result.lane}"]))
    return f"{result.case} ({detail})" if detail else result.case


def place_of(result: Result) -> str:
    return place(result.step, result.phase, result.where)


def details(result: Result, *, full: bool = False, advice: bool = True, sources: Sequence[str] = ()) -> list[Line]:
    """The lines below the headline. `full` is for a diagnosis, and adds every output, experiment and layer."""
    lines = result.message.splitlines() if result.message and not _is_skip(result) else []
    if result.status in ("fail", "pending") or full:
        lines += evidence(result.diagnosis, result.differences, full=full)
    if result.form and result.status == "error":
        lines += result.environment
    if result.golden and result.status in ("fail", "pending"):
        lines.append(f"compared with: {golden_of(result)}, {result.golden}" if result.match else result.golden)
        lines.append(f"since it was recorded: {changes_since(result)}")
    steps = after_diagnosis(result) if full else next_steps(result, sources)
    return [
        *(Line(printable(line)) for line in lines),
        *(Line(printable(f"warning: {warning}"), "warning") for warning in result.warnings),
        *(Line(printable(f"next: {step}"), "next") for step in steps if advice),
    ]


def changes_since(result: Result) -> str:
    if result.golden_key and result.golden_key.is_imported:
        return "not known, as it was imported"
    return "; ".join(result.environment) or "the environment is the same"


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
        lines += [f"tried: {_probe(probe)}" for probe in probes] + _layers(diagnosis.layers if diagnosis else ())
    elif probes:
        lines.append(f"tried: {'; '.join(map(_probe, probes))}")
    return lines


def name_of(difference: Difference) -> str:
    return output_name(difference.path) + " (rerun in float64)" * (difference.check == "reference")


def excess(difference: Difference) -> str:
    """Such as `77x the allowed error`."""
    return f"{times(difference.ratio)} {_ALLOWED.get(difference.source, 'the allowed error')}"


def describe(difference: Difference) -> str:
    path = name_of(difference)
    over = f" ({excess(difference)})" if difference.ratio < UNBOUNDED else ""
    if difference.detail or difference.index is None:
        return f"{path}{' ' if difference.kind in ('structure', 'values') else ': '}{difference.detail}{over}"
    where = (
        f"{difference.count:,} of {difference.total:,} values off; worst at {list(difference.index)} is "
        if difference.index
        else ""
    )
    error = f", error {difference.error:.2g}" if difference.error and difference.error < UNBOUNDED else ""
    return f"{path}: {where}{difference.actual}, expected {difference.expected}{error}{over}"


def tally(results: Sequence[Result]) -> str:
    """Such as `5 passed (2 against goldens of other environments), 1 failed`."""
    counts = Counter(result.status for result in results)
    words = dict(_TALLIED)
    if elsewhere := sum(result.status == "pass" and is_from_elsewhere(result) for result in results):
        goldens = "goldens of other environments" if elsewhere > 1 else "a golden of another environment"
        words["pass"] += f" ({elsewhere} against {goldens})"
    return (
        ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status]) or "nothing checked"
    )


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
    outcome = {"pass": "agrees", "fail": "differs", "unavailable": "not possible"}[probe.outcome]
    error = f"error {probe.error:.2g}" if probe.error is not None and probe.error < UNBOUNDED else ""
    notes = ", ".join(filter(None, [probe.detail, error]))
    return f"{'the model in float64' if probe.name == 'float64' else probe.name} -> {outcome}" + (
        f" ({notes})" if notes else ""
    )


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
        f"{name:<{width}}  {layer.drift:>15.2g}  {times(layer.ratio):>15}{'  over' * (layer.ratio > 1)}"
        for name, layer in zip(names, layers, strict=True)
    ]
    return [f"{'layer':<{width}}  relative change  of that allowed", *rows]

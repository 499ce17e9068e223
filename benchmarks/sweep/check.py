"""Checking one architecture against its baselines: as it is, and then with each change that is its turn."""

import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from . import branches, driver
from .architecture import Specimen
from .cases import CASES, Case, why_not_without_gm
from .catalogue import ARCHITECTURES, matches, place_in_half
from .change import Change
from .plan import CHANGES, Plan
from .rows import Kind, Row, brief, fields_of


@dataclass(frozen=True)
class Runs:
    """Which runs to make of each architecture."""

    device: str
    settings: Sequence[str]
    counts: dict[Kind, int]  # how many changes of each kind; `healthy` is 0 or 1
    globs: Sequence[str]  # of the changes' names
    turn: int  # moves the rotation on, so that another sweep gives each architecture other changes


def check(folder: Path, runs: Runs, name: str) -> Iterator[Row]:
    plan = Plan.read(folder, name) or Plan(skipped="it has not been recorded")
    try:
        specimen = None if plan.skipped else ARCHITECTURES[name].build()
    except Exception as error:
        plan.skipped = brief(error)
    if plan.skipped:
        yield Row(architecture=name, status="skipped", message=plan.skipped)
        return
    for case in CASES:
        yield from _CaseCheck(folder, runs, name, plan, case, specimen).rows()


def _changes(runs: Runs, name: str, plan: Plan) -> Iterator[Change]:
    """Each architecture takes up the list where the one before it left off, so all changes are tried about as often."""
    on_gpu = runs.device.startswith("cuda")
    possible = [
        change
        for change in CHANGES.values()
        if change.name in plan.placements and matches(change.name, runs.globs) and (on_gpu or not change.needs_gpu)
    ]
    for kind, count in runs.counts.items():
        own = [change for change in possible if change.kind == kind and set(change.settings) & set(runs.settings)]
        first = (place_in_half(name) + runs.turn) * count
        yield from (own[(first + step) % len(own)] for step in range(min(count, len(own))))


@dataclass(frozen=True)
class _CaseCheck:
    folder: Path
    runs: Runs
    name: str
    plan: Plan
    case: Case
    specimen: Specimen

    def rows(self) -> Iterator[Row]:
        settings = []
        for setting, precision in self.case.precisions.items():
            if setting in self.runs.settings and driver.supports(self.runs.device, precision):
                if row := self._why_not(setting):
                    yield row
                else:
                    settings.append(setting)
        if settings and self.runs.counts["healthy"]:
            yield from self._run(None, settings)
        for change in _changes(self.runs, self.name, self.plan):
            if own := [setting for setting in settings if self._applies(change, setting)]:
                yield from self._run(change, own)

    def _applies(self, change: Change, setting: str) -> bool:
        if setting not in change.settings or self.plan.size_of(change, setting) is None:
            return False
        module = self.plan.placements[change.name].module
        return change.kind != "branch" or branches.is_taken(self._copy(change), module, self.runs.device, setting)

    def _why_not(self, setting: str) -> Row | None:
        if (recording := self.plan.recordings.get(self.name + self.case.suffix)) is None:
            return Row(architecture=self.name, setting=setting, status="skipped", message="it has not been recorded")
        if recording.status != "written":
            return msgspec.structs.replace(recording, setting=setting, seconds=0.0)
        reason = why_not_without_gm(self._copy(None), self.runs.device, setting)
        return Row(architecture=self.name, setting=setting, status="skipped", message=reason) if reason else None

    def _run(self, change: Change | None, settings: Sequence[str]) -> Iterator[Row]:
        """The settings share one check, as in `gm verify`, and so each row gets an equal share of its time."""
        start, precisions = time.perf_counter(), [self.case.precisions[setting] for setting in settings]
        try:
            case_name, specimen = self.name + self.case.suffix, self._copy(change)
            results = driver.check(self.folder, case_name, specimen, self.case.declared, self.runs.device, precisions)
        except Exception:
            results = {precision: {"status": "error", "message": traceback.format_exc()} for precision in precisions}
        seconds = (time.perf_counter() - start) / len(settings)
        for setting, precision in zip(settings, precisions, strict=True):
            fields = fields_of(results[precision]) | self._describe(change, setting)
            if fields["status"] == "error" and (
                reason := why_not_without_gm(self._copy(change), self.runs.device, setting)
            ):
                fields |= {"status": "skipped", "message": reason}
            yield Row(architecture=self.name, setting=setting, seconds=round(seconds, 3), **fields)

    def _copy(self, change: Change | None) -> Specimen:
        specimen = self.case.copy_of(self.specimen)
        if change:
            change.plant(specimen, self.plan.placements[change.name].module)
        return specimen

    def _describe(self, change: Change | None, setting: str) -> dict:
        if change is None:
            return {}
        planted, size = self.plan.placements[change.name].module + change.suffix, self.plan.size_of(change, setting)
        return {"kind": change.kind, "change": change.name, "planted": planted, "size": size}

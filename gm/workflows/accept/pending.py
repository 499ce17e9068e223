"""Opening and rejecting candidates. Only their records are read, so torch is not imported."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gm.errors import StoreError
from gm.names import folder_name, matches
from gm.result import Result
from gm.store.pending import CandidateFile, Pending, was_gone
from gm.store.pointer import DATA_SUFFIX
from gm.store.store import Store


def open_candidates(
    store: Store, files: Mapping[Path, str], patterns: Sequence[str]
) -> tuple[dict[str, list[CandidateFile]], list[Result]]:
    """The candidates by case, and a refusal for each file that is none. `files` gives each one's name."""
    pending, refused = Pending(store.project.pending), []
    by_case: dict[str, dict[Path, CandidateFile]] = {}
    for path, name in files.items():
        try:
            candidate = _as_last_judged(CandidateFile.open(path, name), pending)
        except StoreError as error:
            if not was_gone(error) and _may_match(file := _file_name(name), patterns):
                refused.append(
                    Result(case=file, precision=None, status="refused", message=str(error), candidates=(name,))
                )
            continue
        if matches(candidate.provenance.case, patterns):
            by_case.setdefault(candidate.provenance.case, {}).setdefault(candidate.path, candidate)
    store.expected_cases = list(by_case)
    return {case: list(by_case[case].values()) for case in sorted(by_case)}, refused


def reject(store: Store, patterns: Sequence[str]) -> list[str]:
    """Delete pending candidates, damaged ones too. A pattern is a case, or the name of one candidate's file."""
    pending = Pending(store.project.pending)
    before, named = pending.files(), {Path(pattern).name for pattern in patterns if pattern.endswith(DATA_SUFFIX)}
    cases = set()
    for path in before:
        try:
            case = CandidateFile.open(path).provenance.case
            is_meant = matches(case, patterns)
            cases |= {case} if path.name in named else set()
        except StoreError:
            is_meant = _may_match(path.name, patterns)
        if is_meant or path.name in named:
            path.unlink(missing_ok=True)
    for case in cases:
        pending.drop_unneeded_baselines(case)
    return [store.project.show(path) for path in before if not path.exists()]


def discard(store: Store, candidates: Iterable[CandidateFile]) -> None:
    """Delete these from the pending folder. An artifact is left as it is."""
    for candidate in candidates:
        Pending(store.project.pending).place_of(candidate).unlink(missing_ok=True)


def _as_last_judged(candidate: CandidateFile, pending: Pending) -> CandidateFile:
    """An accept that held this candidate left a copy, which knows what that accept wrote."""
    if (place := pending.place_of(candidate)) != candidate.path:
        with contextlib.suppress(StoreError):
            return CandidateFile.open(place, candidate.name)
    return candidate


def _file_name(name: str) -> str:
    return Path(name.rpartition("!")[2]).name


def _may_match(file: str, patterns: Sequence[str]) -> bool:
    """A file that cannot be read tells its case only by its name."""
    return not patterns or any(
        file.startswith(f"{folder_name(pattern)}.") or fnmatch.fnmatchcase(file, f"{pattern}.*") for pattern in patterns
    )

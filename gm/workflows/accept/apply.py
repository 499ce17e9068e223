"""Accepting candidates: the only way that a golden is written."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from gm.errors import StoreError
from gm.fallback import baseline_of, current, holder_of, select
from gm.names import move_command
from gm.result import Result
from gm.schema import Provenance
from gm.store.format import pieces_of
from gm.store.pending import Candidate, Pending
from gm.store.store import Store
from gm.workflows.accept.pending import open_candidates
from gm.workflows.accept.plan import Plan, plan_accept
from gm.workflows.request import Decision, LanePass

Names = Mapping[Path, str]  # of candidates' files, where a name is not the path itself


def accept(
    store: Store, paths: Iterable[Path], decision: Decision, patterns: Sequence[str] = (), names: Names | None = None
) -> list[Result]:
    """Accept candidate files, case by case.

    Files outside the project's pending folder are never changed. Those in `names`, which a person gave, are
    copied into it if they stay pending.
    """
    decision = msgspec.structs.replace(decision, reason=(decision.reason or "").strip() or None)
    with store.lock():
        by_case, results = open_candidates(
            store, {path: (names or {}).get(path, str(path)) for path in paths}, patterns
        )
        for case, candidates in by_case.items():
            try:
                results += _carry_out(store, plan_accept(store, candidates, decision), names or {})
            except StoreError as error:
                own = tuple(candidate.name for candidate in candidates)
                results.append(Result(case=case, precision=None, status="error", message=str(error), candidates=own))
    return results


def settle(store: Store, results: Sequence[Result], decision: Decision, names: Names | None = None) -> list[Result]:
    """Accept the candidates that a regenerate left, and give each of its results its final status."""
    files = {name: path for path, name in (names or {}).items()}
    paths = list(dict.fromkeys(files.get(name, Path(name)) for result in results for name in result.candidates))
    decision = msgspec.structs.replace(decision, is_fresh=names is None, lane_passes=_lane_passes(results))
    accepted = accept(store, paths, decision, names=names) if paths else []
    by_path = {path: found for found in accepted for path in found.candidates}
    by_path |= {found.candidates[0]: found for found in accepted if found.candidates}
    settled = [_settled(store, result, by_path) for result in results]
    own = {result.candidates[0] for result in results if result.candidates}
    return settled + [found for found in accepted if own.isdisjoint(found.candidates)]


def left_pending(results: Sequence[Result]) -> list[Result]:
    """The final statuses of a regenerate that accepts nothing."""
    replace = msgspec.structs.replace
    return [
        replace(result, status="pending", message=None, renamed_from=None).warned(*_if_renamed(result, None))
        if result.candidates
        else _unchanged_if_passed(result)
        for result in results
    ]


def _lane_passes(results: Sequence[Result]) -> dict[str, tuple[LanePass, ...]]:
    passes: dict[str, tuple[LanePass, ...]] = {}
    for result in results:
        if result.status == "pass" and result.lane and result.key:
            passes[result.case] = (*passes.get(result.case, ()), LanePass(result.lane, result.key, result.divergent))
    return passes


def _carry_out(store: Store, plan: Plan, names: Names) -> list[Result]:
    for entry, golden in plan.writes:
        store.write(entry, pieces_of(golden))
    pending = Pending(store.project.pending)
    for file in plan.done:
        with contextlib.suppress(OSError):
            pending.place_of(file).unlink()
    for file, candidate in plan.held:
        place = pending.place_of(file)
        is_kept = place.exists()
        if (is_kept and plan.writes) or (not is_kept and file.path in names):
            provenance = _judged_anew(candidate, plan) if plan.writes else candidate.provenance
            with contextlib.suppress(StoreError):  # the candidate itself is as it was
                pending.add(candidate.golden, provenance, place)
    return plan.results


def _judged_anew(candidate: Candidate, plan: Plan) -> Provenance:
    """A candidate that is held has now been judged against what was written, which must not make it stale."""
    key = candidate.golden.record.key
    baseline, holder = baseline_of(plan.entries), holder_of(plan.entries, key)
    selection = None if candidate.provenance.baseline_only else select(plan.entries, key)
    return msgspec.structs.replace(
        candidate.provenance,
        revision=baseline.meta.revision if baseline else None,
        against=selection.entry.stamp if selection else None,
        replaces=holder.meta.md5 if holder else None,
    )


def _settled(store: Store, result: Result, by_path: dict[str, Result]) -> Result:
    if not result.candidates:
        return _unchanged_if_passed(result)
    found = by_path.get(result.candidates[0]) or _accepted_by_another(store, result)
    is_open = found.status not in ("written", "unchanged")
    return msgspec.structs.replace(
        result,
        status=found.status,
        golden=found.golden or result.golden,
        divergent=found.divergent,
        needs=found.needs,
        open_choice=found.open_choice,
        default_choice=None,
        message=found.message,
        cause=found.cause if found.status == "refused" else result.cause,
        differences=result.differences or found.differences,
        candidates=result.candidates if is_open else (),
        renamed_from=None,
    ).warned(*found.warnings, *_if_renamed(result, None if is_open else found.golden))


def _if_renamed(result: Result, written: str | None) -> list[str]:
    """Recording a renamed case afresh would leave behind its other keys and its history."""
    if result.renamed_from is None:
        return []
    undo = f"delete {written.rpartition('/')[0]} and " if written else ""
    move = move_command(result.renamed_from, result.case)
    return [
        f"It passes the golden of {result.renamed_from}, which nothing checks. If it was renamed, {undo}run `{move}` "
        "to keep every key and the history."
    ]


def _accepted_by_another(store: Store, result: Result) -> Result:
    holder = holder_of(current(store.entries(result.case)), result.key) if result.key else None
    if holder is not None:
        return Result(case=result.case, precision=result.precision, status="unchanged", golden=store.show(holder))
    message = "Its candidate was removed before it could be accepted. Run the command again."
    return Result(case=result.case, precision=result.precision, status="error", message=message)


def _unchanged_if_passed(result: Result) -> Result:
    return msgspec.structs.replace(result, status="unchanged") if result.status == "pass" else result

"""Taking over what an unfinished `gm regenerate` had done, as long as nothing that it rested on has changed."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
import msgspec

from gm.config import Lane, Project
from gm.errors import StoreError
from gm.fallback import baseline_of, current, holder_of, select
from gm.key import Key
from gm.lanes.protocol import Order, Outcome, RunFolder, receive, send
from gm.lanes.snapshot import digest
from gm.result import Result
from gm.store.git import in_repository, listed_files
from gm.store.pending import CandidateFile
from gm.store.pointer import POINTER_SUFFIX
from gm.store.store import Store

_DAY = 24 * 3600
_TRUSTED_SECONDS = _DAY  # covers a run overnight, and bounds the harm of a change to a file that git ignores
KEPT_SECONDS = 7 * _DAY  # the logs of a run on Friday are still there after the weekend


def signature(project: Project, lane: Lane, order: Order, code: Path) -> str:
    """Limits and the number of shards are left out: raising them is how a rerun gets further."""
    same = msgspec.structs.replace(lane, slurm=None, jobs=1, timeout=None)
    settings = msgspec.structs.replace(project.config, lanes={}, max_git_mb=0)
    asked = msgspec.json.encode([same, order.request, order.selector, order.env, settings, code.name])
    return digest(asked, *_sources(project))


def environment_stamp(key: Key) -> str:
    installed = {
        found.read_text("METADATA") or found.read_text("PKG-INFO") or "" for found in importlib.metadata.distributions()
    }
    return digest(str(key).encode(), *sorted(text.encode() for text in installed))


def standing(store: Store, result: Result) -> str:
    """Everything in the store that a result and its candidates depend on."""
    with contextlib.suppress(StoreError):
        if result.key is not None:
            entries = store.entries(result.case)
            selection = select(entries, result.key)
            used = (baseline_of(entries), selection.entry if selection else None, holder_of(entries, result.key))
            return " ".join(f"{entry.meta.revision}:{entry.meta.md5}" if entry else "-" for entry in used)
    return ""


def hold(run: RunFolder) -> filelock.BaseFileLock:
    """The lock that tells a run in progress from an unfinished one."""
    return filelock.FileLock(run.path / "lock", timeout=0)


def unfinished(run: RunFolder, order: Order) -> list[RunFolder]:
    """The runs whose work `take_over` would look at."""
    return [old for old, theirs in _abandoned(run) if order.signature and theirs.signature == order.signature]


def take_over(store: Store, run: RunFolder, order: Order) -> None:
    """Offer the workers of this run what the same command finished before, and clear old runs away."""
    for old, theirs in _abandoned(run):
        if order.signature and theirs.signature == order.signature:
            for path in (*old.outcomes(kept=True), *old.outcomes()):
                outcome = receive(path, Outcome)
                if outcome and (valid := _still_valid(store, old, outcome)):
                    _move_candidates(valid, old, run)
                    send(run.outcome(valid.group, kept=True), valid)
        elif time.time() - old.order.stat().st_mtime < KEPT_SECONDS:
            continue
        shutil.rmtree(old.path, ignore_errors=True)


def _abandoned(run: RunFolder) -> Iterator[tuple[RunFolder, Order]]:
    for old in map(RunFolder, sorted(run.path.parent.iterdir())):
        if old != run and (order := receive(old.order, Order)):
            with contextlib.suppress(OSError), hold(old):
                yield old, order


def _still_valid(store: Store, old: RunFolder, outcome: Outcome) -> Outcome | None:
    if outcome.cut or time.time() - outcome.time > _TRUSTED_SECONDS:
        return None
    results = []
    for result, before in zip(outcome.results, outcome.standings, strict=True):
        try:
            files = [CandidateFile.open(old.pending / Path(path).name) for path in result.candidates]
            holder = holder_of(current(store.entries(result.case)), result.key) if result.key else None
        except StoreError:
            return None
        if files and holder and holder.meta.md5 == files[0].provenance.md5:
            results.append(
                Result(
                    case=result.case,
                    test=result.test,
                    precision=result.precision,
                    key=result.key,
                    status="pass",
                    match="exact",
                    golden=store.show(holder),
                    divergent=holder.meta.divergent,
                )
            )
        elif (files or not result.failed) and standing(store, result) == before:
            results.append(result)
        else:
            return None
    standings = tuple(standing(store, result) for result in results)
    return msgspec.structs.replace(outcome, results=tuple(results), standings=standings, kept=True)


def _move_candidates(outcome: Outcome, old: RunFolder, run: RunFolder) -> None:
    run.pending.mkdir(exist_ok=True)
    for name in {Path(path).name for result in outcome.results for path in result.candidates}:
        (old.pending / name).replace(run.pending / name)


def _sources(project: Project) -> Iterator[bytes]:
    """Size and time of what git tracks and of all other Python files. Accepting changes pointers and .dvc."""
    root = project.root
    if in_repository(root):
        kinds = (["--cached", "--recurse-submodules"], ["--others", "--exclude-standard", "--", "*.py"])
        paths = {path for kind in kinds for path in listed_files(root, *kind)}
    else:
        paths = set(root.rglob("*.py")) - set(project.goldens.glob(".*/**/*.py"))
    for path in sorted({*paths, *project.case_files()} - {root / "pyproject.toml"}):
        if not path.name.endswith(POINTER_SUFFIX) and not path.is_relative_to(root / ".dvc"):
            with contextlib.suppress(OSError):
                found = path.stat()
                yield os.fsencode(f"{path} {found.st_size} {found.st_mtime_ns}")

"""Bisecting commits, against the goldens of the good one."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from gm.bisect.pinned import Pinned, pin
from gm.bisect.probe import probe, target_of
from gm.bisect.scratch import remove, scratch_folder
from gm.bisect.search import Boundary, Parents, search
from gm.bisect.tree import import_variables, make_tree
from gm.bisect.trials import Trials
from gm.bisect.values import Bisection, BisectListener, Question
from gm.config import GOLDENS
from gm.errors import UsageError
from gm.lanes.choose import Target
from gm.names import folder_name, matches, suggestion
from gm.result import Result
from gm.store.git import SHORT_COMMIT, git, merge_base, resolve, top_level
from gm.store.history import Pointers, case_in, every_version, pointers_at
from gm.store.lineage import Lineage, counterparts, lineage_in
from gm.store.store import Store
from gm.workflows.request import Request

_IF_GOOD_FAILS = "It must pass its own golden on this machine: give an earlier commit, or narrow it with --precision."
_IF_BAD_PASSES = (
    "Each commit runs without your uncommitted changes, in today's environment. If an upgrade broke the case, use "
    "--package."
)


def bisect_commits(store: Store, question: Question, listener: BisectListener) -> Bisection:
    root = store.project.root
    good, bad = resolve(root, question.good), resolve(root, question.bad)
    base = merge_base(root, good, bad)
    if base == bad:
        raise UsageError(f"--bad, {question.bad}, must come after --good, {question.good}.")
    at_good = pointers_at(store.project, good)
    pinned = _goldens_of(store, question, at_good, pointers_at(store.project, bad))
    target, checkout = target_of(store.project, question, listener), top_level(root) or root
    if git(root, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no"):
        listener.tell("Your uncommitted changes are not part of the search.")
    with scratch_folder() as scratch:
        history = _Commits(store, checkout, scratch, target, question.request, pinned, at_good)
        trials, parents = Trials(history, listener), _descendants(root, base, bad)
        trials.check_good(good, len(parents), _IF_GOOD_FAILS)
        trials.check_bad(bad, len(parents), _IF_BAD_PASSES)
        if trials.judge(base, 2 * len(parents)) != "good":
            raise UsageError(
                f"--good is on another branch than --bad, and they parted at {history.title(base)}, which does not "
                "pass its golden. Give a --good that is an ancestor of --bad."
            )
        boundary, warnings = _search_branches(root, base, parents, trials)
        return trials.conclude(boundary, [*warnings, *history.warnings_on(boundary)])


@dataclass
class _Commits:
    store: Store
    checkout: Path
    scratch: Path
    target: Target
    request: Request
    pinned: Sequence[Pinned]
    at_good: Pointers
    _first_names: dict[str, str] = field(default_factory=dict)  # by the name in the commit that ran last
    _absent_inputs: dict[str, list[str]] = field(default_factory=dict)  # by commit

    def title(self, point: str) -> str:
        printed = git(self.checkout, "log", "-1", "--no-show-signature", "--format=%s", point, "--") or b""
        return f"{point[:SHORT_COMMIT]} ({printed.decode(errors='replace').strip()})"

    def first_name(self, case: str) -> str:
        return self._first_names.get(case, case)

    def check(self, point: str, *, diagnose: bool) -> list[Result]:
        """Each commit has a folder of its own, since bytecode is cached by path, size and second."""
        tree = self.scratch / point[:SHORT_COMMIT]
        root, lane = tree / self.store.project.root.relative_to(self.checkout), self.target.lane
        try:
            self._absent_inputs[point] = make_tree(self.store, self.checkout, point, tree)
            python_path = lane.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
            env = lane.env | import_variables(self.checkout, tree, root, python_path)
            target = dataclasses.replace(self.target, lane=msgspec.structs.replace(lane, env=env))
            return probe(root, self._as_named_in(point), target, self.request, diagnose=diagnose)
        finally:
            remove(tree)

    def warnings_on(self, boundary: Boundary) -> Iterator[str]:
        bad = boundary.suspects[-1]
        if absent := sorted({name for point in boundary.suspects for name in self._absent_inputs.get(point, ())}):
            yield f"DVC has no copy here of {', '.join(absent)}. If the case reads it, run `dvc fetch --all-commits`."
        pointers = pointers_at(self.store.project, bad)
        for old in (each.entry for each in self._as_named_in(bad) if each.entry.is_baseline):
            pointer = pointers.get(folder_name(old.meta.case), {}).get(old.name)
            if pointer and (new := pointer.entry) and new.meta.md5 != old.meta.md5 and new.meta.reason:
                yield (
                    f"That commit has a newer golden of {new.meta.case} ({new.meta.reason}), so the change may be "
                    f"meant. To look for a later one, give --good {bad[:SHORT_COMMIT]}."
                )

    def _as_named_in(self, commit: str) -> list[Pinned]:
        moved = _renames(self.at_good, pointers_at(self.store.project, commit))
        self._first_names = {meta.case: first for first, meta in moved.items()}
        named = []
        for each in self.pinned:
            name = moved.get(each.entry.meta.case, each.entry.meta)
            meta = msgspec.structs.replace(each.entry.meta, case=name.case, test=name.test)
            named.append(Pinned(msgspec.structs.replace(each.entry, meta=meta), each.data))
        return named


def _renames(at_good: Pointers, later: Pointers) -> dict[str, Lineage]:
    """Who each case of the good commit has become, if it was renamed since."""
    moved = ((old, lineage_in(later[new])) for old, new in counterparts(at_good, later).items() if old != new)
    return {case_in(at_good[old].values()): lineage for old, lineage in moved if lineage}


def _goldens_of(store: Store, question: Question, at_good: Pointers, at_bad: Pointers) -> list[Pinned]:
    """A case may be asked for by its name at either end."""
    patterns, where = question.request.cases, f" at {question.good}"
    folders = {case_in(own.values()): own.values() for own in at_good.values()}
    later = {case: meta.case for case, meta in _renames(at_good, at_bad).items()}
    asked = (case for case in folders if matches(case, patterns) or matches(later.get(case, case), patterns))
    if pinned := pin(store, ([pointer.parse(where) for pointer in folders[case]] for case in asked)):
        return pinned
    versions = every_version(store.project)
    if own := [version.commit for version in versions if matches(version.entry.meta.case, patterns)]:
        hint = f" Its first one came with {own[-1][:SHORT_COMMIT]}: give that commit or a later one."
    else:
        hint = suggestion(patterns[0], folders) or f" Only what is committed in {GOLDENS}/ counts."
    raise UsageError(f"{patterns[0]!r} has no golden at --good, {question.good}.{hint}")


def _search_branches(root: Path, good: str, parents: Parents, trials: Trials) -> tuple[Boundary, list[str]]:
    """Search the descendants of the good commit, then the branch that a guilty merge brought in.

    A branch that started before the good commit may fail only because it lacks a change that the golden has. So its
    commits are judged only if its start passes.
    """
    boundary = search(good, parents, trials.judge)
    *doubtful, bad = boundary.suspects
    warnings = []
    for tip in () if doubtful else parents[bad]:
        start = (git(root, "merge-base", good, tip, no=[1]) or b"").decode().strip()  # none for an unrelated history
        if tip in parents or start in ("", tip):
            continue
        branch = _descendants(root, start, tip)
        if trials.judge(tip, 4 * len(branch)) == "good":
            continue
        if trials.verdicts[tip] == "bad" and trials.judge(start, 2 * len(branch)) == "good":
            return _search_branches(root, start, branch, trials)
        warnings.append(
            f"It merges a branch, up to {tip[:SHORT_COMMIT]}, that the golden of --good cannot judge: the branch does "
            f"not run, or fails from its start. To search it, give --good {start[:SHORT_COMMIT]} --bad "
            f"{tip[:SHORT_COMMIT]}."
        )
    return boundary, warnings


def _descendants(root: Path, good: str, bad: str) -> Parents:
    options = ("--ancestry-path", "--topo-order", "--reverse", "--parents")
    rows = (git(root, "rev-list", *options, f"{good}..{bad}", "--") or b"").decode().splitlines()
    return {commit: parents for commit, *parents in map(str.split, rows)}

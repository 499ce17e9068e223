"""Bisecting the releases of a package, with the code and the goldens of the checkout as it is."""

from __future__ import annotations

import dataclasses
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from gm.bisect.index import releases_between
from gm.bisect.overlay import Base, Overlay
from gm.bisect.pinned import Pinned, pin
from gm.bisect.probe import probe, target_of
from gm.bisect.scratch import link, make_project, remove, scratch_folder
from gm.bisect.search import Boundary, in_line, search
from gm.bisect.trials import CannotRun, Trials
from gm.bisect.uv import UvError
from gm.bisect.values import Bisection, BisectListener, Question
from gm.errors import UsageError
from gm.key import Precision
from gm.lanes.choose import Target
from gm.names import matches, suggestion
from gm.requirement import Selector
from gm.result import Result
from gm.schema import BASELINE
from gm.store.git import top_level
from gm.store.store import Store
from gm.workflows.request import Request

_IF_GOOD_FAILS = "If the golden was recorded after the change, swap --good and --bad."
_IF_BAD_PASSES = "Check that the case uses this package, and that `gm verify` fails with this release."


def bisect_releases(store: Store, package: str, question: Question, listener: BisectListener) -> Bisection:
    project, package = store.project, _package_name(package)
    good, bad = _version(question.good), _version(question.bad)
    if good == bad:
        raise UsageError("--good and --bad are the same release.")
    pinned, target = _goldens_of(store, question.request.cases), target_of(project, question, listener)
    index = project.config.lanes[question.lane].index if question.lane else ""
    options = ["--index", index] if index else []
    base = Base.of(target.lane.python or sys.executable)
    between = releases_between(package, min(good, bad), max(good, bad), project.root, options)
    later = [*map(str, sorted(between, reverse=bad < good)), str(bad)]
    with scratch_folder() as scratch:
        listener.tell(f"Environments are built in {scratch}, two at a time, and removed at the end.")
        unclaimed = dataclasses.replace(target, selector=Selector())  # another torch is not what a lane claims
        goldens = [_Goldens(question.request.precisions, pinned)]
        history = _Releases(store, package, scratch, base, options, unclaimed, question.request, goldens)
        trials = Trials(history, listener)
        results = trials.check_good(str(good), len(later), _IF_GOOD_FAILS)
        history.goldens = _narrowed(store, pinned, results, question.request.precisions)
        history.target = _on_same_device(unclaimed, results)
        baselines = {store.show(each.entry) for each in pinned if each.entry.is_baseline}
        if any(result.golden and result.golden not in baselines for result in results):
            trials.check_good(str(good), len(later), _IF_GOOD_FAILS)
        trials.check_bad(str(bad), len(later), _IF_BAD_PASSES)
        boundary = search(str(good), in_line(str(good), later), trials.judge)
        return trials.conclude(boundary, history.warnings_on(boundary))


@dataclass(frozen=True)
class _Goldens:
    """The goldens for some precisions, or for all if none is listed."""

    precisions: tuple[Precision, ...]
    pinned: Sequence[Pinned]
    stand_ins: dict[str, str] = field(default_factory=dict)  # by case: the real path of what is in the baseline's place


@dataclass
class _Releases:
    store: Store
    package: str
    scratch: Path
    base: Base
    options: list[str]
    target: Target
    request: Request
    goldens: list[_Goldens]
    _versions: dict[str, dict[str, str]] = field(default_factory=dict)  # by release: what its overlay holds
    _kept: dict[bool, str] = field(default_factory=dict)  # the last release that failed, and the last that did not

    def title(self, point: str) -> str:
        return f"{self.package} {point}"

    def first_name(self, case: str) -> str:
        return case

    def check(self, point: str, *, diagnose: bool) -> list[Result]:
        lane = msgspec.structs.replace(self.target.lane, python=str(self._overlay(point).python))
        target = dataclasses.replace(self.target, lane=lane)
        results = [result for goldens in self.goldens for result in self._check(goldens, target, diagnose)]
        if self._kept.get(False) == point and any(result.status == "fail" for result in results):
            self._discard(failed=True)
            self._kept[True] = self._kept.pop(False)  # the diagnosis may need it
        return results

    def warnings_on(self, boundary: Boundary) -> Iterator[str]:
        before, after = self._versions[boundary.last_good], self._versions[boundary.suspects[-1]]
        usual = {name: found.version for name, found in self.base.installed.items()}
        old, new = usual | before, usual | after
        others = sorted(name for name in old.keys() & new.keys() if old[name] != new[name] and name != self.package)
        if others:
            listed = ", ".join(f"{name} {old[name]} -> {new[name]}" for name in others)
            yield f"Other packages had to change with it, and may be the cause: {listed}."

    def _overlay(self, release: str) -> Overlay:
        overlay = Overlay(self._folder(release), self.base, self.store.project.root, self.options)
        if release not in self._kept.values():
            self._discard(failed=False)
            self._kept[False] = release
            try:
                self._versions[release] = overlay.build(self.package, release)
            except UvError as error:
                self._discard(failed=False)
                said = f"uv cannot install it for Python {self.base.version}. --lane can choose another Python."
                raise CannotRun(f"{said}\n{error}") from error
        return overlay

    def _discard(self, *, failed: bool) -> None:
        if release := self._kept.pop(failed, None):
            remove(self._folder(release))

    def _folder(self, release: str) -> Path:
        return self.scratch / f"{self.package}-{release}"

    def _check(self, goldens: _Goldens, target: Target, diagnose: bool) -> list[Result]:
        tree, request = self.scratch / "tree", msgspec.structs.replace(self.request, precisions=goldens.precisions)
        try:
            root = _mirror(self.store, goldens.pinned, tree)
            results = probe(root, goldens.pinned, target, request, diagnose=diagnose)
        finally:
            remove(tree)
        return [
            msgspec.structs.replace(r, golden=r.golden and goldens.stand_ins.get(r.case, r.golden)) for r in results
        ]


def _narrowed(
    store: Store, pinned: Sequence[Pinned], at_good: Sequence[Result], asked: tuple[Precision, ...]
) -> list[_Goldens]:
    """One golden for each case and precision, as its baseline, so that no release can select another.

    It is the divergent golden that the good release selected, or else the baseline, with which all others agree.
    """
    by_path = {store.show(each.entry): each for each in pinned}
    baselines = {each.entry.meta.case: each for each in pinned if each.entry.is_baseline}
    passed = [result for result in at_good if result.status == "pass" and result.precision]
    divergent = {(r.case, r.precision): r.golden for r in passed if r.divergent and r.golden and r.form is None}
    if not divergent:
        return [_Goldens(asked, list(baselines.values()))]
    narrowed = []
    for precision in dict.fromkeys(result.precision for result in passed if result.precision):
        paths = {case: path for (case, at), path in divergent.items() if at == precision}
        chosen = baselines | {case: by_path[path] for case, path in paths.items()}
        alone = [Pinned(msgspec.structs.replace(each.entry, name=BASELINE), each.data) for each in chosen.values()]
        narrowed.append(_Goldens((precision,), alone, paths))
    return narrowed


def _on_same_device(target: Target, at_good: Sequence[Result]) -> Target:
    """A torch that does not see the GPU must be skipped, and not judged on the CPU."""
    accelerators = (r.key.backend.replace("rocm", "cuda") for r in at_good if r.key and r.key.backend != "cpu")
    return dataclasses.replace(target, device=target.device or os.environ.get("GM_DEVICE") or next(accelerators, None))


def _mirror(store: Store, pinned: Sequence[Pinned], tree: Path) -> Path:
    """The checkout as links, around a folder of other goldens. Files that name a case by their path are copied."""
    project = store.project
    checkout = top_level(project.root) or project.root
    root = tree / project.root.relative_to(checkout)
    make_project(root)
    tests = {project.root / test.partition("::")[0] for each in pinned if (test := each.entry.meta.test)}
    for file in filter(Path.is_file, {*tests, *project.case_files()}):
        copy = root / file.relative_to(project.root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    link(checkout, tree, Path())
    return root


def _goldens_of(store: Store, patterns: Sequence[str]) -> list[Pinned]:
    cases, broken = store.scan()
    for folder, error in broken.items():
        if matches(folder, patterns):
            raise error
    if pinned := pin(store, (entries for case, entries in cases.items() if matches(case, patterns))):
        return pinned
    hint = suggestion(patterns[0], cases) or " Record it with `gm regenerate`."
    raise UsageError(f"{patterns[0]!r} has no golden.{hint}")


def _package_name(text: str) -> str:
    try:
        return canonicalize_name(text, validate=True)
    except InvalidName as error:
        raise UsageError(f"{text!r} is not a package's name. Give it as pip knows it, without a version.") from error


def _version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion as error:
        raise UsageError(f"{text!r} is not a version. With --package, --good and --bad take one like 2.4.1.") from error

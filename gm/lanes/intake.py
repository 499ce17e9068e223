"""Taking in what a lane hands back, once its probed keys are what was asked and claimed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gm.errors import StoreError
from gm.key import Key
from gm.lanes.choose import Target
from gm.requirement import Selector
from gm.result import Result
from gm.store.atomic import write_atomically
from gm.store.pending import CandidateFile, Pending
from gm.store.store import Store
from gm.workflows.project.lane_status import remember_key
from gm.workflows.request import Policy


@dataclass(frozen=True)
class LaneResults:
    """What one lane hands back at one time."""

    target: Target
    key: Key | None  # as probed there; None if the lane ran nothing
    results: Sequence[Result]
    folder: Path  # holds their candidates until the run ends


def results_only(found: LaneResults, policy: Policy) -> list[Result]:
    """A lane's results without their candidates. Unlike `Intake`, it leaves no trace in the project."""
    results = []
    for result in found.results:
        bare = msgspec.structs.replace(result, lane=found.target.name, candidates=())
        if result.key and not is_as_asked(result.key, found.target):
            bare = _stray(bare, result.key, found.target, policy)
        results.append(bare)
    return results


class Intake:
    """Brings lanes' candidates into the pending folder, and remembers each lane's key for `gm status`."""

    def __init__(self, store: Store, policy: Policy) -> None:
        self._project, self._pending, self._policy = store.project, Pending(store.project.pending), policy
        self._taken: dict[Path, str] = {}  # what this command has brought in, with the hash of its golden

    def take_all(self, found: LaneResults) -> list[Result]:
        if found.key and found.target.name:
            remember_key(self._project, found.target.name, found.key)
        return [self.take(result, found.target, found.folder) for result in found.results]

    def take(self, result: Result, target: Target, source: Path) -> Result:
        result = msgspec.structs.replace(result, lane=target.name)
        try:
            candidates = [CandidateFile.open(source / Path(path).name) for path in result.candidates]
            keys = [result.key, *(c.key for c in candidates if not c.provenance.baseline_only)]
            strays = [key for key in keys if key and not is_as_asked(key, target)]
            strays += [c.key for c in candidates if not Selector(torch=target.selector.torch).matches(c.key)]
            if strays:
                return _stray(result, strays[0], target, self._policy)
            if result.status == "pass" and result.key and not candidates:
                self._withdraw(result.case, result.key, exact=result.match == "exact")
            return msgspec.structs.replace(result, candidates=tuple(str(self._bring(c)) for c in candidates))
        except (OSError, StoreError) as error:
            result, problem = msgspec.structs.replace(result, candidates=()), f"Its candidate was not kept: {error}"
            failed = msgspec.structs.replace(result, status="error", message=problem)
            return failed if self._policy.records else result.warned(problem)

    def _withdraw(self, case: str, key: Key, *, exact: bool) -> None:
        if self._pending.path(case, key) not in self._taken:  # another lane with this key has just failed
            self._pending.withdraw(case, key, exact=exact)

    def _bring(self, candidate: CandidateFile) -> Path:
        """Two lanes can make the same key. Equal bytes share a file, and accept compares those that differ."""
        provenance = candidate.provenance
        first = path = self._pending.path(provenance.case, candidate.key, baseline_only=provenance.baseline_only)
        slug, count = candidate.key.slug, 1
        while self._taken.get(path, provenance.md5) != provenance.md5:
            count += 1
            path = first.with_name(f"{slug}.{count}".join(first.name.rsplit(slug, 1)))
        if path not in self._taken:
            write_atomically(path, candidate.path.read_bytes())
            self._taken[path] = provenance.md5
        return path


def _stray(result: Result, key: Key, target: Target, policy: Policy) -> Result:
    """A test picks its own device, so one that stays on the CPU in a GPU lane is no fault of the lane."""
    is_own_choice = result.test is not None and Selector(torch=target.selector.torch).matches(key)
    if is_own_choice and result.status == "fail" and not policy.records:
        return msgspec.structs.replace(result, candidates=())
    return Result(
        case=result.case,
        test=result.test,
        precision=result.precision,
        form=result.form,
        status="unsupported" if is_own_choice else "refused",
        message=f"it ran on {key.environment}, and not on {target.selector if target.selector else target.device}",
        lane=target.name,
    )


def is_as_asked(key: Key, target: Target) -> bool:
    return target.selector.matches(key) and target.lane.claims(key)

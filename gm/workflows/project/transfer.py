"""Data to and from the remote."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gm.errors import StoreError, UsageError
from gm.names import matches, suggestion
from gm.schema import Entry, Value
from gm.store import remote as network
from gm.store.git import SHORT_COMMIT
from gm.store.history import every_version, pointers_at
from gm.store.lineage import renamed_in
from gm.store.objects import is_whole
from gm.store.store import Store
from gm.workflows.project.size import untracked


class Problem(Value, frozen=True):
    golden: str
    message: str


class Transfer(Value, frozen=True, omit_defaults=False):
    moved: tuple[str, ...]
    total: int
    problems: tuple[Problem, ...]
    earlier: tuple[str, ...] = ()  # versions that only earlier commits point to, as GOLDEN@COMMIT
    lost: tuple[Problem, ...] = ()  # those of them that could not be sent. No check needs them, so they fail nothing


def push(store: Store, patterns: Sequence[str] = ()) -> Transfer:
    """Only whole copies are sent: DVC itself would send a damaged one, and call a missing one done."""
    renamed = renamed_in(pointers_at(store.project, None)).values() if patterns else ()
    former = {name for lineage in renamed if matches(lineage.case, patterns) for name in lineage.names}
    versions = [
        version
        for version in every_version(store.project)
        if version.entry.meta.case in former or matches(version.entry.meta.case, patterns)
    ]
    entries, problems = _entries(store, patterns, [version.entry.meta.case for version in versions])
    in_use = {entry.meta.md5 for entry in entries}
    past = {version.entry.meta.md5: version for version in versions if version.entry.meta.md5 not in in_use}
    absent = absent_from_remote(store, [*entries, *(version.entry for version in past.values())])
    unsent = _send(store, absent)
    moved: dict[bool, list[str]] = {True: [], False: []}
    lost: list[Problem] = []
    for entry in absent:
        version = past.get(entry.meta.md5)
        name = f"{store.show(entry)}@{version.commit[:SHORT_COMMIT]}" if version else store.show(entry)
        if message := unsent.get(entry.meta.md5):
            (lost if version else problems).append(Problem(name, message))
        else:
            moved[version is None].append(name)
    return Transfer(tuple(moved[True]), len(entries), tuple(problems), tuple(moved[False]), tuple(lost))


def _send(store: Store, entries: Sequence[Entry]) -> dict[str, str]:
    """Returns why each object that was not sent was not."""
    dvc = store.require_dvc()
    remote, unsent = dvc.require_remote(), {}
    store.prefetch(entries, from_git=True)  # after a switch of remotes, from the earlier one
    for entry in entries:
        try:
            data = store.read_version(entry)
            store.require_room(entry.meta.case, len(data))
            (remote.folder or dvc.cache).write(entry.meta.md5, data)
        except StoreError as error:
            unsent[entry.meta.md5] = str(error)
        except OSError as error:
            raise StoreError(f"{store.show(entry)} could not be sent to {remote}: {error}") from error
    if remote.folder is None and (ready := {entry.meta.md5 for entry in entries} - unsent.keys()):
        network.push(dvc, remote, ready)
    return unsent


def pull(store: Store, patterns: Sequence[str] = ()) -> Transfer:
    dvc = store.require_dvc()
    entries, problems = _entries(store, patterns)
    store.download(entries)
    moved = []
    for entry in entries:
        data = store.read_local(entry)
        if data is None:
            problems.append(
                Problem(store.show(entry), "The remote has no whole copy. Run `gm push` where it was recorded.")
            )
        elif not is_whole(store.data_path(entry), entry.meta.md5) or not dvc.cache.has(entry.meta.md5):
            try:
                store.check_out(entry, data)
            except OSError as error:
                raise StoreError(f"{store.show(entry)} could not be written: {error.strerror}.") from error
            moved.append(store.show(entry))
    return Transfer(tuple(moved), len(entries), tuple(problems))


def unshared(store: Store, entries: Sequence[Entry]) -> list[Problem]:
    """The goldens that a fresh clone could not read."""
    dvc = store.require_dvc()
    absent = absent_from_remote(store, entries)
    folder, message = dvc.require_remote().folder, "Its data is not on the remote. Run `gm push`."
    if folder and not dvc.git_store and not folder.root.is_dir():
        message = f"The remote's folder {folder.root} is not there. Mount it, or if it is new, run `gm push`."
    problems = [Problem(store.show(entry), message) for entry in absent]
    if kept := dvc.git_store:
        message = f"Its data is not tracked by git. Run `git add {store.project.show(kept.root)}`."
        problems += [Problem(store.show(e), message) for e in untracked(store, entries) if e not in absent]
    return problems


def absent_from_remote(store: Store, entries: Sequence[Entry]) -> list[Entry]:
    dvc = store.require_dvc()
    remote = dvc.require_remote()
    if folder := remote.folder:
        return [entry for entry in entries if not folder.has(entry.meta.md5)]
    absent = network.absent(dvc, remote, [entry.meta.md5 for entry in entries]) if entries else set()
    return [entry for entry in entries if entry.meta.md5 in absent]


def _entries(store: Store, patterns: Sequence[str], former: Sequence[str] = ()) -> tuple[list[Entry], list[Problem]]:
    cases, broken = store.scan()
    require_known(patterns, [*cases, *broken, *former])
    entries = [entry for case, own in cases.items() if matches(case, patterns) for entry in own]
    return entries, [Problem(folder, str(error)) for folder, error in broken.items() if matches(folder, patterns)]


def require_known(patterns: Sequence[str], cases: Collection[str], where: str = "") -> None:
    for pattern in patterns:
        if not any(matches(case, [pattern]) for case in cases):
            raise UsageError(f"No golden is recorded for {pattern!r}{where}.{suggestion(pattern, set(cases))}")

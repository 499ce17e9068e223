"""The goldens of one project. Every read is checked against the pointer, and renaming a pointer commits a write."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from gm.config import Project
from gm.errors import StoreError
from gm.fallback import current
from gm.names import folder_name
from gm.schema import Entry, Golden
from gm.store.atomic import Bytes, read_blocks, write_atomically
from gm.store.download import download
from gm.store.dvc import Dvc, dvc_command
from gm.store.format import decode, md5_of
from gm.store.git import git, tested_commit
from gm.store.objects import Objects, is_whole, md5_of_file, read_if_whole
from gm.store.pointer import DATA_SUFFIX, POINTER_SUFFIX, dump_pointer, parse_pointer, read_pointer

_log = logging.getLogger("gm")
_EDITS = "diff --no-ext-diff --no-color HEAD -- *.py"
_FETCHED_WHOLE = 100e6  # bytes: at 50 MB/s this takes about as long as starting DVC once more


class Store:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.dvc = Dvc.search(project.root)
        self.expected_cases: Sequence[str] | None = None  # those whose data one fetch brings along; None for all
        self._fetch_error: StoreError | None = None
        self._asked_for: set[str] = set()

    @functools.cached_property
    def head(self) -> str | None:
        """The commit to note in a candidate. A check needs no history, so it goes on where git fails."""
        with contextlib.suppress(StoreError):
            return tested_commit(self.project.root)
        return None

    @functools.cached_property
    def edits(self) -> str:
        """A hash of the uncommitted changes to Python files. Empty if there are none, or if git cannot tell."""
        with contextlib.suppress(StoreError):
            if self.head and (changes := git(self.project.root, *_EDITS.split())):
                return md5_of(changes)
        return ""

    def data_path(self, entry: Entry) -> Path:
        return self.project.goldens.joinpath(folder_name(entry.meta.case), entry.name + DATA_SUFFIX)

    def pointer_path(self, entry: Entry) -> Path:
        return self.data_path(entry).with_name(entry.name + POINTER_SUFFIX)

    def show(self, entry: Entry) -> str:
        return f"{self.project.goldens.name}/{folder_name(entry.meta.case)}/{entry.name}{DATA_SUFFIX}"

    def entries(self, case: str) -> list[Entry]:
        """Every golden of a case, current or stale."""
        return self._entries_in(folder_name(case))

    def scan(self) -> tuple[dict[str, list[Entry]], dict[str, StoreError]]:
        """Every case's goldens by case, and the error of each folder that cannot be read."""
        cases, broken = {}, {}
        for folder in sorted(_list(self.project.goldens)):
            try:
                if not folder.startswith(".") and (entries := self._entries_in(folder)):
                    cases[entries[0].meta.case] = entries
            except StoreError as error:
                broken[folder] = error
        return cases, broken

    def read(self, entry: Entry) -> Golden:
        golden = decode(self.read_bytes(entry), self.show(entry))
        if golden.record.key != entry.key:
            raise StoreError(
                f"{self.show(entry)} was recorded on {golden.record.key}, and its pointer says {entry.key}. "
                "Restore the pointer from git."
            )
        return golden

    def read_bytes(self, entry: Entry) -> bytes:
        """The golden's bytes, from wherever a whole copy is. The working file is repaired on the way."""
        data = read_if_whole(self.data_path(entry), entry.meta.md5)
        if data is not None:
            return data
        data = self.read_object(entry.meta.md5)
        if data is None:
            if entry.meta.md5 not in self._asked_for:
                self.prefetch(self._likely_needed_with(entry))
            data = self.read_version(entry)
        with contextlib.suppress(OSError):  # a read-only checkout can still be checked
            self.check_out(entry, data)
        return data

    def read_version(self, entry: Entry) -> bytes:
        """The bytes of a golden from any commit, once `prefetch` has asked for it. The working file is left alone."""
        data = self.read_local(entry)
        if data is not None:
            return data
        if self._fetch_error:
            raise StoreError(f"{self.show(entry)} is not here, and could not be fetched. {self._fetch_error}")
        if self.dvc and not self.dvc.remotes:
            raise StoreError(
                f"{self.show(entry)} is not here, and DVC has no remote to fetch it from. Where it was recorded, run "
                "`gm init --remote URL` with the remote that is used there, and commit .dvc/config."
            )
        raise StoreError(
            f"There is no whole copy of {self.show(entry)} (md5 {entry.meta.md5}) here, in DVC's cache or on the "
            "remote. Where it was recorded, run `gm push` (and commit .dvc/store, if that is the remote). To start "
            "over, delete its pointer and run `gm regenerate`."
        )

    def read_object(self, md5: str) -> bytes | None:
        """A whole copy from the cache, or from a remote that is a folder."""
        return next(filter(None, (objects.read(md5) for objects in self._object_folders())), None)

    def read_local(self, entry: Entry) -> bytes | None:
        """A whole copy that needs no download."""
        return read_if_whole(self.data_path(entry), entry.meta.md5) or self.read_object(entry.meta.md5)

    def is_local(self, entry: Entry) -> bool:
        """Whether `read_local` would find a copy. None is held in memory."""
        return is_whole(self.data_path(entry), entry.meta.md5) or self._has_object(entry.meta.md5)

    def write(self, entry: Entry, data: Bytes | Iterable[Bytes]) -> None:
        """Store a golden. The caller holds the lock. A kill leaves the old golden or the new one."""
        self.require_room(entry.meta.case, entry.size)
        self.put_back(entry, data, dump_pointer(entry))

    def put_back(self, entry: Entry, data: Bytes | Iterable[Bytes], pointer: bytes) -> None:
        """`write`, for a golden that has a pointer already."""
        dvc = self.require_dvc()
        cached = dvc.cache.path(entry.meta.md5)
        try:
            dvc.cache.write(entry.meta.md5, data)
            if dvc.git_store and self.has_room(entry.size):
                dvc.git_store.write(entry.meta.md5, read_blocks(cached))
            self._keep_data(self.pointer_path(entry))
            write_atomically(self.pointer_path(entry), pointer)
        except OSError as error:
            raise StoreError(f"{self.show(entry)} could not be written, and is as it was: {error}") from error
        with contextlib.suppress(OSError):  # the write is committed, and the next read makes the working file
            self._write_working_file(entry, read_blocks(cached))

    def copy(self, pointer: Path, entry: Entry) -> None:
        """Store the golden of a pointer as another case's. The caller holds the lock. No data need be at hand."""
        try:
            self._keep_data(pointer)
            write_atomically(self.pointer_path(entry), dump_pointer(entry))
        except OSError as error:
            raise StoreError(f"{self.show(entry)} could not be written: {error}. Run the command again.") from error

    def remove(self, pointer: Path) -> None:
        """Remove a golden, and keep its data in the cache. The caller holds the lock."""
        self._keep_data(pointer)
        self.move_aside_if_unknown(pointer.with_suffix(""))
        pointer.with_suffix("").unlink(missing_ok=True)
        pointer.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the folder holds other goldens
            pointer.parent.rmdir()

    def pointers_in(self, folder: str) -> list[Path]:
        directory = self.project.goldens / folder
        return [directory / name for name in sorted(_list(directory)) if name.endswith(POINTER_SUFFIX)]

    def check_out(self, entry: Entry, data: Bytes) -> None:
        """Make the working file and the cache hold a golden, as `dvc pull` would."""
        if self.dvc:
            self.dvc.cache.write(entry.meta.md5, data, durable=False)
        self._write_working_file(entry, data)

    def move_aside_if_unknown(self, path: Path) -> None:
        """Keep a working file whose bytes exist nowhere else."""
        try:
            md5 = md5_of_file(path)
        except FileNotFoundError:
            return
        if not self._has_object(md5):
            aside = self.aside(path, f"{md5}{DATA_SUFFIX}")
            aside.parent.mkdir(parents=True, exist_ok=True)
            path.replace(aside)
            shown = self.project.show
            _log.warning("%s did not match its pointer. It was moved to %s.", shown(path), shown(aside))

    def aside(self, path: Path, name: str) -> Path:
        """Where to keep a file of a case's folder that would otherwise be lost."""
        return self.project.goldens / ".aside" / path.parent.name / name

    def download(self, entries: Sequence[Entry], *, from_git: bool = False) -> None:
        """Bring the data that is not at hand into the cache, in one batch.

        `from_git` also looks in the history of `.dvc/store`. A check does not, so that a broken remote is noticed.
        """
        absent = {entry.meta.md5 for entry in entries if not self.is_local(entry)} - self._asked_for
        self._asked_for |= absent
        if absent and self.dvc:
            download(self.dvc, absent, from_git=from_git)

    def prefetch(self, entries: Sequence[Entry], *, from_git: bool = False) -> None:
        """`download`, with any failure left for the read of each golden that it concerns."""
        if self._fetch_error is None:  # one slow failure is enough
            try:
                self.download(entries, from_git=from_git)
            except StoreError as error:
                self._fetch_error = error

    def why_read_only(self) -> str | None:
        """Why this is a machine that only makes candidates, if it is one."""
        if dvc_command() is None:
            return "DVC is not installed"
        return (
            None
            if not self.project.goldens.exists() or os.access(self.project.goldens, os.W_OK)
            else "the checkout is read-only"
        )

    def require_dvc(self) -> Dvc:
        if self.dvc is None:
            raise StoreError(f"{self.project.root} is not set up to store goldens. Run `gm init` there.")
        return self.dvc

    def has_room(self, size: int) -> bool:
        return not (self.dvc and self.dvc.git_store) or size <= self.project.config.max_git_mb * 1e6

    def require_room(self, case: str, size: int) -> None:
        most = self.project.config.max_git_mb
        if not self.has_room(size):
            raise StoreError(
                f"The golden of {case} is {size / 1e6:.1f} MB, and the default remote lives in git, where the limit is "
                f"{most:g} MB. Keep less of it with `compare=gm.Sketch()`, or use a remote: `gm init --remote URL`."
            )

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Exclude other writers."""
        return self.require_dvc().lock("gm", f"Goldens cannot be written in {self.project.root}")

    def _entries_in(self, folder: str) -> list[Entry]:
        entries = []
        for path in self.pointers_in(folder):
            source = f"{self.project.goldens.name}/{folder}/{path.name}"
            try:
                entry = parse_pointer(read_pointer(path), path.name.removesuffix(POINTER_SUFFIX), source)
            except FileNotFoundError:  # pruned by another process since the listing
                continue
            except OSError as error:
                raise StoreError(f"{source} cannot be read: {error}") from error
            if folder_name(entry.meta.case) != folder:
                raise StoreError(
                    f"{source} belongs to the case {entry.meta.case!r}. If that case was renamed, run "
                    "`gm mv OLD NEW`, which also takes pointers from here. Else move the pointer back."
                )
            entries.append(entry)
        return entries

    def _write_working_file(self, entry: Entry, data: Bytes | Iterable[Bytes]) -> None:
        self.move_aside_if_unknown(self.data_path(entry))
        write_atomically(self.data_path(entry), data, durable=False)

    def _has_object(self, md5: str) -> bool:
        return any(objects.has(md5) for objects in self._object_folders())

    def _object_folders(self) -> list[Objects]:
        if self.dvc is None:
            return []
        return [self.dvc.cache, *filter(None, (remote.folder for remote in self.dvc.remotes))]

    def _keep_data(self, pointer: Path) -> None:
        """The working file may be the only copy of the golden that is being replaced."""
        with contextlib.suppress(FileNotFoundError):
            working = pointer.with_suffix("")
            if (md5 := md5_of_file(working)).encode() in pointer.read_bytes():
                self.require_dvc().cache.write(md5, read_blocks(working))

    def _likely_needed_with(self, entry: Entry) -> list[Entry]:
        others: list[Entry] = []
        for case in self.scan()[0] if self.expected_cases is None else self.expected_cases:
            with contextlib.suppress(StoreError):  # reported when that case is checked
                others += current(self.entries(case))
        if sum(other.size for other in others) > _FETCHED_WHOLE:
            others = [other for other in others if other.is_baseline or other.key.platform == entry.key.platform]
        return [entry, *others]


def _list(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise StoreError(f"{folder} cannot be listed: {error}") from error

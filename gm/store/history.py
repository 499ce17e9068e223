"""Pointers as git and the working tree hold them. One that cannot be parsed spoils only itself."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gm.config import GOLDENS, Project
from gm.errors import StoreError
from gm.names import folder_name
from gm.schema import Entry
from gm.store.atomic import write_atomically
from gm.store.format import md5_of
from gm.store.git import Commit, commits, files_at, head_commit, read_blobs
from gm.store.pointer import POINTER_SUFFIX, parse_pointer
from gm.store.store import Store


@dataclass(frozen=True)
class Pointer:
    """A pointer's file, not yet parsed."""

    folder: str
    name: str
    text: bytes

    @classmethod
    def at(cls, path: str, text: bytes) -> Pointer:
        """A checkout on Windows may have other line ends than the commit, and an editor may add a byte-order mark."""
        folder, file = path.split("/")[-2:]
        return cls(
            folder, file.removesuffix(POINTER_SUFFIX), text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        )

    def parse(self, where: str = "") -> Entry:
        source = f"{GOLDENS}/{self.folder}/{self.name}{POINTER_SUFFIX}{where}"
        entry = parse_pointer(self.text, self.name, source)
        if folder_name(entry.meta.case) != self.folder:
            raise StoreError(f"{source} belongs to the case {entry.meta.case!r}, and is in another's folder.")
        return entry

    @property
    def entry(self) -> Entry | None:
        try:
            return self.parse()
        except StoreError:
            return None


Pointers = dict[str, dict[str, Pointer]]  # by folder, then by name


@dataclass(frozen=True)
class Version:
    entry: Entry
    commit: str


def pointers_at(project: Project, commit: str | None) -> Pointers:
    """The pointers of a commit, or of the working tree."""
    if commit is None:
        paths = project.goldens.glob(f"*/*{POINTER_SUFFIX}")
        texts = {project.show(path): path.read_bytes() for path in paths}
    else:
        blobs = {path: blob for path, blob in files_at(project.root, commit, GOLDENS).items() if _is_pointer(path)}
        contents = read_blobs(project.root, blobs.values())
        texts = {path: contents[blob] for path, blob in blobs.items()}
    found: Pointers = {}
    for pointer in (Pointer.at(path, texts[path]) for path in sorted(texts) if _is_pointer(path)):
        found.setdefault(pointer.folder, {})[pointer.name] = pointer
    return found


def case_in(pointers: Iterable[Pointer]) -> str:
    """The case that a folder's pointers name, or the folder's own name if none can be read."""
    listed = list(pointers)
    return next((entry.meta.case for pointer in listed if (entry := pointer.entry)), listed[0].folder)


def revisions(
    project: Project, folders: Sequence[str] = ()
) -> Iterator[tuple[Commit, list[tuple[Pointer | None, Pointer | None]]]]:
    """Each commit that changed pointers, newest first, with each before and after. No `folders` stands for all."""
    history = commits(project.root, *([f"{GOLDENS}/{folder}" for folder in folders] or [GOLDENS]))
    edits = [[edit for edit in commit.edits if _is_pointer(edit.path)] for commit in history]
    texts = read_blobs(project.root, (blob for own in edits for edit in own for blob in (edit.old, edit.new) if blob))

    def pointer(path: str, blob: str | None) -> Pointer | None:
        return Pointer.at(path, texts[blob]) if blob else None

    for commit, own in zip(history, edits, strict=True):
        if own:
            yield commit, [(pointer(edit.path, edit.old), pointer(edit.path, edit.new)) for edit in own]


def every_version(project: Project) -> list[Version]:
    """Every golden that HEAD or an ancestor points to, with the commit that brought it in."""
    return [
        Version(entry, commit.id)
        for commit, pairs in revisions(project)
        for _, new in pairs
        if new and (entry := new.entry)
    ]


def keep_uncommitted(store: Store, paths: Iterable[Path]) -> list[str]:
    """Copy aside the pointers that git could not bring back. Returns the copies."""
    head, kept = head_commit(store.project.root), []
    committed = pointers_at(store.project, head) if head else {}
    for path in filter(Path.exists, paths):
        pointer = Pointer.at(path.as_posix(), path.read_bytes())
        if committed.get(pointer.folder, {}).get(pointer.name) != pointer:
            copy = store.aside(path, f"{path.name}.{md5_of(pointer.text)}")
            write_atomically(copy, pointer.text)
            kept.append(store.project.show(copy))
    return kept


def _is_pointer(path: str) -> bool:
    *_, top, folder, file = ["", "", *path.split("/")]
    return top == GOLDENS and not folder.startswith(".") and file.endswith(POINTER_SUFFIX)

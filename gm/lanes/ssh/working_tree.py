"""The files that an ssh lane is sent, and what each of them holds.

It gets those of the whole repository and its submodules, also if the project is in a subfolder. Each checkout has its
own far copy, and a run that starts while that is in use gets a second one.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gm.config import Project
from gm.errors import UsageError
from gm.lanes.portable.mirror import LINK, contents, to_wire
from gm.lanes.portable.wire import CHUNK
from gm.store.atomic import TEMPORARY_SUFFIX, write_atomically
from gm.store.dvc_outputs import outputs_of
from gm.store.git import in_repository, listed_files, top_level
from gm.store.pointer import POINTER_SUFFIX

_OWN_FOLDERS = (".git", ".dvc", ".lanes", ".pending", ".aside", "__pycache__")  # .dvc can hold a remote's password
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_SETTLED_SECONDS = 2  # FAT's clock, the coarsest: a younger file could change again and keep its time


@dataclass(frozen=True)
class SourceFile:
    path: Path
    contents: str  # as a listing gives them

    @property
    def link(self) -> str | None:
        return self.contents.removeprefix(LINK) if self.contents.startswith(LINK) else None


@dataclass(frozen=True)
class WorkingTree:
    """A whole repository, since a project in a subfolder may import from its neighbours. Names start at its top."""

    root: str
    scratch: str  # gm's files lie inside the project there too, where a launcher's container sees them
    sources: dict[str, SourceFile]

    @property
    def code(self) -> str:
        return f"{self.scratch}/gm"

    @classmethod
    def of(cls, project: Project, globs: Sequence[str], code: Path) -> WorkingTree:
        root = project.root.resolve()
        top = top_level(root) or root
        paths = set(_files(top))
        if not any(path.is_relative_to(root) for path in paths):  # the repository around it ignores it
            top, paths = root, set(_walk(root))
        paths, data = _chosen(project, top, paths, globs)
        scratch = (root / project.scratch.relative_to(project.root)).relative_to(top).as_posix()
        hashes, sources = _Hashes(code.parent / "hashes.json"), dict[str, SourceFile]()
        for path in paths:
            name = path.relative_to(top)
            if path.is_symlink() and not (path in data and path.is_file()):
                sources[name.as_posix()] = SourceFile(path, LINK + to_wire(_target(path, top)))
            elif path.is_file():
                sources[name.as_posix()] = SourceFile(path, hashes.contents(path))
        for path in _walk(code):
            sources[f"{scratch}/gm/{path.relative_to(code).as_posix()}"] = SourceFile(path, hashes.contents(path))
        hashes.save()
        return cls(to_wire(root.relative_to(top).as_posix()), to_wire(scratch), _without_shadowed_links(sources))


def _chosen(project: Project, top: Path, paths: set[Path], globs: Sequence[str]) -> tuple[set[Path], set[Path]]:
    """All that is sent, and the part of it that goes as files even where it is links, as DVC's data can be."""
    root = project.root.resolve()
    left_out = {path for glob in globs if glob.startswith("!") for path in _matching(root, glob[1:])}

    def is_wanted(path: Path) -> bool:
        is_inside = path.is_relative_to(top) and set(path.relative_to(top).parts).isdisjoint(_OWN_FOLDERS)
        return is_inside and left_out.isdisjoint([path, *path.parents])

    data = {file for path in filter(is_wanted, paths) for output in _dvc_outputs(path) for file in _walk(output)}
    for glob in (glob for glob in globs if not glob.startswith("!")):
        if not (matches := _matching(root, glob)):
            raise UsageError(f"Its `send` names {glob!r}, and nothing in {root} matches that.")
        data |= {file for path in matches for file in _walk(path)}
    data |= {root / path.relative_to(project.root) for path in project.case_files()}
    return set(filter(is_wanted, paths | data)), data


def _files(folder: Path) -> Iterator[Path]:
    """What git tracks or would add, with the same of each submodule. Without git, everything."""
    if not in_repository(folder):
        yield from _walk(folder)
        return
    tracked, new = (listed_files(folder, *kind) for kind in (["--cached"], ["--others", "--exclude-standard"]))
    environments = {path.parent for path in new if path.name == _ENVIRONMENT_MARKS[0]} - {folder}
    for path in (*tracked, *(path for path in new if environments.isdisjoint(path.parents))):
        if path.parent.resolve() != path.parent:  # its folder has become a link
            continue
        if path.is_symlink() or not path.is_dir():
            yield path
        elif (path / ".git").exists():
            yield from _files(path)


def _walk(path: Path, *, is_start: bool = True) -> Iterator[Path]:
    if not path.is_dir() or (path.is_symlink() and not is_start):
        yield path
    elif is_start or not (path.name in _OWN_FOLDERS or any((path / mark).exists() for mark in _ENVIRONMENT_MARKS)):
        for inner in (inner for inner in path.iterdir() if inner.suffix != TEMPORARY_SUFFIX):
            yield from _walk(inner, is_start=False)


def _dvc_outputs(path: Path) -> list[Path]:
    """The files and folders that a `.dvc` file or a `dvc.lock` stands for, goldens among them."""
    if path.name.endswith(POINTER_SUFFIX):
        return [path.with_suffix("")]
    return [Path(os.path.normpath(path.parent / output.name)) for output in outputs_of(path)]


def _matching(root: Path, glob: str) -> list[Path]:
    return [Path(os.path.normpath(path)) for path in root.glob(glob)]


def _target(link: Path, top: Path) -> str:
    """A link into the tree stays inside the copy."""
    target = os.readlink(link)  # noqa: PTH115 (which would tidy it)
    is_inward = Path(target).is_absolute() and link.resolve().is_relative_to(top)
    return os.path.relpath(link.resolve(), link.parent) if is_inward else target


def _without_shadowed_links(sources: dict[str, SourceFile]) -> dict[str, SourceFile]:
    """A link to a folder gives way to data that is sent from behind it."""
    folders = {parent.as_posix() for name in sources for parent in Path(name).parents}
    return {to_wire(name): sources[name] for name in sorted(sources.keys() - folders)}


class _Hashes:
    """Remembers each file's hash by its size and times, so that large data is read only when it changes."""

    def __init__(self, path: Path) -> None:
        self._path, self._before, self._now = path, dict[str, str](), dict[str, str]()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._before = msgspec.json.decode(path.read_bytes(), type=dict[str, str])

    def contents(self, path: Path) -> str:
        found = path.stat()
        stamp = f"{os.fsencode(path)!r} {found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
        is_settled = time.time() - found.st_ctime > _SETTLED_SECONDS
        if (sha256 := self._before.get(stamp)) is None:
            hashed = hashlib.sha256()
            with path.open("rb") as file:
                while chunk := file.read(CHUNK):
                    hashed.update(chunk)
            sha256 = hashed.hexdigest()
        if is_settled:
            self._now[stamp] = sha256
        return contents(sha256, is_executable=is_executable(path))

    def save(self) -> None:
        write_atomically(self._path, msgspec.json.encode(self._now), durable=False)


def is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)

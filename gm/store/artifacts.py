"""Finding candidates in what CI hands out: folders, zip and tar files, and archives within those.

A member's name is only ever shown. It is unpacked under a number, so no name can decide where a file is written.
"""

from __future__ import annotations

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from gm.errors import StoreError, UsageError
from gm.store.pointer import DATA_SUFFIX

MAX_BYTES = 1_000_000_000  # a hundred goldens of the largest size that the default remote takes
MAX_MEMBERS = 50_000  # a thousand cases, at four precisions with a baseline, from ten lanes
_MAX_DEPTH = 4  # a tar file, in an artifact's zip, in a zip of all artifacts, and one to spare
_MAX_READ = 1_000_000  # tarfile reads a member's name and attributes in one piece, and gm its data in smaller ones
_DECOMPRESSORS: dict[bytes, Callable[[Path], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.GzipFile,
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
# zipfile raises RuntimeError for an encrypted member, and its subclass for an unknown compression.
_UNREADABLE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for a folder, a link or a device


class _Metered(io.BufferedReader):
    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= _MAX_READ:
            raise ValueError(f"a member's header is over {_MAX_READ / 1e6:g} MB")
        return super().read(size)


@contextlib.contextmanager
def gathered(sources: Sequence[Path]) -> Iterator[dict[Path, str]]:
    """Each candidate's file, with its name for people. Those from archives last as long as the context."""
    with tempfile.TemporaryDirectory(prefix="gm-") as folder:
        gatherer = _Gatherer(Path(folder))
        for source in sources:
            gatherer.add(source)
        yield gatherer.found


class _Gatherer:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._bytes, self._members = scratch, 0, 0
        self.found: dict[Path, str] = {}

    def add(self, source: Path) -> None:
        if source.is_dir():
            paths = [path for path in sorted(source.rglob("*")) if is_artifact(path.name) and path.is_file()]
        elif source.is_file():
            paths = [source]
        else:
            raise UsageError(f"{source} is no file or folder. Give a folder of candidates, or a zip or tar file.")
        for path in paths:
            self._take(path.resolve(), str(path), depth=0)

    def _take(self, path: Path, name: str, depth: int) -> None:
        if name.endswith(DATA_SUFFIX):
            self.found.setdefault(path, name)
            return
        if depth == _MAX_DEPTH:
            raise _too_much(name, f"is an archive within {_MAX_DEPTH} others")
        if path.stat().st_size > MAX_BYTES:
            raise _too_much(name, f"is over {MAX_BYTES / 1e6:,g} MB")
        try:
            for member in _members(path, name):
                inner = f"{name}!{member.name}"
                self._count(name, member.size)
                if member.open and is_artifact(member.name) and (stream := member.open()):
                    target = self._scratch / str(self._members)
                    with stream, target.open("xb") as file:
                        shutil.copyfileobj(stream, file, _MAX_READ // 4)
                    self._take(target, inner, depth + 1)
        except UsageError:
            raise
        except (*_UNREADABLE, OSError) as error:
            raise StoreError(f"{name} cannot be unpacked ({error}). Download it again.") from error

    def _count(self, archive: str, size: int) -> None:
        """Neither format yields more of a member than the size that it states."""
        self._bytes, self._members = self._bytes + max(size, 0), self._members + 1
        if self._bytes > MAX_BYTES:
            raise _too_much(archive, f"would bring what is unpacked to over {MAX_BYTES / 1e6:,g} MB")
        if self._members > MAX_MEMBERS:
            raise _too_much(archive, f"would bring what is unpacked to over {MAX_MEMBERS:,} files")


def _members(path: Path, name: str) -> Iterator[_Member]:
    """Tar is tried first: a tar file that ends with a zip file also passes for one."""
    with _decompressed(path) as stream:
        if tar := _as_tar(stream):
            for info in tar:
                yield _Member(info.name, info.size, functools.partial(tar.extractfile, info) if info.isfile() else None)
            return
    if not zipfile.is_zipfile(path):
        raise UsageError(
            f"{name} is not a candidate, a zip file or a tar file. If it was cut short, download it again."
        )
    with zipfile.ZipFile(path) as archive:
        for item in archive.infolist():
            opener = None if item.is_dir() else functools.partial(archive.open, item)
            yield _Member(item.filename, item.file_size, opener)


def _decompressed(path: Path) -> _Metered:
    with path.open("rb") as file:
        start = file.read(max(map(len, _DECOMPRESSORS)))
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), io.FileIO)
    return _Metered(opener(path))


def _as_tar(stream: _Metered) -> tarfile.TarFile | None:
    try:
        return tarfile.TarFile(fileobj=stream)
    except tarfile.ReadError:
        return None


def is_artifact(name: str) -> bool:
    """macOS adds a `._` twin of each file to its archives."""
    return name.endswith((DATA_SUFFIX, *_ARCHIVES)) and not PurePosixPath(name).name.startswith("._")


def _too_much(archive: str, problem: str) -> UsageError:
    return UsageError(f"{archive} {problem}. If you trust it, unpack it yourself and give the folder.")

"""Writing a file so that a kill at any moment leaves the old contents or the new."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

TEMPORARY_SUFFIX = ".gm-tmp"
_BLOCK = 1 << 20  # bytes: larger blocks are read no faster

Bytes = bytes | bytearray | memoryview


def write_atomically(
    path: Path, data: Bytes | Iterable[Bytes], *, durable: bool = True, mode: int | None = None
) -> None:
    """Write `data`, which may come in pieces.

    `durable=False` skips the flush to disk, for a file that can be made again from another.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.urandom(8).hex()}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("xb") as file:
            for piece in [data] if isinstance(data, (bytes, bytearray, memoryview)) else data:
                file.write(piece)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if mode is not None:
            set_mode(temporary, mode)
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def rewrite(path: Path, data: bytes) -> None:
    """Write a file that people also edit. A link to it stays a link, and it keeps its mode."""
    write_atomically(path.resolve(), data, mode=stat.S_IMODE(path.stat().st_mode) if path.exists() else None)


def set_mode(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # a teammate's folder, or a file system without modes
        path.chmod(mode)


def read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            yield block


def make_ignored(folder: Path) -> None:
    """A folder that git leaves out, whatever the project's own rules are."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")

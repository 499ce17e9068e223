"""A folder of files named by their hash, in the layout of DVC's cache and of its local remotes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gm.store.atomic import Bytes, read_blocks, set_mode, write_atomically
from gm.store.format import md5_of, md5_of_pieces

# What DVC 3.67 makes under `shared = group`, whatever the umask.
_SHARED_FOLDER, _SHARED_FILE = 0o2775, 0o444


@dataclass(frozen=True)
class Objects:
    root: Path
    is_shared: bool = field(default=False, compare=False)  # with the user's group

    def path(self, md5: str) -> Path:
        return self.root / "files" / "md5" / md5[:2] / md5[2:]

    def has(self, md5: str) -> bool:
        """Whether the object is there and whole. DVC itself does not notice damage."""
        return is_whole(self.path(md5), md5)

    def read(self, md5: str) -> bytes | None:
        return read_if_whole(self.path(md5), md5)

    def write(self, md5: str, data: Bytes | Iterable[Bytes], *, durable: bool = True) -> None:
        """Add the object, or repair it."""
        if self.has(md5):
            return
        path = self.path(md5)
        if self.is_shared:
            _make_shared(path.parent)
        write_atomically(path, data, durable=durable, mode=_SHARED_FILE if self.is_shared else None)


def _make_shared(folder: Path) -> None:
    if not folder.parent.exists():
        _make_shared(folder.parent)
    folder.mkdir(exist_ok=True)
    set_mode(folder, _SHARED_FOLDER)


def md5_of_file(path: Path) -> str:
    return md5_of_pieces(read_blocks(path))


def is_whole(path: Path, md5: str) -> bool:
    try:
        return md5_of_file(path) == md5
    except OSError:
        return False


def read_if_whole(path: Path, md5: str) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    return data if md5_of(data) == md5 else None

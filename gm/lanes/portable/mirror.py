"""The far copy of a working tree. A journal says what gm put there, and nothing else is ever deleted."""

import contextlib
import hashlib
import json
import os
import stat
import time
from pathlib import Path

from gm.lanes.portable.wire import Wire

LINK = "link to "  # starts the contents of a symbolic link in a listing


def contents(sha256: str, *, is_executable: bool) -> str:
    """What a listing says of a file."""
    return sha256[:32] + "x" * is_executable


def listing_hash(listing: "dict[str, str]") -> str:
    return hashlib.sha256(json.dumps(listing, sort_keys=True).encode()).hexdigest()


def to_wire(name: str) -> str:
    """Names travel as their bytes, whatever the locale of each side."""
    return os.fsencode(name).decode("utf-8", "surrogateescape")


def from_wire(name: str) -> str:
    return os.fsdecode(name.encode("utf-8", "surrogateescape"))


class Mirror:
    def __init__(self, folder: Path) -> None:
        self.tree = folder / "tree"
        self.aside = folder / "aside" / time.strftime("%Y%m%d-%H%M%S")
        self._journal = folder / "sent.jsonl"
        self._sent: dict[str, tuple[str, str | None]] = {}  # contents and stamp, by name
        self.tree.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            for line in self._journal.read_text().splitlines():
                with contextlib.suppress(ValueError):  # cut short by a kill or a full disk
                    name, held, stamp = json.loads(line)
                    self._sent[name] = held, stamp

    def listing(self) -> "dict[str, str]":
        """The contents of each file that was sent. They are empty if it has changed here since."""
        return {name: held if self._is_as_sent(name) else "" for name, (held, _) in self._sent.items()}

    def remove(self, name: str) -> None:
        path = self._path(name)
        if self._stamp(name) is not None:
            self._clear(name)
            with contextlib.suppress(OSError):  # the first folder that holds something ends it
                while path.parent != self.tree:
                    path = path.parent
                    path.rmdir()
        self._sent.pop(name, None)

    def receive(self, wire: Wire, name: str, *, is_executable: bool) -> None:
        sha256 = wire.receive_file(self._vacated(name), is_executable=is_executable)
        self._note(name, contents(sha256, is_executable=is_executable))

    def link(self, name: str, target: str) -> None:
        self._vacated(name).symlink_to(from_wire(target))
        self._note(name, LINK + target)

    def save(self) -> None:
        """Write the journal anew, without what has been replaced or removed."""
        fresh = self._journal.with_suffix(".new")
        fresh.write_text("\n".join(json.dumps([name, *about]) for name, about in self._sent.items()))
        fresh.replace(self._journal)

    def _note(self, name: str, held: str) -> None:
        self._sent[name] = held, self._stamp(name)
        with self._journal.open("a") as journal:
            journal.write("\n" + json.dumps([name, *self._sent[name]]))

    def _vacated(self, name: str) -> Path:
        """A free path whose parents are real folders, so that nothing is written through a link."""
        parts = name.split("/")
        for parent in ("/".join(parts[:count]) for count in range(1, len(parts))):
            if self._path(parent).is_symlink() or not self._path(parent).is_dir():
                self._clear(parent)
                self._path(parent).mkdir()
        self._clear(name)
        return self._path(name)

    def _clear(self, name: str) -> None:
        path, kept = self._path(name), self.aside / from_wire(name)
        if self._is_as_sent(name):
            path.unlink()
        elif os.path.lexists(path):
            kept.parent.mkdir(parents=True, exist_ok=True)
            while os.path.lexists(kept):
                kept = kept.with_name(kept.name + "~")
            path.rename(kept)

    def _is_as_sent(self, name: str) -> bool:
        stamp = self._stamp(name)
        return stamp is not None and name in self._sent and self._sent[name][1] == stamp

    def _stamp(self, name: str) -> "str | None":
        """None if nothing is there, or only behind a link."""
        path = self._path(name)
        try:
            found = path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if path.parent.resolve() != path.parent:
            return None
        return f"{stat.filemode(found.st_mode)} {found.st_size} {found.st_mtime_ns}"

    def _path(self, name: str) -> Path:
        return self.tree / from_wire(name)

"""The copies of tensors that gm keeps. Large ones go to a temporary file, so that dozens of them take little memory.

Such a copy is an ordinary tensor over a mapping of that file. The system reads its pages when they are used, and may
drop them at any time.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import IO, Any

import torch
from torch import Tensor

_SMALL = 1 << 18  # bytes: a thousand such tensors take no more than the budget, so they are not counted
_LARGE = 32 << 20  # bytes: from here on, the twenty copies that a recording makes of a tensor would exceed the budget
_BUDGET = 256 << 20  # bytes of copies that stay in memory: about what importing torch takes
_FILE = 256 << 20  # bytes at least, since each file holds two of the 1,024 descriptors that a process often has
_FREE_DISK = 1 << 30  # bytes that are left for the candidate and for other programs
_ALIGNMENT = 64  # bytes, as torch's own allocator has


class _File(mmap.mmap):
    """It has no name, so it is gone with its last tensor, or with the process however that ends."""

    handle: IO[bytes]
    owner: int  # the process that may add to it, which a forked one must not

    @classmethod
    def of(cls, size: int) -> _File:
        with contextlib.ExitStack() as stack:
            handle = stack.enter_context(tempfile.TemporaryFile(dir=_folder()))
            handle.truncate(size)
            file = cls(handle.fileno(), size)
            weakref.finalize(file, stack.pop_all().close)
        file.handle, file.owner = handle, os.getpid()
        return file

    def has_room(self, size: int) -> bool:
        return self.owner == os.getpid() and self.handle.tell() + size <= len(self)

    def add(self, parts: Iterable[Any], size: int) -> Tensor:
        """Written and not assigned, since a full disk would kill a process that writes through the mapping."""
        start = self.handle.tell()
        self.handle.writelines(parts)
        self.handle.flush()
        self.handle.seek(-size % _ALIGNMENT, os.SEEK_CUR)
        return torch.frombuffer(self, dtype=torch.uint8, offset=start, count=size)


_files: weakref.WeakValueDictionary[int, _File] = weakref.WeakValueDictionary()
_in_memory = 0  # bytes of the counted copies
_lock = threading.RLock()


def page_out() -> None:
    """Give back the memory of the pages that have been read. They are read again when they are needed."""
    for file in list(_files.values()) if _files and hasattr(mmap, "MADV_DONTNEED") else ():
        file.madvise(mmap.MADV_DONTNEED)


def is_too_large(size: int) -> bool:
    """Whether a further copy of so many bytes belongs in a file."""
    return size >= _LARGE or (size >= _SMALL and _in_memory + size > _BUDGET)


def counted(tensor: Tensor) -> Tensor:
    """Charge a copy that stays in memory to the budget, for as long as it lives."""
    if (size := tensor.numel() * tensor.element_size()) >= _SMALL:
        _charge(size)
        weakref.finalize(tensor, _charge, -size)
    return tensor


def spilled(parts: Iterable[Any], size: int) -> Tensor | None:
    """These buffers, of `size` bytes in all, as a flat uint8 tensor in a file. None if no disk has room."""
    with _lock, contextlib.suppress(OSError):
        if shutil.disk_usage(_folder()).free > size + _FREE_DISK:
            file = next((each for each in _files.values() if each.has_room(size)), None) or _File.of(max(size, _FILE))
            _files[id(file)] = file
            return file.add(parts, size)
    return None


def _charge(size: int) -> None:
    global _in_memory
    _in_memory += size


def _folder() -> str:
    """Many Linux systems keep /tmp in memory, and /var/tmp on a disk."""
    return "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()

"""The folder that a bisection works in, outside the user's checkout, and the links from it back to that checkout."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import platformdirs

from gm.config import GOLDENS

# Through a link to one of these, a run would write into the checkout or load bytecode of other code.
_NEVER_LINKED = {".git", ".dvc", ".lanes", ".pending", ".aside", ".pytest_cache", "__pycache__"}


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """In the user's cache, since the temporary folder is often in memory. What a killed run left there goes too."""
    parent = platformdirs.user_cache_path("gm").resolve() / "bisect"
    parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with filelock.FileLock(parent.with_suffix(".lock")):
            for left in parent.iterdir():
                with contextlib.suppress(OSError), filelock.FileLock(left / "lock", timeout=0):
                    remove(left)
            folder = Path(tempfile.mkdtemp(dir=parent, prefix=""))
            stack.enter_context(filelock.FileLock(folder / "lock"))
            stack.callback(remove, folder)
        yield folder


def remove(path: Path) -> None:
    """Never follows a link."""
    if path.is_symlink() or path.is_file():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def make_project(root: Path) -> None:
    """Give a scratch project a real folder for its goldens, before anything is linked into it."""
    if (root / GOLDENS).is_symlink():
        (root / GOLDENS).unlink()
    (root / GOLDENS).mkdir(parents=True, exist_ok=True)


def link(source: Path, tree: Path, name: Path) -> None:
    """Let a scratch tree see `source / name`, wherever the tree has nothing of its own."""
    theirs, ours = source / name, tree / name
    if _NEVER_LINKED.intersection(name.parts) or not is_writable_place(tree, name):
        return
    if not os.path.lexists(ours):
        ours.parent.mkdir(parents=True, exist_ok=True)
        ours.symlink_to(theirs)
    elif ours.is_dir() and not ours.is_symlink() and theirs.is_dir():
        for child in theirs.iterdir():
            link(source, tree, name / child.name)


def is_writable_place(tree: Path, name: Path) -> bool:
    """Whether no file is in the way of a path, and no link would lead a write out of the tree."""
    above = [tree / parent for parent in name.parents]
    return ".." not in name.parts and not any(folder.is_symlink() or folder.is_file() for folder in above)

"""Telling that a file which a case misses is one that DVC tracks."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from gm.config import Project
from gm.errors import GmError
from gm.store.dvc_outputs import LOCK, outputs_of

_WORDS = 200  # of a message: libraries name the file in their first sentences
_NAME = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|([^\s'"(),]*[./][^\s'"(),]*\w)""")


def pull_hint(error: BaseException) -> str | None:
    """The `dvc pull` that would bring what an error names. A relative name is taken from the current folder."""
    for name in _named(error):
        with contextlib.suppress(OSError, ValueError, GmError):  # most words are no paths
            path = Path(os.path.abspath(name))  # noqa: PTH100 (a link into DVC's cache is not followed)
            if not path.exists() and (tracked := next(filter(_is_tracked, (path, *path.parents[:-1])), None)):
                project = Project.search()
                name = shlex.quote(os.path.relpath(tracked, project.root if project else None))
                return f"DVC tracks a file that is not here. In your project's root, run: dvc pull {name}"
    return None


def _named(error: BaseException | None) -> Iterator[str]:
    """Many loaders raise an error of their own, with the file's name only in its text."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(name := getattr(error, "filename", None), (str, os.PathLike)):
            yield os.fspath(name)
        for text in (argument for argument in error.args if isinstance(argument, str)):
            yield from ("".join(groups) for groups in _NAME.findall(text)[:_WORDS])
        error = error.__cause__ or error.__context__


def _is_tracked(path: Path) -> bool:
    """By a pointer of its own, or as the output of a pipeline's stage."""
    staged = (folder / output.name for folder in path.parents for output in outputs_of(folder / LOCK))
    return path.with_name(f"{path.name}.dvc").is_file() or path in staged

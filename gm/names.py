"""Names of cases: as folders on any file system, in globs, and in shell commands."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import glob
import hashlib
import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence

_FOLDER_LENGTH = 90  # leaves room for a key's name within Windows' 260 characters in a short checkout path
_DIGEST_LENGTH = 10  # 40 bits: under one chance in 5,000 of a clash among 20,000 names that clean to the same text
_PLAIN = re.compile(r"[a-z0-9_]([a-z0-9_.-]*[a-z0-9_])?")
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d|__pycache__)(\..*)?|.*\.(py|dvc|safetensors|gm-tmp)")


@functools.lru_cache(maxsize=64)  # one check asks six times
def folder_name(case: str) -> str:
    """A readable folder name that no other case shares, even where letter case is ignored."""
    if _PLAIN.fullmatch(case) and len(case) <= _FOLDER_LENGTH and not _RESERVED.fullmatch(case):
        return case
    text = re.sub(r"^[^:]*?([^/:]+)\.py::", r"\1.", case).replace("::", ".")
    text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    text = re.sub(r"[^A-Za-z0-9_.]+", "-", text).replace("-.", ".").strip("-.") or "case"
    prefix = "_" if _RESERVED.fullmatch(text.lower()) else ""
    return f"{prefix}{text[: _FOLDER_LENGTH - _DIGEST_LENGTH - 2]}-{_digest(case)}"


def output_name(path: str) -> str:
    """An output's path as messages give it: a bare `0` would read as a number."""
    return f"output.{path}" if path[:1].isdigit() else path


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - _DIGEST_LENGTH - 1]}-{_digest(text)}"


def matches(case: str, patterns: Sequence[str]) -> bool:
    """Whether a case is asked for: by name, by glob, by its folder, or by the test file or test that owns it."""
    return not patterns or any(
        pattern in (case, folder_name(case))
        or case.startswith((f"{pattern}::", f"{pattern}[", f"{pattern}#"))
        or fnmatch.fnmatchcase(case, pattern)
        for pattern in patterns
    )


def case_argument(case: str) -> str:
    """A case's name as an argument. One that would read as an option becomes a glob that matches it alone.

    Unlike `--`, that lets a reader add options at the end of the command.
    """
    return f"[-]{glob.escape(case[1:])}" if case.startswith("-") else case


def move_command(old: str, new: str) -> str:
    """`gm mv` takes no globs, so a name that would read as an option needs `--`."""
    return shlex.join(["gm", "mv", *["--"] * (old.startswith("-") or new.startswith("-")), old, new])


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the nearest known word. Empty if none is near."""
    near = difflib.get_close_matches(word, sorted(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:_DIGEST_LENGTH]

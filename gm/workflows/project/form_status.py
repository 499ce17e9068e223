"""How each case's forms fared when this checkout last checked them. Having no goldens, they are in no pointer."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gm.config import Project
from gm.names import folder_name
from gm.result import Result, Status
from gm.store.atomic import make_ignored, write_atomically

_WORST_FIRST: tuple[Status, ...] = ("fail", "error", "pass", "unsupported")


def last_checked(project: Project, case: str) -> dict[str, Status]:
    try:
        return msgspec.json.decode(_path(project, case).read_bytes(), type=dict[str, Status])
    except (OSError, msgspec.DecodeError):
        return {}


def remember_forms(project: Project, results: Sequence[Result], *, is_whole: bool) -> None:
    """A form gets its worst status over the precisions and lanes. A check of all forms forgets those that are gone."""
    by_case: dict[str, dict[str, Status]] = {}
    for result in results:
        forms = by_case.setdefault(result.case, {})
        if result.form and result.status in _WORST_FIRST:
            forms[result.form] = min(result.status, forms.get(result.form, result.status), key=_WORST_FIRST.index)
    for case, forms in by_case.items():
        before = last_checked(project, case)
        if (now := forms if is_whole else before | forms) != before:
            with contextlib.suppress(OSError):  # a read-only checkout shows no forms
                make_ignored(project.scratch)
                write_atomically(_path(project, case), msgspec.json.encode(now), durable=False)


def _path(project: Project, case: str) -> Path:
    return project.scratch / "forms" / f"{folder_name(case)}.json"

"""Cases that a file still has, under a condition that is false here."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from gm.cases.discover import Discovery
from gm.config import Project
from gm.workflows.orphans.source import last_name, nodes_in


class Conditional:
    def __init__(self, project: Project, found: Discovery) -> None:
        """Every case file must have loaded."""
        written = {_stem(name) for path in project.case_files() for name in _written(path)}
        self._stems = written - set(map(_stem, found.cases))

    def has(self, case: str) -> bool:
        return _stem(case) in self._stems


def _written(path: Path) -> Iterator[str]:
    """The names that a file's decorators give to cases, whether or not they run."""
    for function in (node for node in nodes_in(path) if isinstance(node, ast.FunctionDef)):
        for decorator in (each for each in function.decorator_list if last_name(each) == "case"):
            given = [option.value for option in getattr(decorator, "keywords", ()) if option.arg == "name"]
            yield str(getattr(given[0], "value", "")) if given else function.name


def _stem(case: str) -> str:
    """What the cases of one grid share."""
    return re.split(r"[^\w.]", case)[0]

"""Whether nothing checks a case any more, as far as that shows without running a test."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

import torch

from gm.config import Project
from gm.workflows.orphans.source import FUNCTIONS, last_name, looked_up, parsed

_TESTLESS_BASES = ("object", "TestCase", "GoldenMixin")


class Abandoned:
    """Each file is read once, and only when it is asked about."""

    def __init__(self, project: Project) -> None:
        self._project, self._parsed = project, functools.cache(parsed)

    def is_abandoned(self, case: str, test: str | None) -> bool:
        return (self.is_gone(test) if test else self._is_undeclared(case)) and case not in self._looked_up

    def is_gone(self, test: str) -> bool:
        """False wherever an import, a base class or a decorator could still make the test."""
        file, *names = test.partition("[")[0].split("::")
        if not (self._project.root / file).is_file():
            return True
        scope: ast.AST | None = self._parsed(self._project.root / file)
        if scope is None:
            return False
        for name in names:
            makers = [node for node in _nodes_of(scope) if _may_make(node, name)]
            if not makers:
                return all(last_name(base) in _TESTLESS_BASES for base in getattr(scope, "bases", ()))
            if len(makers) > 1 or not isinstance(makers[0], ast.ClassDef):
                break
            scope = makers[0]
        return False

    def _is_undeclared(self, case: str) -> bool:
        return self._declared is not None and case not in self._declared

    @functools.cached_property
    def _declared(self) -> set[str] | None:
        """None if a case file does not load, since that may hold any case."""
        from gm.cases.discover import discovered

        with torch.random.fork_rng(devices=[]):
            found = discovered(self._project)
        return None if found.errors else set(found.cases)

    @functools.cached_property
    def _looked_up(self) -> set[str]:
        return looked_up(self._project)


def _nodes_of(scope: ast.AST) -> Iterator[ast.AST]:
    """Without the insides of its functions and classes."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield from _nodes_of(node)


def _may_make(node: ast.AST, name: str) -> bool:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name == name or (bool(node.decorator_list) and name.startswith(f"{node.name}_"))
        case ast.alias():
            return (node.asname or node.name) in (name, "*")
        case ast.Name():
            return node.id in (name, "globals", "setattr")
    return False

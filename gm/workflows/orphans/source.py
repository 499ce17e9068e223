"""What a project's Python files say, without running them."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path

from gm.config import Project
from gm.store.git import in_repository, listed_files

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def parsed(path: Path) -> ast.Module | None:
    """None for a file that Python could not run either."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


def nodes_in(path: Path) -> Iterator[ast.AST]:
    return ast.walk(tree) if (tree := parsed(path)) else iter(())


def last_name(node: ast.expr) -> str | None:
    """`case` for `case`, `gm.case` and `gm.case()`."""
    match node:
        case ast.Call(func=called):
            return last_name(called)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return None


def is_written(root: Path, test: str) -> bool:
    """Whether a test's file defines its function, if only under a condition such as `torch.cuda.is_available()`."""
    file, _, inner = test.partition("::")
    name = inner.partition("[")[0].rpartition("::")[2]
    return any(isinstance(node, FUNCTIONS) and node.name == name for node in nodes_in(root / file))


def looked_up(project: Project) -> set[str]:
    """A golden that `gm.lookup` reads is in use, even if no case makes it any more."""
    root = project.root
    if in_repository(root):
        paths = listed_files(root, "--cached", "--others", "--exclude-standard", "--", "*.py")
    else:
        paths = list(root.rglob("*.py"))
    worth_parsing = (path for path in paths if path.is_file() and b"lookup" in path.read_bytes())
    calls = (node for path in worth_parsing for node in nodes_in(path) if isinstance(node, ast.Call))
    return {name for call in calls if last_name(call) == "lookup" and (name := _given_name(call))}


def _given_name(call: ast.Call) -> str | None:
    """The first argument of a call, or its `name`, if that is written out."""
    match [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "name")]:
        case [ast.Constant(value=str(name)), *_]:
            return name
    return None

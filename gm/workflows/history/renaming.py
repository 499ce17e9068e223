"""What `gm mv OLD NEW` makes of each case's name, and of the test that owns it."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gm.errors import UsageError
from gm.workflows.orphans.source import FUNCTIONS, nodes_in

_IN_TEST = re.compile(r"(?P<file>.+?\.py)::(?P<names>[^\[#]+)(?P<parameters>\[.*\](?=$|::|#))?.*", re.DOTALL)


@dataclass(frozen=True)
class Renaming:
    old: str
    new: str
    is_prefix: bool  # both were given with a `*` at the end

    @classmethod
    def parse(cls, old: str, new: str) -> Renaming:
        if old.endswith("*") != new.endswith("*"):
            raise UsageError("To rename the cases that start alike, end both names with *: gm mv 'net-*' 'model-*'.")
        if old.endswith(".py") and new.endswith("/"):
            new += old.rpartition("/")[2]
        is_prefix = old.endswith("*")
        old, new = (word.removeprefix("./") for word in (old, new))
        old, new = (word[:-1] if is_prefix else word.rstrip("/") for word in (old, new))
        if old == new or not (is_prefix or (old.strip() and new.strip())):
            raise UsageError("Give the old name and a new one that differs from it, as in `gm mv net encoder`.")
        return cls(old, new, is_prefix)

    def of(self, case: str) -> str | None:
        """A case's new name, or None if it stays."""
        if self._is_within(self.new, self.old):
            if self._is_within(case, self.new):  # moved already
                return None
            if not self.is_prefix and "::" in self.old and self.new.startswith((f"{self.old}::", f"{self.old}#")):
                return self.new if case == self.old else None  # one check gets a name, and the test's others stay
        return self.new + case.removeprefix(self.old) if self._is_within(case, self.old) else None

    def _is_within(self, case: str, name: str) -> bool:
        starts = tuple(name + mark for mark in ("::", "[", "#", "/"))
        return case.startswith(name) if self.is_prefix else case == name or case.startswith(starts)


def owner_of(root: Path, new: str, case: str, test: str | None) -> str | None:
    """The test that owns `new`, which was `case` of `test`. None for a case of a case file.

    A name does not say where its test ends: `[x]` is a parameter or a subtest, and `::x` a method or a named check.
    """
    check = case.removeprefix(test) if test else ""
    if test and check.startswith("[") and new.startswith(f"{test}["):
        return test
    found = _IN_TEST.fullmatch(new.removesuffix(check)) or _IN_TEST.fullmatch(new)
    if found is None:
        if not new.strip() or (test and "::" in new):
            raise UsageError(f"{case} would become {new!r}, which names no test. Write FILE.py or FILE.py::TEST.")
        return None
    path, names = root / found["file"], found["names"].split("::")
    written = {node.name: node for node in nodes_in(path) if isinstance(node, (*FUNCTIONS, ast.ClassDef))}
    depth = next((at for at, name in enumerate(names, 1) if not _is_class(name, written)), len(names))
    is_subtest = check.startswith("[") and not new.endswith(check) and "[" not in (test or "")
    parameters = found["parameters"] if depth == len(names) and not is_subtest else None
    return "::".join([found["file"], *names[:depth]]) + (parameters or "")


def _is_class(name: str, written: Mapping[str, ast.AST]) -> bool:
    """By convention, if the file does not have it yet."""
    return isinstance(written[name], ast.ClassDef) if name in written else name[:1].isupper()

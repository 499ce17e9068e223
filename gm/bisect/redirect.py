"""The `sitecustomize` of every Python that runs a commit: what it would import from the checkout comes from the commit.

An editable install leads back to the user's checkout, by a `.pth` file, an import hook or a link. Without this, each
commit would run today's code. The file runs before gm is imported, so it uses the standard library alone.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

CHECKOUT_VARIABLE = "GM_BISECT_CHECKOUT"
TREE_VARIABLE = "GM_BISECT_TREE"


class Redirect:
    def __init__(self, checkout: Path, tree: Path) -> None:
        self._checkout, self._tree = checkout, tree
        inside = (Path(folder).resolve() for folder in (sys.prefix, sys.base_prefix, tree.parent))
        self._exempt = [folder for folder in inside if not checkout.is_relative_to(folder)]

    def moved(self, path: str) -> str:
        """The same place in the commit's tree. An environment that lies inside the checkout is no part of it."""
        real = Path(path).resolve()
        if not real.is_relative_to(self._checkout) or any(map(real.is_relative_to, self._exempt)):
            return path
        name = real.relative_to(self._checkout)
        return str(self._tree / name) if {"site-packages", "dist-packages"}.isdisjoint(name.parts) else path

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        folders = None if path is None else list(map(self.moved, path))
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, folders, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or not spec.has_location or not spec.origin:
            return spec
        moved = Path(self.moved(spec.origin))
        if moved == Path(spec.origin):
            return spec
        if moved.is_file():
            return importlib.util.spec_from_file_location(name, moved)
        # The module may have been a package then, or the package a module.
        if found := PathFinder.find_spec(name, [str(moved.parents[moved.stem == "__init__"])]):
            return found
        raise ModuleNotFoundError(f"No module named {name!r} in this commit", name=name)


def _install() -> None:
    redirect = Redirect(Path(os.environ[CHECKOUT_VARIABLE]), Path(os.environ[TREE_VARIABLE]))
    sys.path[:] = map(redirect.moved, sys.path)
    sys.meta_path.insert(0, redirect)
    hidden = PathFinder.find_spec(__name__, [folder for folder in sys.path if Path(folder) != Path(__file__).parent])
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


if __name__ == "sitecustomize":
    _install()

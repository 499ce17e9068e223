"""A lane's environment from its `requirements`, built by uv once and then kept."""

from __future__ import annotations

import importlib.metadata
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from packaging.requirements import Requirement

from gm.config import Lane
from gm.errors import UsageError
from gm.lanes.portable import LaneError
from gm.lanes.portable.environment import Builder, EnvironmentSpec, cache_folder
from gm.lanes.snapshot import DISTRIBUTION, install

FIRST_TORCH_FOR_NUMPY_2 = "2.3"  # earlier ones were built against NumPy 1, and their metadata does not say so


def built_python(lane: Lane, root: Path, tell: Callable[[str], None]) -> Path:
    try:
        return Builder(root, cache_folder(), find_uv, install, tell).python(recipe_of(lane, sys.executable))
    except LaneError as error:
        raise UsageError(str(error)) from error


def recipe_of(lane: Lane, default_python: str) -> EnvironmentSpec:
    wanted = [word for text in lane.requirements for word in _words(text)]
    interpreter = lane.python_version or default_python
    return EnvironmentSpec(interpreter, lane.index, [*wanted, *_own_requirements()], FIRST_TORCH_FOR_NUMPY_2)


def _words(text: str) -> list[str]:
    """A long option's value becomes a word of its own, so that an edit to a file that it names is noticed."""
    if not text.startswith("-"):
        return [text]
    try:
        return [part for word in shlex.split(text) for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    except ValueError as error:
        raise UsageError(f"{text!r} in its `requirements` cannot be split into words: {error}.") from error


def _own_requirements() -> list[str]:
    """What gm needs to run cases. Only the caller moves data, so DVC stays out."""
    try:
        declared = importlib.metadata.requires(DISTRIBUTION) or []
    except importlib.metadata.PackageNotFoundError as error:
        raise UsageError("To build a lane, gm must be installed, and not only on PYTHONPATH.") from error
    parsed = ((text, Requirement(text)) for text in declared)
    return [text for text, needed in parsed if needed.name != "dvc" and "extra" not in str(needed.marker)]


def find_uv() -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError) as error:
        if found := shutil.which("uv"):
            return found
        raise UsageError("A lane with `requirements` needs uv. Install gm with its `lanes` extra.") from error

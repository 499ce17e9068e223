"""Every architecture, and the half that it belongs to."""

import fnmatch
from collections.abc import Sequence

from . import timm_models, transformers_models

ARCHITECTURES = {entry.name: entry for entry in (*timm_models.ARCHITECTURES, *transformers_models.ARCHITECTURES)}
# Each family is listed in one piece, so the halves alternate within it. Add them in pairs, to keep the halves.
_NUMBERS = {name: number for number, name in enumerate(ARCHITECTURES)}


def half_of(name: str) -> str:
    return ("develop", "report")[_NUMBERS[name] % 2]


def place_in_half(name: str) -> int:
    return _NUMBERS[name] // 2


def select(half: str, globs: Sequence[str]) -> list[str]:
    """Names, with the families mixed, so that a run that is cut off is still a fair sample."""
    names = [name for name in ARCHITECTURES if half in ("all", half_of(name)) and matches(name, globs)]
    return sorted(names, key=lambda name: place_in_half(name) % 10)


def matches(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)

"""Trimming what a crashed process printed to the lines that concern the user's code."""

from __future__ import annotations

import re

_PLUMBING = re.compile(r'Extension modules:|  File "(.*[/\\](_pytest|pytest|pluggy)[/\\]|<frozen )')


def is_plumbing(line: str, own_code: str | None = None) -> bool:
    """Whether a line of Python's stack dump is about Python, pytest, or the copy of gm in the folder `own_code`."""
    return bool(_PLUMBING.match(line)) or (own_code is not None and line.startswith(f'  File "{own_code}/'))

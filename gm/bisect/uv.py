"""Running uv."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from gm.lanes.build import _find_uv
from gm.lanes.protocol import LOG_LINES


class UvError(Exception):
    """The end of what uv printed."""


def uv(root: Path, *arguments: str, given: str = "", **variables: str) -> str:
    """In the project's root, where uv finds the project's settings."""
    done = subprocess.run(
        [_find_uv(), "--quiet", "--color", "never", *arguments],
        cwd=root,
        env={**os.environ, **variables},
        input=given,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise UvError("\n".join(done.stderr.strip().splitlines()[-LOG_LINES:]))
    return done.stdout

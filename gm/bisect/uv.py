"""Running uv."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from gm.errors import UsageError
from gm.lanes.build import find_uv
from gm.lanes.portable import LOG_LINES


class UvError(Exception):
    """The end of what uv printed."""


def uv(root: Path, *arguments: str, given: str = "", **variables: str) -> str:
    """In the project's root, where uv finds the project's settings."""
    try:
        program = find_uv()
    except UsageError as error:
        raise UsageError("--package needs uv. Install gm with its `lanes` extra.") from error
    done = subprocess.run(
        [program, "--quiet", "--color", "never", *arguments],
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

"""Asking uv, with the user's own settings for indexes, which releases a package has."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from gm.bisect.uv import UvError, uv
from gm.errors import UsageError

# With `--universal`, a release counts even if it has no wheel for this Python, so that it can be named as a suspect.
# The other options outrank what the project has set for its own `uv pip compile`.
_NEWEST = (
    "pip compile - --universal --python-version 3.10 --no-deps --prerelease disallow --resolution highest "
    "--no-header --no-annotate --no-generate-hashes"
)


def releases_between(package: str, low: Version, high: Version, root: Path, options: list[str]) -> list[Version]:
    """Oldest first, without the two ends, pre-releases and yanked releases."""
    found: list[Version] = []
    above = f">={low.public},!={low.public}"  # `>` would leave out its post-releases
    while release := _newest(package, f"{above},<{(found[0] if found else high).public}", root, options):
        found.insert(0, release)
    return found


def _newest(package: str, bounds: str, root: Path, options: list[str]) -> Version | None:
    """uv lists no releases, so it is asked for one at a time."""
    command = [*_NEWEST.split(), "--python", sys.executable, *options]
    try:
        printed = _or_wheels_only(package, bounds, root, command)
    except UvError as error:
        if "No solution found" in str(error):
            return None
        raise UsageError(f"uv could not list the releases of {package}:\n{error}") from error
    pins = (Requirement(line).specifier for line in printed.splitlines() if line[:1].isalnum())
    newest = max((Version(pin.version) for specifier in pins for pin in specifier), default=None)
    if newest is None or newest not in SpecifierSet(bounds):
        raise UsageError(
            f"uv's settings for this project override the version of {package}, so no other release can be tried. Take "
            "it out of `override-dependencies` or `sources` for the search."
        )
    return newest


def _or_wheels_only(package: str, bounds: str, root: Path, command: list[str]) -> str:
    """uv builds a release that has only sources, to read its metadata, and that may fail."""
    with tempfile.TemporaryDirectory(prefix="gm-") as folder:
        pins = Path(folder, "pins.txt")  # or uv would write over the project's own `output-file`
        try:
            uv(root, *command, "--output-file", str(pins), given=package + bounds)
        except UvError:
            uv(root, *command, "--output-file", str(pins), "--only-binary", package, given=package + bounds)
        return pins.read_text(encoding="utf-8")

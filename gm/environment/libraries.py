"""The installed distributions that define a model, with their versions."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from gm.errors import UsageError
from gm.key import public_version

_NEVER = {"torch", "gm", "__main__", "builtins"}


def library_versions(packages: Iterable[str], named: Iterable[str], root: Path | None) -> dict[str, str]:
    """The project's own code is no library: its version changes with each commit, and git keeps track of it."""
    found = {name for package in set(packages) for name in _distributions(package, root)}
    versions = installed_versions(found | set(named))
    for name in named:
        if canonicalize_name(name) not in {*versions, "torch"}:
            raise UsageError(f"`libraries` names {name!r}, which is not installed. Give the name that pip knows.")
    return versions


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    wanted = sorted({str(canonicalize_name(name)) for name in names} - {"torch"})
    return {name: version for name in wanted if (version := _version(name))}


@functools.cache
def _version(name: str) -> str | None:
    try:
        return public_version(metadata.version(name))
    except (metadata.PackageNotFoundError, ValueError):
        return None


@functools.cache
def _distributions(package: str, root: Path | None) -> tuple[str, ...]:
    spec = None if package in sys.modules else importlib.util.find_spec(package)  # only a script has imported it
    file = spec.origin if spec else getattr(sys.modules.get(package), "__file__", None)
    if package in _NEVER or package in sys.stdlib_module_names or not file:
        return ()
    if not is_installed(file) and root is not None and Path(file).resolve().is_relative_to(root):
        return ()
    return (package,) if _version(package) else tuple(_by_package().get(package, ()))


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


@functools.cache
def _by_package() -> dict[str, list[str]]:
    """Slow, as it reads every distribution's file list, and so kept for names such as `PIL`."""
    return dict(metadata.packages_distributions())

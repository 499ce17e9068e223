"""DVC's settings, merged as `dvc.config.Config` merges them, without the time that importing DVC takes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import platformdirs

from gm.store.dvc_config import read_config

Options = Mapping[str, str]
Settings = Mapping[str, Options]  # by section. That of a remote is named as `remote_section` gives it

_APP = "dvc", "iterative"
_REMOTE_SECTION = re.compile(r'\s*remote\s*"(.*)"\s*')
_URL = re.compile(r"\w+://")
# The options that DVC takes relative to the file that sets them (`Config._map_dirs` in DVC 3.67).
_PATH_OPTIONS = re.compile(r"url|dir|credentialpath|configpath|keyfile|cert_path|key_path|gdrive_\w+_file(_path)?")


def read_settings(root: Path) -> Settings:
    """The settings of the DVC project at `root`, with every path made absolute."""
    settings: dict[str, dict[str, str]] = {}
    for path in (*_outer_files(), root / ".dvc/config", root / ".dvc/config.local"):
        for section, option, value in _read(path):
            is_path = _PATH_OPTIONS.fullmatch(option) and not is_url(value)
            settings.setdefault(section, {})[option] = _absolute(path.parent, value) if is_path else value
    return settings


def remote_section(name: str) -> str:
    return f'remote "{name}"'


def plain_name(spelling: str) -> str:
    """A section's or an option's name as `Settings` has it. DVC ignores capitals, and spaces around a remote's name."""
    remote = _REMOTE_SECTION.fullmatch(name := spelling.lower())
    return remote_section(remote[1]) if remote else name


def remotes_in(settings: Settings) -> dict[str, Options]:
    """Each remote's options. One at `remote://NAME/folder` takes over those of NAME."""
    named = ((_REMOTE_SECTION.fullmatch(section), options) for section, options in settings.items())
    remotes = {name[1]: options for name, options in named if name and "url" in options}
    return {name: _inherited(options, remotes) for name, options in remotes.items()}


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def _outer_files() -> list[Path]:
    """The settings of the system, and those of the user."""
    system = os.environ.get("DVC_SYSTEM_CONFIG_DIR") or platformdirs.site_config_dir(*_APP)
    user = os.environ.get("DVC_GLOBAL_CONFIG_DIR") or platformdirs.user_config_dir(*_APP)
    return [Path(system, "config"), Path(user, "config")]


def _inherited(options: Options, remotes: Mapping[str, Options]) -> Options:
    """A reference that leads nowhere, or in a circle, is left for DVC to report."""
    found = re.fullmatch(r"remote://([^/]*)/*(.*)", options["url"])
    if not found or (name := found[1].lower()) not in remotes:
        return options
    base = _inherited(remotes[name], {other: own for other, own in remotes.items() if other != name})
    return {**base, **options, "url": f"{base['url']}/{found[2]}"}


def _absolute(folder: Path, text: str) -> str:
    path = os.path.expanduser(text)  # noqa: PTH111 (pathlib raises for an unknown user)
    return path if Path(path).is_absolute() else os.path.abspath(folder / path)  # noqa: PTH100 (links stay)


def _read(path: Path) -> Iterator[tuple[str, str, str]]:
    config = read_config(path)
    for section in config.sections:
        for option, value in config[section].items():
            yield plain_name(section), plain_name(option), ",".join(value) if isinstance(value, list) else str(value)

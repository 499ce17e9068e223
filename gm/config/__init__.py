"""Where a project is, and its settings from `[tool.gm]` in pyproject.toml."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from gm.config.lane import Lane, parse_lane
from gm.config.tables import convert, read_toml
from gm.errors import UsageError

GOLDENS = "goldens"


class Config(msgspec.Struct, frozen=True, rename="kebab"):
    cases: str | tuple[str, ...] = f"{GOLDENS}/*.py"
    max_git_mb: float = 10  # a fifth of the size at which GitHub warns; every version stays in the history
    sketch_above_kb: Annotated[float, msgspec.Meta(gt=0)] | None = None  # larger tensors are kept as sketches
    lanes: dict[str, Lane] = {}


@dataclass(frozen=True)
class Project:
    root: Path
    config: Config

    @classmethod
    def at(cls, root: Path) -> Project:
        return cls(root, _config(_settings(root) or {}))

    @classmethod
    def search(cls, start: Path | None = None) -> Project | None:
        """The nearest project at or above a folder. A bare `goldens` folder counts only if nothing better does."""
        folders = list(_up_to_repository((start or Path.cwd()).resolve()))
        marked = (folder for folder in folders if _is_set_up(folder) or _settings(folder) is not None)
        bare = (folder for folder in folders if (folder / GOLDENS).is_dir())
        root = next(marked, None) or next(bare, None)
        return cls.at(root) if root else None

    @classmethod
    def find(cls, start: Path | None = None) -> Project:
        project = cls.search(start)
        if project is None:
            raise UsageError(f"No gm project at or above {start or Path.cwd()}. Run `gm init` in the project's root.")
        return project

    @functools.cached_property
    def goldens(self) -> Path:
        return self.root / GOLDENS

    @property
    def pending(self) -> Path:
        moved = os.environ.get("GM_PENDING_DIR")
        return Path(moved).resolve() if moved else self.goldens / ".pending"

    @property
    def scratch(self) -> Path:
        """Where lanes and workers keep their files."""
        return self.goldens / ".lanes"

    def case_files(self) -> list[Path]:
        """Files whose names start with `_` are helpers, and hold no cases."""
        patterns = [self.config.cases] if isinstance(self.config.cases, str) else self.config.cases
        try:
            found = {path for pattern in patterns for path in self.root.glob(pattern)}
        except (ValueError, NotImplementedError) as error:
            raise UsageError(f"`cases` in [tool.gm] takes globs relative to {self.root}: {error}") from error
        found = {path for path in found if self.scratch.name not in path.relative_to(self.root).parts}
        return sorted(path for path in found if path.suffix == ".py" and not path.name.startswith("_"))

    def show(self, path: Path) -> str:
        """A path as messages give it: from the project's root if it lies below."""
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)


def _up_to_repository(start: Path) -> Iterable[Path]:
    for folder in (start, *start.parents):
        yield folder
        if (folder / ".git").exists():
            return


def _is_set_up(folder: Path) -> bool:
    try:
        return b"*.safetensors" in (folder / GOLDENS / ".gitignore").read_bytes()
    except OSError:
        return False


def _settings(folder: Path) -> Any:
    path = folder / "pyproject.toml"
    if not path.is_file():
        return None
    try:
        tools = read_toml(path).get("tool", {})
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        hint = 'If that is at a version such as "1.13.1" or "cu116", it needs quotes.'
        raise UsageError(f"{path} cannot be read as UTF-8 TOML: {error}. {hint}") from error
    return tools.get("gm") if isinstance(tools, dict) else None


def _config(table: Any) -> Config:
    lanes = table.get("lanes") if isinstance(table, dict) else None
    if not isinstance(lanes, dict):
        return convert(table, Config, "[tool.gm]")
    config = convert({**table, "lanes": {}}, Config, "[tool.gm]")
    return msgspec.structs.replace(config, lanes={name: parse_lane(name, lane) for name, lane in lanes.items()})

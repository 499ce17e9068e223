"""Where a project is, and its settings from `[tool.gm]` in pyproject.toml."""

from __future__ import annotations

import functools
import os
import re
import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from gm.errors import UsageError
from gm.key import BACKENDS, Key
from gm.names import suggestion
from gm.requirement import Selector

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

GOLDENS = "goldens"
_Table = TypeVar("_Table", bound=msgspec.Struct)


_TORCH_PIN = re.compile(r"torch\s*(?:\[.*\])?\s*==\s*(\d+(?:\.\d+)*)(?:\.\*|\+\w+)?\s*", re.IGNORECASE)
_SPELLED = ("cuda", "sm", "torch", "python-version")  # versions, which people write with or without quotes


class Lane(msgspec.Struct, frozen=True, rename="kebab"):
    """An environment that the project supports: what it claims to be, and how to start Python in it."""

    cuda: str = ""
    sm: str = ""
    torch: str = ""
    device: str = ""
    python: str = ""
    requirements: tuple[str, ...] = ()
    index: str = ""
    python_version: str = ""
    launcher: tuple[str, ...] = ()
    slurm: dict[str, str | int | bool | tuple[str, ...]] | None = None  # options of sbatch, and `setup`
    env: dict[str, str] = {}
    jobs: Annotated[int, msgspec.Meta(ge=1)] = 1
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None  # minutes for one case

    @property
    def selector(self) -> Selector:
        """What the lane claims. A pin of torch among its requirements is a claim too."""
        pins = (found[1] for text in self.requirements if (found := _TORCH_PIN.fullmatch(text)))
        return Selector(self.cuda, self.sm, self.torch or next(pins, ""))

    @property
    def backend(self) -> str:
        """Empty if the lane takes whatever device it finds."""
        return self.device.partition(":")[0] or ("cuda" if self.selector.needs_gpu else "")

    def claims(self, key: Key) -> bool:
        """Whether a run in this lane may have this key. torch calls ROCm's devices `cuda` too."""
        backends = ("", key.backend, "cuda" if key.backend == "rocm" else "")
        return self.backend in backends and self.selector.matches(key)


class Config(msgspec.Struct, frozen=True, rename="kebab"):
    cases: str | tuple[str, ...] = f"{GOLDENS}/*.py"
    max_git_mb: float = 10  # a fifth of the size at which GitHub warns; every version stays in the history
    sketch_above_kb: Annotated[float, msgspec.Meta(gt=0)] | None = None  # larger tensors are kept as sketches
    lanes: dict[str, Lane] = {}


class _Typed(float):
    """A number that remembers its spelling, so that `torch = 2.10` is not taken for 2.1."""

    def __init__(self, text: str) -> None:
        self.text = text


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
        tools = tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=_Typed).get("tool", {})
    except (OSError, ValueError) as error:
        hint = ' A version such as "1.13.1" or "cu116" needs quotes.' if _has_bare_version(path) else ""
        raise UsageError(f"{path} cannot be read as UTF-8 TOML: {error}.{hint}") from error
    return tools.get("gm") if isinstance(tools, dict) else None


def _has_bare_version(path: Path) -> bool:
    bare = rf"^\s*({'|'.join(_SPELLED)})\s*=\s*(\d+\.\d+\.|[a-z])"
    return os.access(path, os.R_OK) and re.search(bare.encode(), path.read_bytes(), re.MULTILINE) is not None


def _config(table: Any) -> Config:
    lanes = table.get("lanes") if isinstance(table, dict) else None
    if not isinstance(lanes, dict):
        return _convert(table, Config, "[tool.gm]")
    config = _convert({**table, "lanes": {}}, Config, "[tool.gm]")
    return msgspec.structs.replace(config, lanes={name: _lane(name, lane) for name, lane in lanes.items()})


def _lane(name: str, table: Any) -> Lane:
    title = f"[tool.gm.lanes.{name}]"
    if not isinstance(table, dict):
        raise UsageError(f"{name!r} in [tool.gm.lanes] is not a lane. Give each one a table: [tool.gm.lanes.NAME].")
    if digits := [part for part, inner in table.items() if part[:1].isdigit() and isinstance(inner, dict)]:
        raise UsageError(f'A name with a dot needs quotes in pyproject.toml: [tool.gm.lanes."{name}.{digits[0]}"].')
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise UsageError(f"{name!r} cannot name a lane. Use letters, digits, dots, dashes and underscores.")
    if isinstance(table.get("python"), float):
        raise UsageError(
            f"{title}: `python` is an interpreter's path. For a version, give `python-version` and `requirements`."
        )
    if isinstance(table.get("timeout"), str):
        raise UsageError(f"{title}: `timeout` is a number of minutes, without quotes or a unit.")
    try:
        table = {setting: _as_meant(setting, value) for setting, value in table.items()}
    except ValueError as error:
        raise UsageError(f"{title} in pyproject.toml: `launcher` cannot be split into words: {error}.") from error
    lane = _convert(table, Lane, title)
    try:
        return _checked(lane)
    except UsageError as error:
        raise UsageError(f"{title} in pyproject.toml: {error}") from error


def _as_meant(setting: str, value: Any) -> Any:
    if setting in _SPELLED:
        return _spelling(value)
    if setting == "env" and isinstance(value, dict):
        return {name: _spelling(text) for name, text in value.items()}
    if isinstance(value, str) and setting in ("launcher", "requirements"):
        return shlex.split(value) if setting == "launcher" else [value]
    return value


def _spelling(value: Any) -> Any:
    return value.text if isinstance(value, _Typed) else str(value) if type(value) is int else value


def _checked(lane: Lane) -> Lane:
    claimed = msgspec.structs.asdict(Selector.parse(lane.cuda, lane.sm, lane.torch))
    lane = msgspec.structs.replace(lane, device=lane.device.strip().lower(), **claimed)
    if not re.fullmatch(rf"(({'|'.join(BACKENDS)})(:\d+)?)?", lane.device):
        raise UsageError(f"{lane.device!r} is not a device. Use cpu, cuda, cuda:1, mps or xpu.")
    if lane.selector.needs_gpu and lane.backend != "cuda":
        raise UsageError(f"`cuda` and `sm` claim an NVIDIA GPU, and `device` is {lane.device}. Remove one of them.")
    if lane.python and lane.requirements:
        raise UsageError("Give `python` for an environment that exists, or `requirements` to build one, not both.")
    if (lane.index or lane.python_version) and not lane.requirements:
        raise UsageError("`index` and `python-version` go with `requirements`. Add that, or remove them.")
    return lane


def _convert(table: Any, kind: type[_Table], title: str) -> _Table:
    known = [field.encode_name for field in msgspec.structs.fields(kind)]
    for name in table if isinstance(table, dict) else ():
        if name not in known:
            hint = suggestion(name, known) or f" It takes {', '.join(known)}."
            raise UsageError(f"{title} in pyproject.toml has no setting {name!r}.{hint}")
    try:
        return msgspec.convert(_plain(table), kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{title} in pyproject.toml: {error}") from error


def _plain(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    return {name: float(value) if isinstance(value, _Typed) else value for name, value in table.items()}

"""A lane's settings, from `[tool.gm.lanes.NAME]`."""

from __future__ import annotations

import re
import shlex
from typing import Annotated, Any

import msgspec

from gm.config.tables import Typed, convert
from gm.errors import UsageError
from gm.key import BACKENDS, Key
from gm.requirement import Selector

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
    ssh: str = ""
    ssh_folder: str = ""  # where gm keeps its files there
    send: tuple[str, ...] = ()  # globs to send although git ignores them, or with `!` to leave out
    launcher: tuple[str, ...] = ()
    slurm: dict[str, str | int | bool | tuple[str, ...]] | None = None  # options of sbatch, and `setup`
    env: dict[str, str] = {}
    jobs: Annotated[int, msgspec.Meta(ge=1)] = 1
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None  # minutes for one case

    @property
    def selector(self) -> Selector:
        """What the lane claims. A pin of torch among its requirements is a claim too."""
        pins = filter(None, map(_torch_pin, self.requirements))
        return Selector(self.cuda, self.sm, self.torch or next(pins, ""))

    @property
    def backend(self) -> str:
        """Empty if the lane takes whatever device it finds."""
        return self.device.partition(":")[0] or ("cuda" if self.selector.needs_gpu else "")

    def claims(self, key: Key) -> bool:
        """Whether a run in this lane may have this key. torch calls ROCm's devices `cuda` too."""
        backends = ("", key.backend, "cuda" if key.backend == "rocm" else "")
        return self.backend in backends and self.selector.matches(key)


def parse_lane(name: str, table: Any) -> Lane:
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
    lane = convert(table, Lane, title)
    try:
        return _checked(lane)
    except UsageError as error:
        raise UsageError(f"{title} in pyproject.toml: {error}") from error


def _torch_pin(text: str) -> str:
    """The release of torch that a requirement always installs, or empty."""
    from packaging.requirements import Requirement
    from packaging.version import Version

    try:
        wanted = Requirement(text)
        pins = [Version(pin.version.removesuffix(".*")) for pin in wanted.specifier if pin.operator in ("==", "===")]
    except ValueError:  # an option or a path, which uv judges
        return ""
    return pins[0].base_version if pins and wanted.name.lower() == "torch" and wanted.marker is None else ""


def _as_meant(setting: str, value: Any) -> Any:
    if setting in _SPELLED:
        return _spelling(value)
    if setting == "env" and isinstance(value, dict):
        return {name: _spelling(text) for name, text in value.items()}
    if isinstance(value, str) and setting in ("launcher", "requirements", "send"):
        return shlex.split(value) if setting == "launcher" else [value]
    return value


def _spelling(value: Any) -> Any:
    return value.text if isinstance(value, Typed) else str(value) if type(value) is int else value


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
    if (lane.ssh_folder or lane.send) and not lane.ssh:
        raise UsageError("`ssh-folder` and `send` go with `ssh`. Add that, or remove them.")
    if re.search(r"^-|\s|^(?!ssh://)[^:]*:[^:]*$", lane.ssh):
        raise UsageError(
            f"`ssh` takes a destination such as user@host or ssh://user@host:2222, and not {lane.ssh!r}. Put options "
            "in ~/.ssh/config, and a folder in `ssh-folder`."
        )
    if lane.ssh and lane.slurm is not None:
        raise UsageError('`ssh` and `slurm` do not go together. To queue over ssh, give `launcher = ["srun", ...]`.')
    if wrong := [glob for glob in lane.send if re.search(r"^!?(/|\.?$)|[^/!]\*\*|\*\*[^/]", glob)]:
        raise UsageError(f"`send` takes globs from the project's root, such as data/**/*.pt, and not {wrong[0]!r}.")
    return lane

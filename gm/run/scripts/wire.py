"""What gm and a script's process tell each other. Interceptors travel both ways, with what they have found."""

from __future__ import annotations

import functools
import importlib
import pickle
import sys
import types
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from gm.environment.flags import Flags
from gm.run.blame import GM
from gm.run.operators import Call, Operator, operator_of
from gm.run.options import Options
from gm.run.scripts.found import Outline
from gm.run.scripts.script import Script
from gm.run.steps.drive import StepEnd
from gm.run.steps.progress import Progress
from gm.run.stream import Interceptor
from gm.run.trace.prints import StepOutputs
from gm.tensors.storages import ByStorage, WhileUnchanged

STEP, OVER = b".", b"\n"  # what gm hears of a pass
POLL_SECONDS = 0.02
# The launcher gets the same gm as this process, and the script no other change of its `sys.path`.
_NOT_SENT = dict.fromkeys(("function", "for_numbers"))  # of an operator
_START = """
import sys
sys.path[0] = sys.argv.pop(1)
import gm
del sys.path[0]
from gm.run.scripts.launcher import main
main()
"""


class Folder:
    """The files of one pass."""

    def __init__(self, path: Path) -> None:
        self.path, self.temporary, self.job = path, path / "tmp", path / "job"
        self.env, self.processes, self.codes = path / "env", path / "processes", path / "codes"  # the launcher's

    def reply(self, rank: int) -> Path:
        return self.path / f"reply-{rank}"

    def log(self, rank: int) -> Path:
        return self.path / f"log-{rank}"


@dataclass(frozen=True)
class Job:
    script: Script
    options: Options
    flags: Flags
    device: torch.device
    step_end: StepEnd
    within: Sequence[Interceptor]
    draws_in_attention: bool


@dataclass(frozen=True)
class Reply:
    outputs: StepOutputs
    within: Sequence[Interceptor | None]
    outline: Outline
    devices: set[str]  # the kinds that have held its models at any step
    first_draw: str | None
    unportable: str | None
    draws_in_attention: bool
    has_compiled_code: bool


def command_of(*arguments: str) -> list[str]:
    """The command line that starts the launcher."""
    return [sys.executable, "-u", "-c", _START, str(Path(GM).parent), *arguments]


def send(path: Path, value: object) -> None:
    """The file has its name only once it is whole."""
    with (part := path.with_suffix(".part")).open("wb") as file:
        _Pickler(file).dump(value)
    part.rename(path)


def receive(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """What only means something while a pass lasts stays behind."""
        if isinstance(value, (ByStorage, WhileUnchanged, Progress)):
            return type(value), ()
        if isinstance(value, weakref.ref):
            return type(None), ()
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, Call):
            return Call, (value.operator, value.args, value.kwargs, value.module)
        if isinstance(value, Operator):
            return _operator, ({each.name: getattr(value, each.name) for each in fields(value)} | _NOT_SENT,)
        return NotImplemented


def _operator(known: dict[str, Any]) -> Operator:
    """One that only the script registers can be named here, and not run."""
    try:
        return operator_of(functools.reduce(getattr, known["code"].split(".")[1:], torch))
    except AttributeError:
        return Operator(**known)

"""The files and folders that a `.dvc` file or a `dvc.lock` stands for."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gm.errors import StoreError

LOCK = "dvc.lock"


@dataclass(frozen=True)
class DvcOutput:
    name: Path  # from the pointer's folder
    md5: str


class _StageOutput(msgspec.Struct):
    path: str
    md5: str = ""


class _Stage(msgspec.Struct):
    """A `.dvc` file, a `dvc.lock`, or one of the stages in that."""

    wdir: str = ""
    outs: list[_StageOutput] = []
    stages: dict[str, _Stage] = {}


class _PlannedStage(msgspec.Struct):
    wdir: str = ""


class _Plan(msgspec.Struct):
    """A `dvc.yaml`, which alone says where each stage runs."""

    stages: dict[str, _PlannedStage] = {}


def is_dvc_file(path: Path) -> bool:
    return path.suffix == ".dvc" or path.name == LOCK


def outputs_of(pointer: Path) -> list[DvcOutput]:
    """Empty if there is no such file."""
    if not (is_dvc_file(pointer) and pointer.is_file()):
        return []
    plan = pointer.with_suffix(".yaml")
    try:
        found = msgspec.yaml.decode(pointer.read_bytes(), type=_Stage)
        planned = msgspec.yaml.decode(plan.read_bytes(), type=_Plan).stages if found.stages and plan.is_file() else {}
    except (OSError, msgspec.DecodeError) as error:
        raise StoreError(f"{pointer} is not a file that DVC can read: {error}. Restore it from git.") from error
    folders = [(planned.get(name.partition("@")[0], stage).wdir, stage) for name, stage in found.stages.items()]
    return [
        DvcOutput(Path(os.path.normpath(Path(folder, out.path))), out.md5)
        for folder, stage in [(found.wdir, found), *folders]
        for out in stage.outs
    ]

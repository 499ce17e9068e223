"""The files and folders that a `.dvc` file or a `dvc.lock` stands for."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec
import yaml

from gm.errors import StoreError
from gm.store.dvc_plans import folders_in, read_yaml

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


def is_dvc_file(path: Path) -> bool:
    return path.suffix == ".dvc" or path.name == LOCK


def outputs_of(pointer: Path) -> list[DvcOutput]:
    """Empty if there is no such file."""
    if not (is_dvc_file(pointer) and pointer.is_file()):
        return []
    plan = pointer.with_suffix(".yaml")
    try:
        found = msgspec.convert(read_yaml(pointer), _Stage)
        planned = folders_in(plan) if found.stages and plan.is_file() else {}
    except (OSError, yaml.YAMLError, msgspec.ValidationError) as error:
        raise StoreError(f"{pointer} is not a file that DVC can read: {error}. Restore it from git.") from error
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        problem = f"gm cannot tell where a stage of {plan} runs ({type(error).__name__}: {error})."
        raise StoreError(f"{problem} Write its `wdir` out, or take its variables from a YAML or TOML file.") from error
    folders = [(planned.get(name, stage.wdir), stage) for name, stage in found.stages.items()]
    return [
        DvcOutput(Path(os.path.normpath(Path(folder, out.path))), out.md5)
        for folder, stage in [(found.wdir, found), *folders]
        for out in stage.outs
    ]

"""Setting up a project."""

from __future__ import annotations

from pathlib import Path

from gm.config import Project
from gm.errors import StoreError
from gm.schema import Value
from gm.store.setup import set_up
from gm.store.store import Store

EXAMPLE = '''\
"""An example case. Record it with `gm regenerate`, check it with `gm verify`, then put your own model in its place."""

from torch import nn

import gm


@gm.case(precisions=("fp32", "tf32"))
def example():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * 14 * 14, 10),
    )
    # gm.seeded and gm.rand give the same weights and inputs on every torch version and CPU.
    return gm.seeded(model).eval(), gm.rand(2, 3, 16, 16)
'''


class Setup(Value, frozen=True, omit_defaults=False):
    root: str
    remote: str | None
    example: str | None  # None if the project has cases or goldens already


def init(root: Path, remote: str | None) -> Setup:
    project = Project.at(root.resolve())
    example = project.goldens / "example.py"
    try:
        is_switch = remote is not None and (project.goldens / ".gitignore").exists()
        is_new = not (is_switch or project.case_files() or example.exists() or any(Store(project).scan()))
        dvc = set_up(project, remote)
        if is_new:
            example.write_text(EXAMPLE, encoding="utf-8")
    except OSError as error:
        raise StoreError(f"{root} could not be set up: {error}") from error
    url = project.show(dvc.local_remote.root) if dvc.local_remote else str(dvc.require_remote())
    return Setup(str(project.root), url, project.show(example) if is_new else None)

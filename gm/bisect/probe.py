"""Checking pinned goldens in a scratch project, in a process of its own."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gm.bisect.pinned import Pinned, put_in_place
from gm.bisect.trials import CannotRun
from gm.bisect.values import BisectListener, Question
from gm.config import Lane, Project
from gm.errors import GmError, UsageError
from gm.lanes.build import built_python
from gm.lanes.choose import Target, named_lanes
from gm.lanes.fleet import run_lanes
from gm.lanes.portable.processes import interpreter
from gm.requirement import Selector
from gm.result import Result
from gm.store.store import Store
from gm.workflows.request import Placement, Policy, Request


def target_of(project: Project, question: Question, listener: BisectListener) -> Target:
    """Where the runs happen. A lane is built once, for the user's checkout, and its `python` is then absolute."""
    if os.name != "posix":
        raise UsageError("gm bisect needs Linux or macOS. On Windows, use WSL.")
    if question.lane is None:
        return Target(None, Lane(), Selector(), question.request.device)
    (target,) = named_lanes(project.config.lanes, Placement(lanes=(question.lane,)), question.request.device)
    lane = target.lane
    if lane.launcher or lane.slurm is not None or lane.ssh:
        raise UsageError(
            f"The lane {question.lane} runs in a container or on another machine, which does not see the scratch "
            "folder. Run `gm bisect` there, without --lane."
        )
    built = built_python(lane, project.root, listener.tell) if lane.requirements else None
    python = str(built or interpreter(lane.python, project.root))
    plain = Lane(python=python, env=lane.env, timeout=lane.timeout)
    return Target(target.name, plain, target.selector, target.device)


def probe(root: Path, pinned: Sequence[Pinned], target: Target, request: Request, *, diagnose: bool) -> list[Result]:
    put_in_place(pinned, root)
    cases = tuple(dict.fromkeys(each.entry.meta.case for each in pinned))
    request = msgspec.structs.replace(request, cases=cases, policy=Policy(diagnose=diagnose, leaves_candidates=False))
    try:
        store = Store(Project.at(root))
        results = run_lanes(
            store, [target], request, Placement(timeout=request.timeout, is_scratch=True), _ignore, _ignore
        )
    except GmError as error:
        raise CannotRun(_relative(str(error), root)) from error
    # A name also matches later cases that start with it, and those have goldens that are not pinned.
    own = (result for result in results if result.case in cases or result.status == "error")
    return [result.reworded(lambda text: _relative(text, root)) for result in own]


def _relative(text: str, root: Path) -> str:
    return text.replace(f"{root}{os.sep}", "")


def _ignore(*_: object) -> None:
    pass

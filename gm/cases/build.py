"""Building a case: seeded, on the CPU, then moved to its device for as long as it is in use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gm.cases import streams
from gm.cases.declare import Case
from gm.cases.discover import working_in
from gm.environment.flags import STRICT, float32_flags
from gm.errors import UsageError
from gm.run.model_parts import ModelParts
from gm.run.placement import placed
from gm.run.runner import Runner
from gm.run.scripts.process import Processes
from gm.run.scripts.runner import ScriptRunner
from gm.run.scripts.script import Script
from gm.run.state.generators import seed_globals


@contextlib.contextmanager
def built(case: Case, device: torch.device, deadline: float | None = None) -> Iterator[Runner]:
    """Cases may share a model, so it goes back to the CPU, and to the state it had, afterwards.

    A script is stopped before the `deadline`, which is on the clock of `time.monotonic`.
    """
    if isinstance(program := _program_of(case), Script):
        with working_in(case.root), contextlib.closing(Processes(deadline)) as processes:
            yield ScriptRunner(program, case.options, device, processes)
        return
    model, inputs = _as_pair(case, program)
    with working_in(case.root), placed(ModelParts.of(model, inputs), None if device.type == "cpu" else device):
        runner = Runner(model, inputs, case.options, device)
        try:
            yield runner
        finally:
            runner.rewind()


def made(case: Case) -> tuple[Callable[..., Any], object]:
    """The model and the inputs, as the case returns them."""
    return _as_pair(case, _program_of(case))


def _program_of(case: Case) -> object:
    seed_everything()
    with working_in(case.root), float32_flags(STRICT):
        return case.build()


def _as_pair(case: Case, pair: object) -> tuple[Callable[..., Any], object]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2 or not callable(pair[0]):
        raise UsageError(
            f"The case {case.name} returned {_described(pair)}. It must return `(model, inputs)`, where `inputs` is "
            "one value, a tuple of positional arguments or a dict of keywords. Or it returns a `gm.Script` alone."
        )
    return pair[0], pair[1]


def seed_everything() -> None:
    seed_globals()
    streams.restart()


def _described(value: object) -> str:
    if isinstance(value, (tuple, list)):
        return f"({', '.join(type(item).__name__ for item in value)})"
    return "None" if value is None else f"one {type(value).__name__}"

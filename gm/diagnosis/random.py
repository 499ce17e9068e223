"""`random`: the forward pass draws random numbers."""

from __future__ import annotations

import contextlib

from gm.diagnosis.investigation import Finding, Investigation
from gm.result import Experiment
from gm.run.hooks import listening
from gm.run.model_parts import module_label
from gm.run.runner import Run, Runner
from gm.run.state import RandomState


def probe(investigation: Investigation) -> Finding | None:
    if not investigation.run.drew or "random" in investigation.runner.options.allow:
        return None
    investigation.note(Experiment("random state", "fail", f"{' and '.join(investigation.run.drew)} generator advanced"))
    return finding(investigation.runner, investigation.run)


def finding(runner: Runner, run: Run) -> Finding:
    name = _first_to_draw(runner, run)
    if name is None:
        return Finding("random", None, f"The forward pass draws from {run.drew[0]} random generator.")
    module = runner.parts.modules()[name]
    mode = ", which is in training mode" if module.training else ""
    label = module_label(name, module)
    kind = f" ({type(module).__name__})" if name else ""
    return Finding("random", label, f"The forward pass draws random numbers in {label}{kind}{mode}.")


def _first_to_draw(runner: Runner, run: Run) -> str | None:
    runner.rewind()
    state, stack, drawers = RandomState.capture(runner.device), list[str](), list[str | None]()

    def listen(name: str, leaving: bool, _: object) -> None:
        if not drawers and state.advanced():
            drawers.append(stack[-1] if stack else None)
        if leaving:
            stack.pop()
        else:
            stack.append(name)

    with contextlib.suppress(Exception):  # the cause stands without the module
        runner.again(run.flags, within=[listening(runner.parts, listen)])
    return drawers[0] if drawers else None

"""`stateful` and `random`: the forward pass changes a buffer or a parameter, or draws random numbers."""

from __future__ import annotations

import contextlib
from typing import Any

from gm.diagnosis.investigation import Explanation, Investigation
from gm.result import Experiment
from gm.run.blame import Unavailable
from gm.run.runner import RealPass, Runner
from gm.run.state import GlobalRandom
from gm.run.stream import Crossing, Interceptor

_NAMES_SHOWN = 3


def find(investigation: Investigation) -> Explanation | None:
    impurity = investigation.run.impurity
    if impurity is None:
        return None
    if impurity.word == "stateful":
        investigation.note(
            Experiment("state", "fail", f"{len(impurity.names)} changed during the forward pass"), "fingerprint"
        )
    else:
        investigation.note(
            Experiment("random state", "fail", f"{' and '.join(impurity.names)} generator advanced"), "fingerprint"
        )
    return finding_in(investigation.runner, investigation.run)


def finding_in(runner: Runner, run: RealPass) -> Explanation | None:
    if run.impurity is None:
        return None
    names = run.impurity.names
    return _changed(names) if run.impurity.word == "stateful" else _drew(runner, run, names[0])


def _changed(names: list[str]) -> Explanation:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    summary = f"The forward pass changes {', '.join(names[:_NAMES_SHOWN])}{more}, so a call depends on earlier ones."
    return Explanation("stateful", names[0], summary)


def _drew(runner: Runner, run: RealPass, generator: str) -> Explanation:
    runner.rewind()
    first = _FirstToDraw(GlobalRandom(runner.device))
    with contextlib.suppress(Unavailable):  # the cause stands without the module
        runner.again(run.flags, within=[first])
    if first.name is None:
        return Explanation("random", None, f"The forward pass draws from {generator} random generator.")
    module, label = runner.parts.modules()[first.name], runner.parts.label(first.name)
    mode = ", which is in training mode" if module.training else ""
    kind = f" ({type(module).__name__})" if first.name else ""
    return Explanation("random", label, f"The forward pass draws random numbers in {label}{kind}{mode}.")


class _FirstToDraw(Interceptor):
    def __init__(self, generators: GlobalRandom) -> None:
        self._generators, self._has_drawn = generators, False
        self.name: str | None = None

    def module(self, crossing: Crossing, value: Any) -> Any:
        if not self._has_drawn and self._generators.impurity():
            self._has_drawn, self.name = True, crossing.owner
        return value

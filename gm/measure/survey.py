"""All that a recording wants to know of one real pass. Following a pass costs more than most observers do."""

from __future__ import annotations

from torch import nn

from gm.compare.outputs import Outputs
from gm.environment.flags import Flags
from gm.judge.passes import COMPARED_STEPS, Passes
from gm.judge.watch import Watch
from gm.measure.unused import Uses
from gm.run.decisions import Decisions
from gm.run.runner import Context
from gm.run.steps.progress import FirstSteps
from gm.run.trace.calls import Tracer
from gm.run.trace.digest import Digest

_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer)  # tracing takes these off their fused path


class Survey:
    """An observer that is None has seen no whole pass."""

    def __init__(self, passes: Passes, flags: Flags, *, in_full: bool = False) -> None:
        """Without `in_full`, and of a run, only `watch` and `decisions` are wanted."""
        self._passes, self._flags = passes, flags
        self._in_full, self.wants_digest = in_full and not passes.runner.is_run, False
        followed = passes.follow(flags) if in_full and passes.runner.is_run else None
        self.whole = followed.outputs if followed else None  # a run's, if it has been followed to its end
        self.watch, self.decisions = followed.watch if followed else Watch(passes.device), Decisions()
        self.uses: Uses | None = None
        self.tracer: Tracer | None = None

    def run(self) -> Outputs:
        runner, device = self._passes.runner, self._passes.device
        if self.whole:
            return self.whole
        if not self._in_full:
            within: list[Context] = [FirstSteps(COMPARED_STEPS)] if runner.is_run else [self.decisions]
            return runner.again(self._flags, device=device, within=[self.watch, *within])
        can_trace = runner.parts.roots and not any(isinstance(each, _FUSED) for each in runner.parts.modules().values())
        uses, tracer, digest = (
            Uses(runner),
            Tracer(runner.parts) if can_trace else None,
            Digest() if self.wants_digest else None,
        )
        within = [self.watch, self.decisions, uses, *filter(None, [tracer, digest])]
        outputs = runner.again(self._flags, device=device, within=within, change=uses.of_input)
        self.uses, self.tracer = uses, tracer
        if digest:
            self._passes.digests[self._flags] = digest.hexdigest()
        return outputs

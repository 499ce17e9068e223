"""What a recording wants to know of a real pass, beside its examination. One pass serves all its observers."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from gm.compare.discrete import is_discrete
from gm.compare.outputs import Outputs
from gm.judge.watch import Watch
from gm.run.decisions import Decisions
from gm.run.runner import Runner
from gm.run.scores.follow import Scores
from gm.run.stream import Interceptor
from gm.run.trace.calls import Tracer
from gm.run.trace.digest import Digest
from gm.run.trace.uses import Uses


@dataclass
class Survey:
    watch: Watch
    decisions: Decisions = field(default_factory=Decisions)
    uses: Uses | None = None
    tracer: Tracer | None = None
    digest: Digest | None = None
    scores: Scores | None = None
    outputs: Outputs | None = None  # after the pass, unless its observers may have changed them

    @classmethod
    def in_full(cls, runner: Runner, device: torch.device, outputs: Outputs) -> Survey:
        """Of a pass that is no run, and gives such `outputs`. Whether its golden needs a digest is a guess."""
        tracer = Tracer(runner.parts)
        can_trace = runner.parts.roots and not tracer.changes_the_pass
        scores = Scores(with_picks=False) if any(map(is_discrete, outputs)) else None
        digest = Digest() if runner.parts.short_precision() else None
        return cls(Watch(device), Decisions(), Uses(runner), tracer if can_trace else None, digest, scores)

    def observers(self) -> list[Interceptor]:
        own = self.scores, self.watch, self.decisions, self.uses, self.tracer, self.digest
        return [each for each in own if each is not None]

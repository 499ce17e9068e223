"""The odds behind a sample. Tokens stay the same under a small fault, so the odds are checked beside them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gm.compare.outputs import Outputs
from gm.run.decisions import is_sampled, may_sample
from gm.run.operators import Call, Operator
from gm.run.steps.progress import Follower
from gm.run.stream import Proceed


class Odds(Follower):
    """It comes first, so that it sees the choices that the model goes on with, which may be replayed ones."""

    def __init__(self) -> None:
        self._kept: dict[int, list[Tensor]] = {}  # by step

    def wants(self, operator: Operator) -> bool:
        return may_sample(operator)

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if not is_sampled(call):
            return proceed(call)
        odds = odds_of(call).detach()
        odds = odds.to(torch.promote_types(odds.dtype, torch.float32), copy=True)
        if call.operator.writes == ("self",):  # its values are arbitrary, and the module check compares them
            call.args[0].detach().zero_()
            call = call.with_argument(1, odds) if len(call.args) > 1 else call
        result = proceed(call)
        if odds.numel():
            is_choice = call.operator.name == "multinomial"
            kept = odds.gather(-1, result).mean(-1) / odds.sum(-1) if is_choice else odds.mean()
            self._kept.setdefault(self.progress.step, []).append(kept.reshape(-1))
        return result

    def added_to(self, outputs: Outputs) -> Outputs:
        """Also to a result that is all floating-point, which may be one-hot samples or their embeddings."""
        kept = {step: torch.cat([each.cpu() for each in own]) for step, own in self._kept.items()}
        return outputs.with_beside("odds", {step: {"": each} for step, each in kept.items()}) if kept else outputs


def odds_of(call: Call) -> Tensor:
    """Of a call that samples."""
    return next(each for each in map(call.argument, ("p", "prob", "self")) if isinstance(each, Tensor))

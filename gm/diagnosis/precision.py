"""`precision`: the model passes at strict fp32. Flags that the model sets for itself count too."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gm.compare.outputs import Outputs
from gm.diagnosis.investigation import Explanation, Investigation, experiment_of, passes_clearly
from gm.environment.flags import STRICT, Flags, autocast, float32_flags
from gm.result import Experiment
from gm.run.blame import Unavailable, theirs


def set_by_the_model(investigation: Investigation) -> Explanation | None:
    own = _flags_seen(investigation) if investigation.strict else investigation.run.flags
    return None if own == investigation.run.flags else _cured_by_strict_fp32(investigation, own)


def find(investigation: Investigation) -> Explanation | None:
    return _cured_by_strict_fp32(investigation, investigation.run.flags) if investigation.strict else None


def _cured_by_strict_fp32(investigation: Investigation, own: Flags) -> Explanation | None:
    settings = _one_by_one(own)
    if not settings:
        return None
    is_self_set = own != investigation.run.flags
    investigation.note(experiment_of("as run", investigation.differences))
    strict = investigation.attempt(
        "strict fp32", functools.partial(_run, investigation, STRICT, is_self_set), investigation.strict
    )
    has_tighter_limit = investigation.key.precision != "fp32"
    if not (strict.outcome == "pass" if has_tighter_limit else passes_clearly(strict, investigation.differences)):
        return None
    alone: dict[str, Experiment] = {}
    for name, flags in settings.items() if len(settings) > 1 else ():
        alone[name] = investigation.attempt(f"{name} alone", functools.partial(_run, investigation, flags, is_self_set))
    culprit = max(settings, key=lambda name: (alone[name].ratio or 0.0) if alone else 0.0)
    by_model = culprit not in _one_by_one(investigation.run.flags)
    who = "which the model switches on for itself" if by_model else "which is on"
    return Explanation(
        "precision", culprit, f"It passes at strict fp32. The difference comes from {culprit}, {who}.", switch=culprit
    )


def _one_by_one(flags: Flags) -> dict[str, Flags]:
    matmul = "matmul bfloat16" if flags.matmul == "medium" else "matmul TF32"
    each = {
        "cuDNN TF32": Flags(cudnn_tf32=flags.cudnn_tf32),
        matmul: Flags(matmul=flags.matmul),
        "autocast": Flags(autocast=flags.autocast),
    }
    return {name: one for name, one in each.items() if one != STRICT}


def _flags_seen(investigation: Investigation) -> Flags:
    watch = _FlagWatch(investigation.runner.device, investigation.run.flags)
    with contextlib.suppress(Unavailable):  # then gm's own flags are all that is known
        investigation.runner.again(investigation.run.flags, within=[watch])
    return watch.seen


def _run(investigation: Investigation, flags: Flags, is_self_set: bool) -> Outputs:
    if not is_self_set:
        return investigation.runner.again(flags, compiled=True)
    outside = flags if flags.autocast == investigation.run.flags.autocast else Flags(flags.cudnn_tf32, flags.matmul)
    return investigation.runner.again(outside, within=[_Overrule(investigation.runner.device, flags)])


class _FlagWatch(TorchFunctionMode):
    """Collects every flag that is on while the model calls torch."""

    def __init__(self, device: torch.device, seen: Flags) -> None:
        super().__init__()
        self._device, self.seen = device, seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        now, seen = Flags.current(self._device), self.seen
        if args and isinstance(args[0], torch.Tensor):
            matmul = seen.matmul if now.matmul == STRICT.matmul else now.matmul
            self.seen = Flags(seen.cudnn_tf32 or now.cudnn_tf32, matmul, seen.autocast or now.autocast)
        return theirs(func, *args, **(kwargs or {}))


class _Overrule(TorchFunctionMode):
    """Switches off, around each call, the flags that the model set and that are not among those to keep."""

    def __init__(self, device: torch.device, keep: Flags) -> None:
        super().__init__()
        self._device, self._keep = device, keep

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        now, keep = Flags.current(self._device), self._keep
        wanted = Flags(
            now.cudnn_tf32 and keep.cudnn_tf32,
            now.matmul if keep.matmul != STRICT.matmul else STRICT.matmul,
            now.autocast if keep.autocast else None,
        )
        if wanted == now or not args or not isinstance(args[0], (torch.Tensor, list, tuple, str)):
            return theirs(func, *args, **(kwargs or {}))
        with float32_flags(wanted), autocast(self._device, wanted.autocast):
            return theirs(func, *args, **(kwargs or {}))

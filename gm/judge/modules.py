"""Each module's own rounding error, which shows lost accuracy and kernels that are no operators, such as Triton's."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from gm.judge.errors import largest
from gm.judge.faults import Fault
from gm.key import Precision
from gm.limits import MODULE, OPERATOR, SENSITIVE, TF32_UNIT
from gm.schema import Accuracy, RelativeError, Site
from gm.tensors.kinds import unit_of

OUTSIDE = "(outside)"  # stands for the code that no module holds
_UNITS: dict[Precision, float] = {"tf32": TF32_UNIT, "fp16": unit_of(torch.float16), "bf16": unit_of(torch.bfloat16)}


@dataclass(frozen=True)
class ModuleErrors:
    errors: dict[str, RelativeError]  # each module's largest, in the order in which they first hand something on
    decisions: dict[str, float]  # as in `Accuracy`
    opaque: set[str]  # they run a kernel that gm cannot see
    replaced: set[str]  # and that the reference does without
    called: set[str]
    units: dict[str, float]

    def limits(self, precision: Precision) -> tuple[float, dict[str, RelativeError]]:
        """The coarsest unit, and the limit of each module for which the floor of that unit is not the right one."""
        unit, limits = max([_UNITS.get(precision, 0.0), *self.units.values()]), {}
        for module, error in self.errors.items():
            own = unit if precision != "fp32" else self.units.get(module, 0.0)
            limit = (MODULE if error.over(MODULE.floor(own)) <= 2 else SENSITIVE).limit(error, own)
            if limit != MODULE.floor(unit):
                limits[module] = limit.rounded()
        return unit, limits

    def doubted(self) -> set[str]:
        """The modules whose error is not so small that, in float32, it neither fails a limit nor widens one."""
        return {name for name, error in self.errors.items() if MODULE.limit(error) != MODULE.floor()}

    def corrected_by(self, closer: ModuleErrors) -> ModuleErrors:
        return replace(self, errors=self.errors | closer.errors, decisions=self.decisions | closer.decisions)

    def within_floor(self) -> set[str]:
        """The modules that no call took further from float64 than one sound float32 operator may."""
        return {name for name, error in self.errors.items() if error.over(OPERATOR.floor()) <= 1}

    def kernels(self) -> dict[str | None, float]:
        """About the smallest change that fails, for each module that only this check answers for."""
        unit, limits = self.limits("fp32")
        return {None if n == OUTSIDE else n: limits.get(n, MODULE.floor(unit)).rms for n in sorted(self.replaced)}

    def coarser_decision(self, recorded: Sequence[Mapping[str, float]], then: Collection[str]) -> Fault | None:
        """The first module that decides by far rougher values than it did. Code may come from one that is gone."""
        for module, error in self.decisions.items():
            is_new = module != OUTSIDE and module not in then
            known = (
                e for each in recorded for name, e in each.items() if is_new or name == module or self._is_gone(name)
            )
            limit = SENSITIVE.rms.limit(max(known, default=0.0))
            if error > limit:
                return Fault.by_rms("module", _site(module), error, limit)
        return None

    def _is_gone(self, module: str) -> bool:
        return module != OUTSIDE and module not in self.called

    def first_fault(self, recorded: Sequence[Accuracy], then: Collection[str]) -> Fault | None:
        """The first module that is over its limit in every recording. `then` are the modules that ran in those."""
        gone = [name for name in then if name not in self.called]
        for module, error in self.errors.items():
            is_new = module != OUTSIDE and module not in then
            limit = largest(_limit(module, accuracy, gone, is_new) for accuracy in recorded)
            if error.over(limit) > 1:
                return Fault("kernel" if module in self.opaque else "module", _site(module), error, limit)
        return None


def _limit(module: str, accuracy: Accuracy, gone: Collection[str], is_new: bool) -> RelativeError:
    """Code that has moved into a module brings its limit along: from above, or from modules that are gone."""
    heirs = [name for name in gone if is_new or _holds(module, name)]
    heirs += [name for name in accuracy.modules if is_new and _holds(name, module)]
    return largest(accuracy.modules.get(name, MODULE.floor(accuracy.unit or 0)) for name in (module, *heirs))


def _holds(outer: str, inner: str) -> bool:
    return outer in (OUTSIDE, "") or inner.startswith(f"{outer}.")


def _site(owner: str) -> Site:
    return Site(module=None if owner == OUTSIDE else owner)

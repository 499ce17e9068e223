"""The goldens that a result is held to, and what a pass against them is worth."""

from __future__ import annotations

from dataclasses import dataclass

from gm.compare.comparators.folded import dilution_of
from gm.compare.outputs import Outputs
from gm.compare.sharpness import sees
from gm.key import Precision
from gm.schema import SCORES, Accuracy, Golden


@dataclass(frozen=True)
class Expectation:
    """The goldens that a run is held to."""

    golden: Golden  # the selected one
    precision: Precision
    baseline: Golden | None = None  # if the golden agrees with it, and so shares its reference
    on_another_cpu: bool = False  # than made the reference, or under another torch: weights may differ in last bits

    @property
    def source(self) -> Golden | None:
        """The golden that holds the reference."""
        return next((each for each in (self.golden, self.baseline) if each and each.reference), None)

    @property
    def reference(self) -> Golden | None:
        return self.source.reference.under(self.precision) if self.source and self.source.reference else None

    @property
    def has_scores(self) -> bool:
        return self.reference is not None and self.reference.record.has(*SCORES)

    @property
    def is_decided_outside(self) -> bool:
        """Whether NumPy or Python makes its labels, by code that no score shows."""
        records = self.reference.record.outputs if self.reference else ()
        return any(each.site.role == "scores" and each.constants["outside"] == "true" for each in records)

    @property
    def modules(self) -> dict[str, str]:
        """Those that ran at the recording."""
        return self.golden.record.modules or (self.reference.record.modules if self.reference else {})

    @property
    def accuracies(self) -> list[Accuracy]:
        records = (each.record for each in (self.golden, self.baseline) if each)
        return [record.accuracy[self.precision] for record in records if self.precision in record.accuracy]

    def kernels_on(self, device: str) -> dict[str, dict[str, float]]:
        """As in `Accuracy`, if the golden was recorded on that kind of device. Others run other kernels."""
        record = self.golden.record
        is_alike = (record.key.backend == "cpu") == (device == "cpu") and self.precision in record.accuracy
        return record.accuracy[self.precision].kernels if is_alike else {}

    def least_seen(self, outputs: Outputs, slack: float | None, *, by_class: bool = True) -> float:
        """The smallest relative change that fails. `slack` widens the reference's limit; None leaves that out.

        It is 0 for a result that has to be equal, of which gm does not know how much a fault would move it.
        Without `by_class`, it is a change of all the scores, and not of one class among thousands.
        """
        seen = sees(self.golden, self.precision, outputs)
        if slack is not None and self.reference:
            deeper = sees(self.reference, "fp32", outputs, ignore_faint=True)
            seen = {path: min(least, slack * deeper.get(path, least)) for path, least in seen.items()}
            for record in (each for each in self.reference.record.outputs if each.site.role in SCORES):
                seen[record.path] = slack * deeper[record.path] / (1 if by_class else dilution_of(record.constants))
        # Some gradients are zero in exact arithmetic, and no change of their size means anything.
        gradients = {record.path for record in self.golden.record.outputs if record.is_beside}
        least = max((least for path, least in seen.items() if least < 1 or path not in gradients), default=0.0)
        return float(f"{least:.2g}")

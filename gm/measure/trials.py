"""Results of probes, and the limits that they call for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import Sample
from gm.compare.outputs import Output, Outputs
from gm.schema import Limit


@dataclass(frozen=True)
class Trial:
    """A whole result as one probe gave it. The other fields are those of a `Sample`."""

    probe: str
    coarse: bool
    outputs: Outputs
    tipped: bool = False
    scale: float = 1.0


def samples_of(output: Output, trials: Sequence[Trial]) -> list[Sample]:
    return [
        Sample(trial.probe, trial.coarse, other.fields, trial.tipped, trial.scale)
        for trial in trials
        if (other := trial.outputs.by_path.get(output.path)) and other.comparator.spec == output.comparator.spec
    ]


def limit_from(output: Output, trials: Sequence[Trial], calibration: Calibration) -> Limit:
    return output.comparator.measure(output.fields, samples_of(output, trials), calibration)

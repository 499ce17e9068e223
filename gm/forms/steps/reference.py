"""The reference check of a form of a run. Two runs drift apart in float32, so both are also made in float64.

The eager run has passed its own reference check, and stands for that reference here.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from gm.compare.expectation import Expectation
from gm.compare.recorded import with_values
from gm.environment.flags import STRICT
from gm.forms.comparison import Comparison, FormRuns
from gm.forms.source import Conditions
from gm.judge.departure import FLOAT32_SLACK, departure
from gm.measure.step_limits import with_bounds, with_steps
from gm.run.nudge import LAST_BIT, Perturbation
from gm.run.trace.prints import Prints, StepOutputs, lined_up, prints_of

_SAMPLES = 2  # as for the stored reference


def exact_conditions(expected: Expectation) -> Conditions:
    return Conditions(STRICT, torch.float64, held=expected.reference.record.held if expected.reference else None)


def in_float64(runs: FormRuns, expected: Expectation) -> Comparison:
    """Each rank's differences are those of its first step that fails."""
    limited, conditions = expected.reference or expected.golden, exact_conditions(expected)
    eager, ranks = runs.of_eager(conditions), runs.outputs(runs.products(conditions))
    moved = [
        prints_of(runs.of_eager(replace(conditions, move=Perturbation(sample, LAST_BIT)))) for sample in range(_SAMPLES)
    ]
    assert isinstance(eager, StepOutputs)
    shared = replace(eager, prints=_shared(eager.prints, prints_of(ranks[0])))
    golden = with_steps(with_values(limited, eager), shared, moved)
    golden = with_bounds(golden, None, limited.record.steps.lost_at if limited.record.steps else None)
    found = (departure(outputs, golden, FLOAT32_SLACK) for outputs in ranks)
    return Comparison(conditions, golden, ranks, [each.differences if each else [] for each in found])


def _shared(eager: Prints, form: Prints) -> Prints:
    """A form may hand its optimizer other tensors than the parameters, which then show only in their updates."""
    given = {column.name for column in form.columns if column.kind == "gradient"}
    kept = tuple(column for column in eager.columns if column.kind != "gradient" or column.name in given)
    sizes = {name: size for name, size in eager.sizes.items() if name in form.sizes}
    return Prints(kept, lined_up(eager, kept, len(eager.values)), sizes)

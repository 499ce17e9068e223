"""Recording a case that returns a compiled model. Its limits are the eager model's, or they would cover any fault."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gm.compare.differences import failures
from gm.compare.outputs import Outputs
from gm.compare.recorded import with_values
from gm.environment.flags import Flags
from gm.errors import Refusal
from gm.judge.passes import COMPARED_STEPS
from gm.key import Precision
from gm.names import output_name
from gm.run.runner import Runner
from gm.schema import Golden


def eager_outputs(runner: Runner, device: torch.device, precision: Precision, outputs: Outputs) -> Outputs:
    """`outputs` themselves, unless compiled code has made them."""
    return runner.again(Flags.of(precision), device=device) if runner.reach.is_compiled else outputs


def require_as_eager(
    runner: Runner, golden: Golden, outputs: Outputs, eager: Outputs, has_tie: Callable[[], bool]
) -> list[str]:
    """Refuse a compiled result that is over the limit from the eager one. Returns warnings.

    Compiled code draws other numbers, and a run drifts from the eager one after its first steps.
    """
    if eager is outputs or runner.draws == "torch":
        return []
    found = failures(outputs, with_values(golden, eager), golden.record.key.precision, check_dtypes=False)
    found = [each for each in found if (each.site.step or 0) < COMPARED_STEPS]
    if not found:
        return []
    problem = (
        f"The compiled model differs from the eager one in {output_name(found[0].path)}, by {found[0].ratio:.3g} "
        'times the limit. Return the eager model and declare forms=("compile",), and gm names the module.'
    )
    if all(each.site.role == "gradient" for each in found) and has_tie():
        return [f"{problem} It may be a tie, as only gradients differ."]
    raise Refusal(None, found[0].path, problem)

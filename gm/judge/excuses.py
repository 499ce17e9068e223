"""The experiments that can explain a failed output check: a tie, a kernel that is rough by design, or drift."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgspec

from gm.compare.differences import failures
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs
from gm.compare.recorded import as_recorded, with_values
from gm.judge.faults import Fault
from gm.judge.modules import ModuleErrors
from gm.judge.operator_limits import FILTER, has_cudnn, winograd_limit
from gm.judge.operators import exact_results
from gm.judge.passes import COMPARED_STEPS, Passes
from gm.judge.ties import may_be_a_tie, may_be_drift, tipped_in
from gm.result import Difference
from gm.run.operators import Call
from gm.run.runner import RealPass
from gm.run.steps.progress import FirstSteps
from gm.run.stream import Interceptor, Proceed
from gm.schema import Golden


class _WithoutWinograd(Interceptor):
    def __init__(self) -> None:
        self.has_changed = False

    def operator(self, call: Call, proceed: Proceed) -> Any:
        result = proceed(call)
        if winograd_limit(call):
            pairs = zip(call.results_of(result), exact_results(call), strict=True)
            result[FILTER].copy_(next(exact for own, exact in pairs if own is result[FILTER]))
            self.has_changed = True
        return result


def with_plain_gradients(passes: Passes, run: RealPass, differences: Sequence[Difference]) -> RealPass | None:
    """The pass as eager code makes it, with exact gradients for the filters that cuDNN is rough on.

    None unless one of the two could explain the differences. Each region of compiled code must have been judged, with
    its own ties, which gm cannot replay.
    """
    runner, mending = passes.runner, _WithoutWinograd()
    if not may_be_drift(differences) or any(each.site.role != "gradient" for each in differences):
        return None
    may_tip = runner.has_compiled_code and bool(passes.examination(run.flags).decisions.taken)
    if not (may_tip or has_cudnn(passes.device)) or passes.regions(run.flags).obstacle:
        return None
    outputs = runner.again(run.flags, device=passes.device, within=[mending])
    return dataclasses.replace(run, outputs=outputs) if may_tip or mending.has_changed else None


def tie_behind(
    passes: Passes, run: RealPass, expected: Expectation, differences: Sequence[Difference], in_reference: str | None
) -> str | None:
    """The decision that explains them: with this pass's decisions, float64 gives this pass's result."""
    golden, precision = expected.golden, expected.precision
    if not may_be_a_tie(run.outputs, golden, precision, differences):
        return None
    replayed = passes.replayed(run.flags)
    paths = {record.path for record in golden.record.outputs}
    if replayed is None or as_recorded(replayed.outputs, golden).by_path.keys() != paths:
        return None
    if failures(run.outputs, with_values(golden, replayed.outputs), precision, check_dtypes=False):
        return None
    return replayed.tipped or in_reference or tipped_in(golden)


def coarser_decision(modules: ModuleErrors, passes: Passes, expected: Expectation) -> Fault | None:
    """A decision that a new cast has tipped is no tie. Another kind of device has other casts under autocast."""
    records = [each.record for each in (expected.golden, expected.baseline) if each]
    is_alike = any((each.key.backend == "cpu") == (passes.device.type == "cpu") for each in records)
    recorded = [each.decisions for each in expected.accuracies if each.decisions is not None]
    if not recorded or not (is_alike or expected.precision == "fp32"):
        return None
    return modules.coarser_decision(recorded, expected.modules)


def is_drift(passes: Passes, run: RealPass, expected: Expectation, differences: Sequence[Difference]) -> bool:
    """The deep checks run eagerly, so they speak for a compiled run only if that starts as the eager one does."""
    if not may_be_drift(differences):
        return False
    if (followed := passes.surveys.get(run.flags)) and followed.outputs:
        eager = followed.outputs
    else:
        eager = passes.runner.again(run.flags, device=passes.device, within=[FirstSteps(COMPARED_STEPS)])
    specs = {o.path: o.comparator.spec for o in run.outputs if (o.site.step or 0) < COMPARED_STEPS}
    specs = {path: specs[path] for path in specs.keys() - run.outputs.unlike(expected.golden.record.steps).keys()}
    shared = Outputs(eager.layout, {o.path: o for o in eager if specs.get(o.path) == o.comparator.spec})
    own = Outputs(eager.layout, {path: run.outputs.by_path[path] for path in shared.by_path})
    record = msgspec.structs.replace(expected.golden.record, reference=None)
    return not failures(own, with_values(Golden(record, {}), shared), expected.precision, check_dtypes=False)

"""Which draws a check uses: portable ones, or torch's own where the golden was made with those."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gm.errors import GmError
from gm.judge.due import is_unchanged
from gm.judge.verdict import DeepVerdict
from gm.run.blame import Unavailable
from gm.run.runner import RealPass, Runner
from gm.run.trace.prints import StepOutputs
from gm.schema import Draws
from gm.workflows.check.candidate import wants_candidate
from gm.workflows.check.verdict import Verdict
from gm.workflows.request import Policy

if TYPE_CHECKING:
    from gm.workflows.check.model import ModelCheck

_BOUND = "so the golden holds only on this kind of device, and has no float64 reference"


def run_to_check(check: ModelCheck, ordinary: RealPass, verdict: Verdict) -> RealPass | DeepVerdict:
    """`verdict` is that of the ordinary pass, which stands unless the model draws.

    A generator that is made inside the pass leaves no trace, so a further pass looks for draws whenever the ordinary
    one does not settle the check. If that pass cannot be made, the result is the verdict on the deep checks.
    """
    if ordinary.impurity or _is_settled(check, ordinary, verdict):
        return ordinary
    try:
        if _will_be_recorded(check, verdict):
            check.passes.expect_recording(ordinary.outputs)
        search = check.passes if _will_be_examined(check, verdict) else check.runner
        return search.with_draws(ordinary, _kind_for(check.runner, verdict, check.policy))
    except Unavailable as error:
        return DeepVerdict.stopped_by(error)
    except Exception as error:  # that pass is a part of the deep checks, and ends as they would
        if isinstance(error, GmError) or check.policy.records or verdict.expectation is None:
            raise
        return DeepVerdict.stopped_by(error)


def warnings_on_draws(runner: Runner, policy: Policy) -> list[str]:
    if runner.draws == "portable" and runner.reach.is_compiled:
        return ["Portable draws run the model eagerly, so its compiled code was not checked."]
    if not policy.records:
        return []
    if runner.draws == "torch" and runner.reach.is_compiled:
        return [f"Compiled code runs only with torch's own draws, {_BOUND}. Keep an eager case beside it."]
    if runner.draws == "torch":
        change = "`gm regenerate --supersede -m REASON` changes to portable ones."
        return [f"The case keeps torch's own draws, {_BOUND}. {change}"]
    return [f"gm cannot make the draws of {runner.unportable} portable, {_BOUND}."] if runner.unportable else []


def _is_settled(check: ModelCheck, ordinary: RealPass, verdict: Verdict) -> bool:
    expected, policy = verdict.expectation, check.policy
    if expected is None or expected.golden.record.draws == "portable" or policy.deep or policy.mode == "regenerate":
        return False
    if wants_candidate(verdict, policy):
        return False
    if policy.deep is False:
        return not verdict.differences
    return not check.is_deep_due(ordinary, expected, verdict.differences)


def _will_be_recorded(check: ModelCheck, verdict: Verdict) -> bool:
    """As far as the output check tells. A golden that passes may turn out to be outdated."""
    return check.policy.leaves_candidates and wants_candidate(verdict, check.policy)


def _will_be_examined(check: ModelCheck, verdict: Verdict) -> bool:
    """Portable draws may yet settle a check. A run is followed to its end, which one that is unchanged does without."""
    expected, policy = verdict.expectation, check.policy
    if policy.mode == "regenerate" or (expected is None and _will_be_recorded(check, verdict)):
        return True
    if expected is None or not expected.accuracies or policy.deep is False:
        return False
    if isinstance(verdict.outputs, StepOutputs):
        return expected.golden.record.draws is None and not is_unchanged(verdict.outputs, expected.golden)
    return bool(policy.deep) or expected.golden.record.draws is None


def _kind_for(runner: Runner, verdict: Verdict, policy: Policy) -> Draws:
    """The goldens of a revision all have the same draws, so only a new revision changes them."""
    golden = verdict.golden or verdict.subject.baseline_golden
    if golden and golden.record.has_torch_draws and policy.choice != "supersede":
        return "torch"
    is_portable = golden is not None and golden.record.draws == "portable" and policy.choice != "supersede"
    return "torch" if runner.reach.is_compiled and not is_portable else "portable"

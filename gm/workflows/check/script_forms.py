"""A form of a script is another script, which is checked as the first is, against the golden of the first."""

from __future__ import annotations

import dataclasses

import msgspec

from gm.cases.forms import Form
from gm.errors import UsageError
from gm.judge.steps import step_ratios
from gm.result import Result
from gm.run.blame import theirs
from gm.run.scripts.runner import ScriptRunner
from gm.run.scripts.script import Script
from gm.variant import Variant
from gm.workflows.check.model import ModelCheck
from gm.workflows.check.path import check_model
from gm.workflows.check.verdict import Verdict

_HOW = 'as in `gm.Form("name", lambda script, _: gm.Script("train.py", "--other", processes=2))`'


def check_script_form(check: ModelCheck, form: str | Form, variant: Variant) -> Result:
    own = check.runner
    assert isinstance(own, ScriptRunner)
    if isinstance(form, str):
        raise UsageError(f"gm cannot make the form `{form}` of a script. Give the script that runs it so, {_HOW}.")
    if form.budget:
        raise UsageError(f"The form {form.name} is of a script, and takes no `budget`. Give it a case of its own.")
    if not isinstance(script := theirs(form.convert, own.script, ()), Script):
        raise UsageError(f"The form {form.name} is of a script, so it has to return one, {_HOW}.")
    if form.processes > 1:
        script = Script(*script.words, env=script.env, processes=form.processes)
    policy = msgspec.structs.replace(check.policy, exact=False, leaves_candidates=False)
    runner = ScriptRunner(script, own.options, own.device, own.processes, is_foreign=True)
    other = dataclasses.replace(check, runner=runner, policy=policy, runs={}, verdicts={})
    (checked,) = check_model(other, [Variant(variant.precision)])
    result = msgspec.structs.replace(checked.result, form=form.name, open_choice=None, default_choice=None)
    if result.diagnosis is None or result.cause in (None, "inconclusive"):
        return result
    ratios = _step_ratios(other.verdicts[Variant(variant.precision)])
    diagnosis = msgspec.structs.replace(result.diagnosis, cause="form", step_ratios=ratios)
    return msgspec.structs.replace(result, cause="form", diagnosis=diagnosis)


def _step_ratios(verdict: Verdict) -> tuple[float, ...]:
    prints = verdict.deep.departure.prints if verdict.deep and verdict.deep.departure else None
    reference = verdict.expectation.reference if verdict.expectation else None
    return tuple(step_ratios(prints, reference)) if prints and reference else ()

"""`gm.assert_same` of two scripts: one is measured as for a golden, and the other is checked against that."""

from __future__ import annotations

import contextlib

from gm.compare.differences import failures
from gm.compare.expectation import Expectation
from gm.diagnosis.causes import diagnose
from gm.diagnosis.investigation import Investigation
from gm.environment.detect import detect_key, resolve_device
from gm.environment.flags import STRICT
from gm.errors import Refusal, UsageError
from gm.judge.due import needs_deep
from gm.judge.passes import Passes
from gm.judge.verdict import DeepVerdict, check_deeply
from gm.measure.golden import Measurement
from gm.outcome import decide
from gm.remedies import other_evaluations
from gm.result import Diagnosis
from gm.run.inputs import Inputs
from gm.run.options import Options
from gm.run.scripts.process import Processes
from gm.run.scripts.runner import ScriptRunner
from gm.run.scripts.script import Script
from gm.same.explain import Finding
from gm.schema import Golden


def compare_scripts(actual: object, expected: object, inputs: object, options: Options, *, sizes: bool) -> Finding:
    if not isinstance(actual, Script) or not isinstance(expected, Script):
        raise UsageError("A script can only be compared with another. Give two `gm.Script`s, or two callables.")
    if sizes or Inputs.of(inputs).args or Inputs.of(inputs).kwargs:
        raise UsageError("A script makes its own inputs. Leave out `inputs` and `sizes`, and give it arguments.")
    with contextlib.closing(Processes(None)) as processes:
        runner = ScriptRunner(actual, options, resolve_device(), processes, is_foreign=True)
        run = runner.run(STRICT)  # first, since a mistake in it then costs no recording
        golden = _golden_of(ScriptRunner(expected, options, resolve_device(), processes))
        key = detect_key(runner.device, "fp32")
        passes, wanted = Passes(runner, runner.device), Expectation(golden, "fp32")
        differences = failures(run.outputs, golden, "fp32")
        is_due = needs_deep(run.outputs, wanted, differences)
        deep = check_deeply(passes, run, wanted, differences) if is_due else DeepVerdict()
        if decide(deep.outcomes(differences)) != "pass":
            found = diagnose(Investigation(passes, run, key, wanted, differences, golden, None, deep))
            return Finding(found, list(deep.shown(differences)))
    unlike, sees = run.outputs.unlike(golden.record.steps), wanted.least_seen(run.outputs, deep.slack) or None
    caveats = (other_evaluations(unlike),) if unlike else ()
    return Finding(Diagnosis(cause=None, summary="Both scripts agree in every step."), [], sees, caveats)


def _golden_of(runner: ScriptRunner) -> Golden:
    outputs = runner.run(STRICT).outputs
    try:
        measurement = Measurement(Passes(runner, runner.device), "fp32", outputs)
        return measurement.golden(detect_key(runner.device, "fp32"), outputs)
    except Refusal as error:
        raise UsageError(f"Nothing can be checked against `expected`. {error}") from error

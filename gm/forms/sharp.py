"""A sharp limit for a form whose output check is blunt: that of the eager model in float32, for each part."""

from __future__ import annotations

import dataclasses

import torch

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import tensors_of
from gm.compare.differences import failures, metrics_of
from gm.compare.outputs import Output, Outputs, stored_outputs
from gm.compare.recorded import with_values
from gm.environment.detect import detect_key
from gm.environment.flags import STRICT
from gm.forms.budget import rms_of
from gm.judge.passes import Passes
from gm.measure.assemble import assemble
from gm.measure.noise import Noise
from gm.measure.reference import Reference
from gm.measure.trials import limit_from
from gm.run.blame import Unavailable
from gm.run.runner import Runner
from gm.schema import Golden
from gm.tensors.kinds import is_inexact


def sharp_golden(eager: Runner, reference: Golden | None) -> Golden:
    """The float64 reference under limits that are measured on `eager`, which has float32 weights.

    If there is no reference, or a tie keeps the eager model itself from it, the eager model's values stand in.
    """
    outputs, key = eager.again(STRICT), detect_key(eager.device, "fp32")
    steady = Reference(assemble(key, "run", outputs, {}), is_steady=True, sharp=frozenset())  # so ties widen nothing
    noise = Noise(Passes(eager, eager.device), STRICT, outputs, steady)
    trials = noise.fine()
    if all(trial.probe == "repeat" for trial in trials):
        raise Unavailable(f"no probe could run ({noise.unavailable.get('nudge')})")
    calibration = Calibration("fp32", rounds_itself=noise.own_rounding is not None, local=True)
    limits = {o.path: limit_from(o, trials, dataclasses.replace(calibration, least=_least(o))) for o in outputs}
    golden = assemble(key, "run", outputs, {"fp32": limits})
    if reference is None:
        return golden
    stored = stored_outputs(reference, metrics_of(outputs))
    kept = Outputs(stored.layout, {output.path: output for output in stored if output.path in limits})
    exact = with_values(golden, kept)
    return golden if failures(outputs.without_tolerance(), exact, "fp32", check_dtypes=False) else exact


def _least(output: Output) -> float:
    """One rounding at the tensor's own size: other engines give a tanh or an erf near 0 no more exactly than that."""
    sizes = [rms_of(tensor) for tensor in tensors_of(output.fields).values() if is_inexact(tensor)]
    return torch.finfo(torch.float32).eps * min(sizes, default=0.0)

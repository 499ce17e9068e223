"""Turning a result into a golden: its limits, its fingerprints and its trace."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping

import msgspec
import torch
from torch import Tensor

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import Sample, tensors_of
from gm.compare.outputs import Outputs, to_records
from gm.environment.flags import Flags
from gm.errors import Refusal
from gm.key import PRECISIONS, Key, Precision
from gm.measure.noise import Noise, Trial
from gm.measure.refusals import effective, require_finite, require_informative, require_stable
from gm.run.float64 import brief
from gm.run.runner import Runner
from gm.run.trace import Trace
from gm.schema import FORMAT, Golden, Limit, Origin, Record, Refused
from gm.tensors import portable_rng
from gm.tensors.fingerprint import fingerprints
from gm.tensors.kinds import dtype_name, is_dense, is_inexact

Limits = dict[str, Limit]  # by path


class Measurement:
    """One model on one device. Its probes are shared by the goldens of every precision."""

    def __init__(
        self, runner: Runner, device: torch.device, precision: Precision, reference: Outputs, *, quick: bool = False
    ) -> None:
        """`reference` is the result at `precision`, which is fp32 unless the model cannot run at that."""
        self._runner, self._precision, self._reference, self._quick = runner, precision, reference, quick
        self._noise = Noise(runner, device, Flags.of(precision), reference)
        self._allow = runner.options.allow
        self.warnings: list[str] = []

    def ran_on(self) -> set[str] | None:
        """The kinds of device that computed something, if that could be watched."""
        return self._noise.watch.device_types if self._noise.watch else None

    def golden(self, key: Key, outputs: Outputs, also: Collection[Precision] = ()) -> Golden:
        """`outputs` is the result at the key's precision. A refusal at one of the others is recorded, not raised."""
        require_finite(outputs, self._allow, "" if key.precision == "fp32" else f" at {key.precision}")
        limits, refused = {key.precision: self._limits(key.precision, outputs)}, {}
        for precision in (p for p in PRECISIONS if p in also and p != key.precision):
            try:
                limits[precision] = self._limits(precision, None)
            except Refusal as refusal:
                refused[precision] = Refused(refusal.word or "", refusal.where, str(refusal))
        if not self._quick:
            self._warn(outputs, limits[key.precision])
        bare, trace = assemble(key, "run", outputs, limits), self._trace
        self._runner.rewind()
        weights, inputs = weights_of(self._runner), inputs_of(self._runner)
        record = msgspec.structs.replace(
            bare.record,
            refused=refused,
            unavailable=dict(self._noise.unavailable),
            rounds_itself=self._noise.own_rounding is not None,
            weights=tuple(weights),
            inputs=tuple(inputs),
            modules=trace.modules if trace else {},
        )
        evidence = {
            "weights": fingerprints(weights),
            "inputs": fingerprints(inputs),
            **(trace.tensors() if trace else {}),
        }
        return Golden(record, bare.tensors | evidence)

    @functools.cached_property
    def _fine(self) -> list[Trial]:
        return self._noise.fine(quick=self._quick)

    @functools.cached_property
    def _own_limits(self) -> Limits:
        return self._measure(self._precision, None)

    def _limits(self, precision: Precision, real: Outputs | None) -> Limits:
        return self._own_limits if precision == self._precision else self._measure(precision, real)

    def _measure(self, precision: Precision, real: Outputs | None) -> Limits:
        trials = list(self._fine)
        if precision != self._precision:
            coarse = self._noise.coarse(precision) + ([Trial(precision, True, real)] if real else [])
            if not coarse:
                reason = self._noise.unavailable.get(f"emulated {precision}")
                raise Refusal(None, "output", f"{precision} cannot be emulated for this model ({reason}).")
            for trial in coarse:
                require_finite(trial.outputs, self._allow, f" at {precision}")
            trials += coarse
        calibration = Calibration(
            precision, rounds_itself=self._noise.own_rounding is not None, singles=torch.float32 in self._noise.dtypes
        )
        limits = {}
        for output in self._reference:
            others = [(trial, trial.outputs.by_path.get(output.path)) for trial in trials]
            samples = [
                Sample(t.probe, t.coarse, o.fields)
                for t, o in others
                if o and o.comparator.spec == output.comparator.spec
            ]
            limit = output.comparator.measure(output.fields, samples, calibration)
            predicted = samples[-1].fields if samples and real is None and precision != self._precision else {}
            own = tensors_of(output.fields)
            dtypes = {
                f: dtype_name(t) for f, t in tensors_of(predicted).items() if f in own and t.dtype != own[f].dtype
            }
            limits[output.path] = msgspec.structs.replace(limit, dtypes=dtypes)
        require_stable(self._reference, limits, trials, self._allow)
        self.warnings += require_informative(self._reference, limits, precision, self._allow)
        return limits

    @functools.cached_property
    def _trace(self) -> Trace | None:
        noise, parts = self._noise, self._runner.parts
        if self._quick or not parts.roots:
            return None
        try:
            trace = Trace.take(parts, lambda hooks: self._runner.again(noise.flags, device=noise.device, within=hooks))
        except Exception as error:
            noise.unavailable["trace"] = brief(error)
            return None
        others = []
        for probe in (noise.float64, functools.partial(noise.nudge, 0)):
            with contextlib.suppress(Exception):  # recorded as unavailable when the outputs were measured
                others.append(Trace.take(parts, probe))
        return trace.with_noise(others)

    def _warn(self, outputs: Outputs, limits: Limits) -> None:
        if self._ignores_input:
            self.warnings.append("The output does not depend on the input, so this case checks little. Try gm.seeded.")
        if self._noise.own_rounding == "tf32":
            self.warnings.append("The model switches TF32 on for itself, so a new golden gets the limits of tf32.")
        for output in self._reference:
            if output.tolerance and (limit := limits.get(output.path)):
                others = [found.fields for trial in self._fine if (found := trial.outputs.by_path.get(output.path))]
                if not all(
                    output.comparator.agrees(other, output.fields, effective(output, limit)) for other in others
                ):
                    self.warnings.append(f"Your tolerance for {output.name} is below its rounding noise.")

    @functools.cached_property
    def _ignores_input(self) -> bool:
        inputs = self._runner.inputs.tensors().values()
        if all(torch.equal(_scrambled("", tensor), tensor) for tensor in inputs if is_dense(tensor)):
            return False
        try:
            other = self._runner.again(self._noise.flags, device=self._noise.device, change=_scrambled)
        except Exception:  # it did depend on the input
            return False
        limits = self._own_limits
        return other.by_path.keys() == limits.keys() and all(
            output.comparator.agrees(other.by_path[output.path].fields, output.fields, limits[output.path])
            for output in self._reference
        )


def values_golden(
    key: Key, outputs: Outputs, allow: Collection[str], origin: Origin = "values"
) -> tuple[Golden, list[str]]:
    """A golden, and warnings, for values that gm cannot run again. Limits follow from dtype, precision and scale."""
    require_finite(outputs, allow)
    limits = {
        precision: {o.path: o.comparator.measure(o.fields, (), Calibration(precision, measured=False)) for o in outputs}
        for precision in PRECISIONS
    }
    warnings = require_informative(outputs, limits[key.precision], key.precision, allow)
    return assemble(key, origin, outputs, limits), warnings


def assemble(key: Key, origin: Origin, outputs: Outputs, limits: Mapping[Precision, Limits]) -> Golden:
    limited = {}
    for output in outputs:
        own = {p: by_path.get(output.path) or _unmeasured(outputs, output.path, p) for p, by_path in limits.items()}
        limited[output.path] = dataclasses.replace(output, limits=own)
    records, tensors = to_records(Outputs(outputs.layout, limited))
    record = Record(
        format=FORMAT, key=key, origin=origin, layout=outputs.layout, outputs=records, precisions=tuple(limits)
    )
    return Golden(record, tensors)


def weights_of(runner: Runner) -> Mapping[str, object]:
    return runner.parts.state()


def inputs_of(runner: Runner) -> Mapping[str, object]:
    named = {**runner.inputs.tensors(), **runner.inputs.constants()}
    return {f"input.{path}": value for path, value in named.items()}


def _unmeasured(outputs: Outputs, path: str, precision: Precision) -> Limit:
    """For an output that exists only at this precision, which takes `allow=("unstable",)`."""
    output = outputs.by_path[path]
    return output.comparator.measure(output.fields, (), Calibration(precision, measured=False))


def _scrambled(path: str, tensor: Tensor) -> Tensor:
    """Other values of the same kind. Integers only trade places, so that indices stay valid."""
    if not is_dense(tensor):
        return tensor
    rolled = tensor.detach().flatten().roll(tensor.numel() // 3 + 1).view(tensor.shape)
    if not is_inexact(tensor):
        return rolled
    factors = torch.from_numpy(portable_rng.uniform("scramble", tensor.numel())) / 2 + 0.5
    return rolled * factors.view(tensor.shape).to(tensor.device, tensor.dtype)

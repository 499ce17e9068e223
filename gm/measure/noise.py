"""The noise probes: the same model again, with only its rounding changed.

A probe takes the decisions of the pass that it is measured around, so a flipped one never widens a limit.

The probes are float64, an unchanged repeat, which shows kernels that add in a varying order, last-bit nudges of a
random half of the weights and inputs, a shake of recurrent layers, and each declared precision. No probe changes a
whole number among the inputs, which may be an index. A probe under which the model raises is recorded as unavailable,
and the others set the limit. If none runs, the limit is the default for values. Outputs of a model that computes in 16
bits by itself get the coarse factor for every probe.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gm.compare.comparators.base import tensors_of
from gm.compare.comparators.elementwise import Elementwise
from gm.compare.differences import are_identical
from gm.compare.outputs import Outputs
from gm.environment.detect import TORCH_RELEASE, why_unsupported
from gm.environment.flags import STRICT, Flags
from gm.judge.passes import Passes
from gm.judge.survey import Survey
from gm.key import Precision
from gm.measure.probes.nudge import NudgedLate, nudged, nudged_copy
from gm.measure.probes.rnn import FastRnn
from gm.measure.probes.rounding import MANTISSA_BITS, Rounding
from gm.measure.reference import Reference
from gm.measure.repeats import first_unlike, is_beyond_rounding, repeated, require_repeatable
from gm.measure.trials import Trial
from gm.run.blame import Unavailable
from gm.run.decisions import Decisions, Replay
from gm.run.runner import Context, Pass
from gm.tensors.kinds import SIXTEEN_BITS, is_inexact

# The largest error of many elements hardly varies between samples. That of a few does, so they get more samples.
_FEW_ELEMENTS = 64
_NUDGES = {False: 2, True: 5}
_ROUNDINGS = {False: 3, True: 12}


class Noise:
    """The probes of one model on one device, around a pass that was made with `flags` and gave `outputs`."""

    def __init__(
        self, passes: Passes, flags: Flags, outputs: Outputs, reference: Reference | None, *, in_full: bool = False
    ) -> None:
        """Without a reference no check could show a tie, so decisions are left free and their effect is noise."""
        self.runner, self.device, self.flags, self._float64 = passes.runner, passes.device, flags, passes.float64(flags)
        self._passes, self._outputs = passes, outputs
        self.unavailable: dict[str, str] = {}
        self.emulations: dict[Precision, tuple[Pass, Flags]] = {}  # for each precision that `coarse` has measured
        self._again = functools.partial(self.runner.again, device=self.device)
        tensors = [tensor for output in outputs for tensor in tensors_of(output.fields).values()]
        floats = list(filter(is_inexact, tensors))
        self._few = any(tensor.numel() < _FEW_ELEMENTS for tensor in floats)
        self._has_no_limits = reference is not None and not floats  # it has to be equal, and float64 shows its ties
        self._roundings = _ROUNDINGS[self._few]
        is_steady = reference is not None and reference.is_steady
        is_exact = self._has_no_limits and all(type(output.comparator) is Elementwise for output in outputs)
        # A probe then only has to show that no decision flips which gm cannot replay.
        self._has_only_ties = is_steady and is_exact
        self._needs_free = not self._has_only_ties and (len(floats) < len(tensors) or not is_steady)
        try:
            self.survey: Survey | None = passes.survey(flags, in_full=in_full)
        except Unavailable as error:
            self.survey, self.unavailable["repeat"] = None, str(error)
        self._decisions = self.survey.decisions if self.survey and reference else Decisions()
        self.watch = self.survey.watch if self.survey else None
        own = [tensor.dtype for tensor in (*self.runner.parts.state().values(), *floats)]
        self.dtypes = set(own) | (self.watch.dtypes if self.watch else set())

    @property
    def own_rounding(self) -> Precision | None:
        """The coarse rounding that the model brings with it, whatever flags gm sets."""
        rounds_to = self.watch.rounds_to if self.watch else self.dtypes
        if torch.bfloat16 in rounds_to:
            return "bf16"
        return "fp16" if torch.float16 in rounds_to else "tf32" if self.watch and self.watch.sets_tf32 else None

    @property
    def replays(self) -> bool:
        return bool(self._decisions.taken)

    def fine(self, *, quick: bool = False) -> list[Trial]:
        """float64, repeats and last-bit nudges.

        `quick` is for a diagnosis. It takes the fewest samples that give a limit, and leaves repeats out of it.
        """
        trials = self._in_float64()
        repeats = [] if quick else [self._repeat()]
        count = 1 if quick or self._has_no_limits else _NUDGES[self._few] + ("float64" in self.unavailable)
        for sample in range(count):
            trials += self._attempt("nudge", functools.partial(self.nudge, sample))
        if not quick:
            rounding = self.own_rounding or self.flags.precision
            if any(is_beyond_rounding(self._outputs, trial.outputs, rounding) for trial in trials):
                repeats += first_unlike(self._passes, self.flags, self._outputs)  # two may have agreed by chance
            require_repeatable(self._passes, self.flags, self._outputs, repeats, rounding)
            trials += [Trial("repeat", False, each) for each in repeats]
        if any(isinstance(module, torch.nn.RNNBase) for module in self.runner.parts.modules().values()):
            for sample in range(1 + self._few):
                trials += self._attempt("rnn", functools.partial(self._shaken_rnn, sample))
        if self.own_rounding and not quick:
            bits = MANTISSA_BITS[self.own_rounding]
            # The float64 run shows what casts cost, so with it the products that stay in float32 are left alone.
            short = self.own_rounding != "tf32" and "float64" not in self.unavailable
            short &= not (self.watch and self.watch.sets_tf32)
            for sample in range(1, 3 - self._has_only_ties):
                run = functools.partial(self._rounded, self.flags, bits, sample, only_16_bits=short)
                trials += self._attempt("rounding", run, coarse=True)
        return trials

    def coarse(self, precision: Precision) -> list[Trial]:
        """The real thing where the device has it, else autocast on the CPU with its products emulated."""
        bits, flags = MANTISSA_BITS[precision], Flags.of(precision)
        real = self.device.type != "cpu" and why_unsupported(self.device, precision) is None
        plain = functools.partial(self._rounded, STRICT, bits, factors=True, results=precision != "tf32")
        ways = [plain]
        if real or (precision != "tf32" and self.device.type == "cpu" and _has_cpu_autocast(precision)):
            ways.insert(0, functools.partial(self._rounded, flags, bits))
        probe = precision if real else f"emulated {precision}"
        for way in ways:
            trials = self._attempt(probe, functools.partial(way, 0), coarse=True)
            if trials:
                self.unavailable.pop(probe, None)
                self.emulations[precision] = functools.partial(way, 0), STRICT if way is plain else flags
                for sample in range(1, self._roundings):
                    trials += self._attempt(probe, functools.partial(way, sample), coarse=True)
                return trials
            probe = f"emulated {precision}"
        return []

    def float64(self, within: Sequence[Context]) -> Outputs:
        return (self._float64.again(within) if within else self._float64.run().outputs).without_scores()

    def nudge(self, sample: int, within: Sequence[Context]) -> Outputs:
        """16-bit values that the model only widens are the same everywhere, and their last bit is no noise."""
        exact = SIXTEEN_BITS if self.watch and not self.watch.computes_in_16_bits else ()

        def change(_: str, tensor: Tensor) -> Tensor:
            return tensor if tensor.dtype in exact else nudged_copy(tensor, sample)

        self.runner.rewind()
        own = [tensor for tensor in self.runner.parts.state().values() if tensor.dtype not in exact]
        weights = nudged(own, sample) if own else NudgedLate(sample, exact)
        return self._again(self.flags, within=[weights, *within], change=change)

    def _repeat(self) -> Outputs:
        """The surveyed pass is one, unless it is the checked one itself, as with portable draws."""
        seen = self.survey.outputs if self.survey else None
        return repeated(self._passes, self.flags) if seen is None or seen is self._outputs else seen

    def _in_float64(self) -> list[Trial]:
        try:
            if self._has_only_ties and not self._float64.run().decisions.are_as(self._decisions.taken):
                return [Trial("float64", False, self.float64([]), tipped=True)]
            outputs, tipped = self._float64.replaying(self._decisions.taken)
        except Unavailable as error:
            self.unavailable["float64"] = str(error)
            return []
        free = [Trial("float64", False, self.float64([]), tipped=True)] if tipped and self._needs_free else []
        return [Trial("float64", False, outputs), *free]

    def _shaken_rnn(self, sample: int, within: Sequence[Context]) -> Outputs:
        return self._again(self.flags, within=[*within, FastRnn(sample)])

    def _rounded(self, flags: Flags, bits: int, sample: int, within: Sequence[Context], **options: bool) -> Outputs:
        return self._again(flags, within=[*within, Rounding(bits, sample, **options)])

    def _attempt(self, probe: str, run: Pass, *, coarse: bool = False) -> list[Trial]:
        """If a decision would have tipped, a second, free pass shows what that does to integers, rows and shapes."""
        replay = Replay(self._decisions.taken)
        try:
            free = functools.cache(lambda: run([]))
            # Following the operators costs more than a pass, and a discrete result that is the same needs no replay.
            is_likely_the_same = self._has_no_limits and not coarse and not self.own_rounding
            if not self.replays or (is_likely_the_same and are_identical(free(), self._outputs)):
                return [Trial(probe, coarse, free())]
            trials = [Trial(probe, coarse, run([replay]))]
            if replay.tipped and self._needs_free:
                trials.append(Trial(probe, coarse, free(), tipped=True))
        except Unavailable as error:  # fewer probes make no limit wider
            self.unavailable[probe] = str(error)
            return []
        return trials


def _has_cpu_autocast(precision: Precision) -> bool:
    """Older torch raises when asked for fp16 on a CPU, or only warns and runs in float32."""
    return precision != "fp16" or TORCH_RELEASE >= (2, 2)

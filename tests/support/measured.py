"""Goldens made in memory, for tests of limits and comparators that need no store."""

import gm
from gm.compare.differences import failures
from gm.compare.outputs import split
from gm.environment.detect import CPU, detect_key
from gm.environment.flags import STRICT
from gm.judge.passes import Passes
from gm.measure.assemble import values_golden
from gm.measure.golden import Measurement
from gm.run.options import Options
from gm.run.runner import Runner
from gm.store.format import decode, encode


class Recorded:
    """A model's golden after a trip through the file format, and its output."""

    def __init__(self, model, inputs, also=(), **options):
        self.options = Options.parse(**options)
        self.runner = Runner(model, inputs, self.options, CPU)
        run = self.runner.run(STRICT)
        measurement = Measurement(Passes(self.runner, CPU), "fp32", run.outputs)
        self.golden = decode(encode(measurement.golden(detect_key(CPU, "fp32"), run.outputs, also)), "memory")
        self.value, self.warnings, self.record = run.value, measurement.warnings, self.golden.record

    def failures(self, value, precision="fp32"):
        return failures(split(value, self.options.rules), self.golden, precision)

    def passes(self, value, precision="fp32"):
        return not self.failures(value, precision)


class Values(Recorded):
    """The golden of `golden.check`."""

    def __init__(self, value, **options):
        self.options = Options.parse(**options)
        golden, self.warnings = values_golden(
            detect_key(CPU, "fp32"), split(value, self.options.rules), self.options.allow
        )
        self.golden, self.value = decode(encode(golden), "memory"), value


def linear(rows=32, inner=256, columns=64):
    """A product and its input, with the same product summed in another order: healthy drift."""
    weight, x = gm.randn(inner, columns, seed=1) / inner**0.5, gm.randn(rows, inner, seed=2)
    drifted = sum(a @ b for a, b in zip(x.flip(1).split(7, 1), weight.flip(0).split(7), strict=True))
    return weight, x, drifted

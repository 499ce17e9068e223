"""Goldens whose limits come from samples that a test chooses."""

from measured import Recorded

from gm.compare.bounds import Calibration
from gm.compare.comparators.base import Sample
from gm.compare.outputs import split
from gm.environment.detect import CPU, detect_key
from gm.measure.golden import assemble
from gm.run.options import Options
from gm.store.format import decode, encode


class Calibrated(Recorded):
    def __init__(self, value, samples=(), *, tipped=(), scale=1.0, compare=None, **calibration):
        self.options, self.value = Options.parse(compare=compare), value
        outputs, limits = split(value, self.options.rules), {}
        for output in outputs:
            found = [
                Sample("probe", False, split(other, self.options.rules).by_path[output.path].fields, tips, scale)
                for tips, others in ((False, samples), (True, tipped))
                for other in others
            ]
            limits[output.path] = output.comparator.measure(output.fields, found, Calibration("fp32", **calibration))
        self.golden = decode(encode(assemble(detect_key(CPU, "fp32"), "run", outputs, {"fp32": limits})), "memory")
        self.limit = self.golden.record.outputs[0].limits["fp32"]

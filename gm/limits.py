"""The one rule for limits, and its numbers for each kind of site.

A limit is a margin times the error of a trusted computation at the same site and dtype, and at least a floor. Errors
are shares of a tensor's size. A `unit` is the most that one rounding moves a value, and may be 0 for float32.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from gm.schema import RelativeError

FLOAT32_UNIT, TF32_UNIT = 2.0**-24, 2.0**-11
EQUAL = RelativeError(1e-12, 1e-12)  # the limit of integers


@dataclass(frozen=True)
class Rule:
    margin: float
    roundings: float = 0.0
    share: float = 0.0  # the floor where that many roundings are less, as in float32

    def floor(self, unit: float = 0.0) -> float:
        return max(self.roundings * unit, self.share)

    def limit(self, trusted: float, unit: float = 0.0) -> float:
        return max(self.floor(unit), self.margin * trusted)  # in this order, an error of NaN widens nothing


@dataclass(frozen=True)
class TensorRule:
    """For both numbers of a `RelativeError`."""

    rms: Rule
    worst: Rule

    def floor(self, unit: float = 0.0) -> RelativeError:
        return RelativeError(self.rms.floor(unit), self.worst.floor(unit))

    def limit(self, trusted: RelativeError, unit: float = 0.0) -> RelativeError:
        return RelativeError(self.rms.limit(trusted.rms, unit), self.worst.limit(trusted.worst, unit))

    def with_margins(self, rms: float, worst: float) -> TensorRule:
        return TensorRule(replace(self.rms, margin=rms), replace(self.worst, margin=worst))


# An element, against the probes of its recording. Healthy drift at strict fp32 is mostly 1 to 3 times the distance from
# float64, and reaches 21 times in cuDNN's RNNs. The floor is about torch.testing's rtol for float32.
FINE = Rule(32, roundings=32)
# Rounding to 16 bits or TF32 is predicted within a factor of 2, and two results can each be two roundings off.
COARSE = Rule(3, roundings=4)

# An operator, against torch's healthy kernel or an accepted recording. Most 16-bit ones reach at most 0.8 and 3.5
# roundings. Sums in 16 bits start at 1.8, and 8 elements that are 25% off at 31. float32 kernels trade more of their
# accuracy: bicubic upsampling reaches 213 roundings, and Winograd's convolution 100.
OPERATOR = TensorRule(Rule(2, 1.3, 400 * FLOAT32_UNIT), Rule(2, 10, 4_000 * FLOAT32_UNIT))
TF32_PRODUCT = TensorRule(Rule(2, 2.5), Rule(2, 20))  # healthy ones reach 1.1 and 6.1

# A module, against its recording: the same code on other kernels stays within a factor of 1.5. A norm or an activation
# written out in 16-bit steps reaches 0.9 and 5 roundings, and cuDNN's recurrent layers 1.1e-5.
MODULE = TensorRule(Rule(3, 1.5, 3e-5), Rule(4, 12, 3e-4))
# A large error comes from a few elements that cancel, and varies with them: a router's by a factor of 4.
SENSITIVE = MODULE.with_margins(8, 12)
# A module of a form, for naming it only. Healthy ones reach 6 roundings and 1.3e-5. A change of 0.1% gives 5e-4.
TAPPED = Rule(0, 16, 1e-4)

# A side of `gm.assert_same`, against the other side. At 16 bits that is as for a module. In float32, sums in another
# order can be many times worse, and a cast to 16 bits is a thousand times worse.
SIDE_FLOAT32 = MODULE.with_margins(FINE.margin, FINE.margin)
# The same for one that gm cannot see into, of which this is the only check. XLA and Triton reach 10 roundings.
HIDDEN_FLOAT32 = TensorRule(Rule(16, 64), Rule(16, 640))
SIDE_GAIN = Rule(1, 1.5)  # a factor that is rounded once is a gain of one rounding

# A kernel, against its formula in the same dtypes. In float32 it gets `SIDE_FLOAT32` too, up to a limit of 0.1%.
KERNEL = TensorRule(Rule(3, 2, 3e-5), Rule(4, 16, 3e-4))
# Its gain, once a golden has measured that. Other last bits move the rounding of a row's scale by about this share.
KNOWN_GAIN = Rule(3, share=5e-4)
# The gain of one row or column, against the formula's. Its elements may share the roundings of a scale and a sum.
SLICE_GAIN = Rule(4, 2.5)
# A whole model, against itself with formulas. Each kernel may be 3 times as rough, and those errors can add up.
WHOLE_MODEL = Rule(8, share=0.01)
WHOLE_BY_LUCK = Rule(8, share=0.1)  # for few elements, and for a run, whose decisions are not replayed

# A result's distance from float64, against the golden's. Rounding took the sweep's outputs at most 1.1% from float64 at
# tf32 and fp16, and 8.1% at bf16.
FINE_GAP, COARSE_GAP = Rule(COARSE.margin, share=0.01), Rule(COARSE.margin, share=0.15)

# A step, against its recording. Healthy gradients are off by 1 to 5 roundings. cuDNN's filter gradients and recurrent
# layers reach 1e-5, and a cast to float16 gives 2e-4.
GRADIENTS = Rule(SENSITIVE.rms.margin, 16, 1e-4)
WEIGHT = Rule(
    4, 1.1
)  # beyond its own rounding: weight decay and the step are two writes where a fused kernel makes one
STATE = Rule(FINE.margin, WEIGHT.roundings, MODULE.rms.share)  # it may be one number, whose error is luck

# Compiled code and forms, against eager code: a compiler rounds less often, and other kernels stay within 1.5 times.
COMPILED = replace(MODULE.rms, margin=2)
COMPILED_FEW = replace(MODULE.rms, margin=4)  # the RMS error of a few elements may be twice as large again
COMPILED_GAIN = Rule(1, 4)  # 1.6% at bfloat16, as for values that gm cannot run again
COMPILED_COPY = MODULE.with_margins(FINE.margin, FINE.margin)  # in float32
# A compiled run or a form, against what rounding does to the eager run. Healthy bfloat16 gradients are up to 2% off.
COURSE_GRADIENTS, COURSE_UPDATES = Rule(4, share=0.1), Rule(4, share=0.5)

"""The cases of each architecture: with float32 weights at every precision, with 16-bit weights, and in FP8."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .architecture import Specimen
from .fp8 import quantised
from .rows import FP8, PRECISIONS, WEIGHTS_16, brief

_AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Case:
    suffix: str  # of the architecture's name
    precisions: dict[str, str]  # by setting
    copy_of: Callable[[Specimen], Specimen]

    @property
    def declared(self) -> tuple[str, ...]:
        return tuple(self.precisions.values())


CASES = (
    Case("", dict(zip(PRECISIONS, PRECISIONS, strict=True)), Specimen.copy),
    Case(f"-{WEIGHTS_16}", {WEIGHTS_16: "fp32"}, Specimen.with_16_bit_weights),
    Case(f"-{FP8}", {FP8: "fp32"}, quantised),
)


def why_not_without_gm(specimen: Specimen, device: str, setting: str) -> str | None:
    """Why a model is of no use at a setting, whatever gm does."""
    try:
        with torch.autocast(torch.device(device).type, _AUTOCAST.get(setting), enabled=setting in _AUTOCAST):
            output = specimen.run(device)
    except Exception as error:
        return brief(error)
    return None if output.isfinite().all() else "its output is not finite"

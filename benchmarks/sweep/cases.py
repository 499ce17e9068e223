"""The two cases of each architecture: one with float32 weights at every precision, and one with 16-bit weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .architecture import Specimen
from .rows import PRECISIONS, WEIGHTS_16, brief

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
)


def why_not_without_gm(specimen: Specimen, device: str, setting: str) -> str | None:
    """Why a model is of no use at a setting, whatever gm does."""
    try:
        with torch.autocast(torch.device(device).type, _AUTOCAST.get(setting), enabled=setting in _AUTOCAST):
            output = specimen.run(device)
    except Exception as error:
        return brief(error)
    return None if output.isfinite().all() else "its output is not finite"

"""Writes that no operator shows, as by a Triton kernel or NumPy. They leave a tensor unlike its twin rounded."""

from __future__ import annotations

from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor

from gm.run.operators import Call
from gm.tensors.blocks import blocks
from gm.tensors.kinds import SIXTEEN_BITS, WORDS, without_repeats

_FEW = 1 << 15  # elements: `torch.equal` takes them one by one
_FLAGS = 32  # of one module that wait to be joined: each takes 512 bytes of a GPU
_OPTIMIZERS = str(Path(torch.optim.__file__).parent / "_")[:-1]


class Unseen:
    """The modules that run a kernel which cannot run on twins."""

    def __init__(self) -> None:
        self._known: set[tuple[str | None, bool]] = set()  # with whether it rounds to 16 bits
        self._doubts: dict[tuple[str | None, bool, torch.device], list[Tensor]] = {}  # whether they are among those
        self._stretch: object | None = None

    def stretch_of(self, call: Call) -> Hashable:
        """The same for calls in a row that torch's own optimizers make, between which nothing writes unseen."""
        is_torchs = call.frame is not None and call.frame.f_code.co_filename.startswith(_OPTIMIZERS)
        self._stretch = (self._stretch or object()) if is_torchs else None
        return self._stretch

    def add(self, module: str | None, tensor: Tensor) -> None:
        self._known.add((module, tensor.dtype in SIXTEEN_BITS))

    def by_module(self) -> dict[str | None, bool]:
        """After the pass: whether any of a module's rounds to 16 bits."""
        found = self._known | {place[:2] for place, flags in self._doubts.items() if torch.stack(flags).any()}
        return {module: (module, True) in found for module, _ in found}

    def take_over(self, own: Tensor, twin: Tensor, module: str | None, *, was_cast: bool) -> None:
        """Give the twin the elements that were written unseen. A GPU is not waited for.

        If `own` `was_cast` from the twin, a GPU's cast gives the same bits again, even of a NaN.
        """
        if 0 in own.stride():
            twin, own = without_repeats(twin), without_repeats(own)
        if own.is_cpu and _rounds_to(twin, own):
            return
        with torch.inference_mode():
            rounded, word = twin.to(dtype=own.dtype), WORDS[own.element_size()]
            stale = rounded.view(word) != own.view(word)
            if not (was_cast and own.is_cuda):
                stale.masked_fill_(rounded.isnan() & own.isnan(), False)
            torch.where(stale, own, twin, out=twin)
            flags = self._doubts.setdefault((module, own.dtype in SIXTEEN_BITS, own.device), [])
            flags.append(stale.any())
            if len(flags) > _FLAGS:
                flags[:] = [torch.stack(flags).any()]


def _rounds_to(twin: Tensor, own: Tensor) -> bool:
    if own.numel() <= _FEW:
        return torch.equal(twin.to(dtype=own.dtype), own)
    word = WORDS[own.element_size()]
    flipped = (twin[block].to(own.dtype).view(word).bitwise_xor_(own[block].view(word)) for block in blocks(own.shape))
    return not any(any(each.aminmax()) for each in flipped)

"""Writes that no operator shows, as by a Triton kernel or NumPy. They leave a tensor unlike its twin rounded.

Looking at each argument of each call costs a GPU as much as the rest of the pass. So in a loop that has shown no such
write, many arguments are looked at together, after their use. If one turns up then, the pass is spoiled.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from gm.run.decisions import line_of
from gm.run.operators import Call
from gm.tensors.blocks import blocks
from gm.tensors.kinds import SIXTEEN_BITS, WORDS, without_repeats

_FEW = 1 << 15  # elements: `torch.equal` takes them one by one
_FLAGS = 32  # of one module that wait to be joined: each takes 512 bytes of a GPU
_ROUTINE = 2  # calls from one line of one module: a decoder's second token may take other kernels than its prompt
_WAITING, _ON_A_GPU = 1 << 18, 64  # elements that may wait, and how many times as many there
_LEAST = 1 << 8  # elements that a waiting tensor counts as
_OPTIMIZERS = str(Path(torch.optim.__file__).parent / "_")[:-1]


class Unseen:
    """The modules that run a kernel which cannot run on twins."""

    def __init__(self, *, may_wait: bool = False) -> None:
        self._known: set[tuple[str | None, bool]] = set()  # with whether it rounds to 16 bits
        self._doubts: dict[tuple[str | None, bool, torch.device], list[Tensor]] = {}  # whether they are among those
        self._stretch: object | None = None
        self._calls = Counter[Hashable]()
        self._waiting: dict[tuple[torch.dtype, torch.device], list[tuple[Tensor, Tensor]]] = {}
        self._may_wait, self._load = may_wait, 0
        self.waits = False
        self.is_spoiled = False  # an operator may have used a twin that lacked such a write

    def stretch_of(self, call: Call) -> Hashable:
        """The same for calls in a row that torch's own optimizers make, between which nothing writes unseen."""
        is_torchs = call.frame is not None and call.frame.f_code.co_filename.startswith(_OPTIMIZERS)
        self._stretch = (self._stretch or object()) if is_torchs else None
        return self._stretch

    def is_routine(self, call: Call) -> bool:
        """Whether what it only reads can wait."""
        if not self._may_wait or self._stretch:
            return False
        self._calls[place := (call.operator, call.module, line_of(call))] += 1
        if self._calls[place] <= _ROUTINE:
            return False
        self.waits = self._may_wait = self.waits or not self._has_found_any()
        return self.waits

    def add(self, module: str | None, tensor: Tensor) -> None:
        self._known.add((module, tensor.dtype in SIXTEEN_BITS))

    def by_module(self) -> dict[str | None, bool]:
        """After the pass: whether any of a module's rounds to 16 bits."""
        found = self._known | {place[:2] for place, flags in self._doubts.items() if torch.stack(flags).any()}
        return {module: (module, True) in found for module, _ in found}

    def puts_off(self, own: Tensor, twin: Tensor) -> bool:
        """In place of `take_over`, while it `waits`. Not for a tensor whose work costs more than its launches."""
        load = max(_LEAST, own.numel() // (1 if own.is_cpu else _ON_A_GPU))
        if not self.waits or load > _FEW:
            return False
        self._waiting.setdefault((own.dtype, own.device), []).append((own.data, twin))
        self._load += load
        if self._load > _WAITING:
            self.catch_up()
        return True

    def catch_up(self) -> None:
        """A write that `take_over` has found meanwhile counts too, since that has removed its traces."""
        if not self.waits:
            return
        with torch.inference_mode():
            pairs = (map(_flatten_dense_tensors, zip(*each, strict=True)) for each in self._waiting.values())
            self.is_spoiled = self._has_found_any() or not all(_has_its_bits(*pair) for pair in pairs)
        self._waiting, self._load = {}, 0
        self.waits = self._may_wait = not self.is_spoiled

    def take_over(self, own: Tensor, twin: Tensor, module: str | None, *, was_cast: bool) -> None:
        """Give the twin the elements that were written unseen. A GPU is not waited for.

        If `own` `was_cast` from the twin, a GPU's cast gives the same bits again, even of a NaN.
        """
        if 0 in own.stride():
            twin, own = without_repeats(twin), without_repeats(own)
        if own.is_cpu and _rounds_to(twin, own):
            return
        with torch.inference_mode():
            stale = _unlike(own, twin, same_nans=was_cast and own.is_cuda)
            torch.where(stale, own, twin, out=twin)
            flags = self._doubts.setdefault((module, own.dtype in SIXTEEN_BITS, own.device), [])
            flags.append(stale.any())
            if len(flags) > _FLAGS:
                flags[:] = [torch.stack(flags).any()]

    def _has_found_any(self) -> bool:
        by_device: dict[torch.device, list[Tensor]] = {}
        for (*_, device), flags in self._doubts.items():
            by_device.setdefault(device, []).extend(flags)
        if any(torch.stack(flags).any() for flags in by_device.values()):
            return True
        self._doubts = {}
        return False


def _unlike(own: Tensor, twin: Tensor, *, same_nans: bool = False) -> Tensor:
    rounded, word = twin.to(dtype=own.dtype), WORDS[own.element_size()]
    found = rounded.view(word) != own.view(word)
    return found if same_nans else found.masked_fill_(rounded.isnan() & own.isnan(), False)


def _has_its_bits(own: Tensor, twin: Tensor) -> bool:
    return own.shape == twin.shape and ((own.is_cpu and _rounds_to(twin, own)) or not _unlike(own, twin).any())


def _rounds_to(twin: Tensor, own: Tensor) -> bool:
    if own.numel() <= _FEW:
        return torch.equal(twin.to(dtype=own.dtype), own)
    word = WORDS[own.element_size()]
    flipped = (twin[block].to(own.dtype).view(word).bitwise_xor_(own[block].view(word)) for block in blocks(own.shape))
    return not any(any(each.aminmax()) for each in flipped)

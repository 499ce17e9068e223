"""How far each tensor of a real pass is from what the exact results of its operators would give."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gm.judge.errors import is_judged
from gm.judge.operator_limits import has_one_right_result
from gm.judge.operators import exact_results
from gm.judge.tape import starts_anew
from gm.run.collectives import can_mirror, mirrored
from gm.run.decisions import kind_of
from gm.run.formulas.defaults import with_own_defaults
from gm.run.operators import Call
from gm.run.stream import Proceed
from gm.tensors.blocks import in_blocks
from gm.tensors.kinds import has_memory, is_narrow, widened, without_repeats
from gm.tensors.storages import ByStorage, storage_of
from gm.tensors.tree import tensors_in

_BLOCK = 1 << 16  # elements: all that is computed of so many stays in the cache


@dataclass(slots=True)
class Residue:
    values: Tensor  # real less exact. It mirrors a storage, element by element
    dtype: torch.dtype  # of that storage
    epoch: int  # operators of another take the tensor to be exact
    depth: int = 0  # how many operators in a row it has come through
    step: int = 0  # that has last written or measured it
    largest: Tensor | None = None  # the norm of the state that it has come from

    def of(self, tensor: Tensor) -> Tensor:
        return self.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Residues:
    """The result of a draw, a decision or a softmax has none, and neither has one that gm cannot compute exactly."""

    def __init__(self) -> None:
        self._table = ByStorage[Residue]()

    def get(self, tensor: Tensor, epoch: int | None = None) -> Residue | None:
        found = self._table.get(tensor) if is_narrow(tensor) and has_memory(tensor) else None
        if found is None or found.dtype != tensor.dtype or epoch not in (None, found.epoch):
            return None
        return found if len(found.values) * tensor.element_size() == storage_of(tensor).nbytes() else None

    def forget(self, tensor: Tensor, epoch: int | None = None) -> None:
        residue = self.get(tensor, epoch)
        if residue and epoch is not None and tensor.is_contiguous() and tensor.numel() == len(residue.values):
            self._table.discard(tensor)
        elif residue:
            without_repeats(residue.of(tensor)).zero_()

    def error_and_size(self, tensor: Tensor, epoch: int) -> Tensor:
        """The norms of its residue and of its exact value."""
        real, residue = tensor.detach(), self.get(tensor, epoch)
        parts = _in_blocks(real, *([residue.of(real)] if residue else []))
        return functools.reduce(Tensor.hypot_, itertools.starmap(_norms, parts))

    def follow(self, call: Call, proceed: Proceed, epoch: int, step: int) -> Any:
        """Make a call, and give its results their residues."""
        if can_mirror(call):
            return self._exchanged(call, proceed, epoch)
        given = call.tensors()[: 1 if kind_of(call) == "gate" else None]  # a gate takes the real decision
        found = [(tensor, residue) for tensor in given if (residue := self.get(tensor, epoch))]
        exact = []
        if _has_exact(call) and (found or call.operator.kind != "lookup"):
            wide = {id(tensor): _exact_value(tensor, residue) for tensor, residue in found}
            moved = with_own_defaults(call).with_tensors(wide)
            exact = exact_results(moved, spare=wide.values())
        result, depth = proceed(call), 1 + max((residue.depth for _, residue in found), default=0)
        for at, real in enumerate(call.results_of(result)):
            if not is_judged(real) or not is_narrow(real) or real.is_complex():
                continue
            if at >= len(exact) or exact[at].shape != real.shape or exact[at].is_complex():
                self.forget(real)
                continue
            before = (residue.largest for tensor, residue in found if tensor.shape == real.shape)
            largest, own = next((each for each in before if each is not None), None), self._keep(real, exact[at], epoch)
            own.depth, own.step, own.largest = max(depth, own.depth), step, largest
        return result

    def _exchanged(self, call: Call, proceed: Proceed, epoch: int) -> Any:
        """The residues go the same way. The rounding of a sum over ranks itself is left out."""
        written = set(map(id, call.written()))

        def mirror_of(tensor: Tensor) -> Tensor:
            residue = self._made(tensor, epoch) if id(tensor) in written else self.get(tensor, epoch)
            return residue.of(tensor) if residue else torch.zeros_like(tensor, dtype=torch.float32)

        moved, result = mirrored(call, mirror_of), proceed(call)
        for values, real in () if written else zip(tensors_in(moved), tensors_in(result), strict=True):
            self._made(real, epoch).of(real).copy_(values)
        return result

    def _made(self, real: Tensor, epoch: int, *, will_be_written: bool = False) -> Residue:
        residue = self.get(real, epoch)
        if residue is None:
            count = storage_of(real).nbytes() // real.element_size()
            make = torch.empty if will_be_written and real.numel() == count and real.is_contiguous() else torch.zeros
            with torch.inference_mode(False):
                residue = Residue(make(count, dtype=torch.float32, device=real.device), real.dtype, epoch)
            self._table.set(real, residue, 4 * count)
        return residue

    def _keep(self, real: Tensor, exact: Tensor, epoch: int) -> Residue:
        residue = self._made(real, epoch, will_be_written=True)
        if real.is_contiguous() or all(stride or n == 1 for stride, n in zip(real.stride(), real.shape, strict=True)):
            for values, own, wide in _in_blocks(residue.of(real), real.detach(), exact):
                _subtract(own, widened(wide), values).nan_to_num_(0, 0, 0)
        return residue


def _subtract(own: Tensor, wide: Tensor, out: Tensor) -> Tensor:
    if own.is_cuda:
        return torch.sub(own, wide.detach(), out=out)
    difference = widened(own).sub_(wide)
    return out.copy_(difference if difference.device == out.device else difference.float())


def _exact_value(tensor: Tensor, residue: Residue) -> Tensor:
    wide = widened(tensor)
    for part, values in _in_blocks(wide, residue.of(tensor)):
        part.sub_(values if values.is_cuda else widened(values))  # a GPU's kernel widens what it reads
    return wide


def _norms(real: Tensor, residue: Tensor | None = None) -> Tensor:
    wide = widened(real)
    if residue is None:
        return torch.stack([wide.new_zeros(()), torch.linalg.vector_norm(wide)])
    error = widened(residue)
    return torch.stack([torch.linalg.vector_norm(error), torch.linalg.vector_norm(wide.sub_(error))])


def _in_blocks(*tensors: Tensor) -> Iterable[Sequence[Tensor]]:
    """On a CPU, making a large temporary costs more than computing it."""
    return in_blocks(tensors, _BLOCK) if tensors[0].is_cpu else [tensors]


def _has_exact(call: Call) -> bool:
    if (
        call.in_kernel
        or call.operator.kind in ("blank", "random", "collective")
        or kind_of(call) not in (None, "gate")
        or starts_anew(call.operator)
    ):
        return False
    given = call.tensors()
    return has_one_right_result(call) and any(map(is_narrow, given)) and all(map(has_memory, given))

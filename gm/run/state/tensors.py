"""The values of the tensors that a model holds."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gm.run.model_parts import ModelParts, is_plain
from gm.run.reach import Reach
from gm.run.state.saved import Impurity
from gm.tensors.kinds import bits_of, checksum_of, copy_on, is_dense


class Tensors:
    """The values of parameters, buffers and the tensors in other objects, their gradients, and which are frozen.

    Parameters are large and rarely change, so unless `copy_parameters` is set they are only summed: a change to them
    is then seen, and cannot be undone.
    """

    def __init__(self, parts: ModelParts, reach: Reach, *, copy_parameters: bool) -> None:
        self._parts = parts
        named = parts.named_tensors()
        known = set(map(id, named.values()))
        unnamed = (tensor for tensor in reach.tensors if id(tensor) not in known and is_plain(tensor))
        self._unnamed = {f"(tensor {number} of an object)": tensor for number, tensor in enumerate(unnamed)}
        self._tensors = named | self._unnamed
        self._sums = _checksums(self._tensors)
        copied = ((name, t) for name, t in self._tensors.items() if copy_parameters or not isinstance(t, nn.Parameter))
        self._copies = {name: copy_on(t, t.device) for name, t in copied if name in self._sums}
        self._grads = [(t, None if t.grad is None else t.grad.clone()) for t in self._tensors.values() if t.is_leaf]
        self._trained = [(tensor, tensor.requires_grad) for tensor, _ in self._grads]
        others = (*parts.loose.values(), *self._unnamed.values())
        buffers = {id(buffer) for module in parts.modules().values() for buffer in module._buffers.values()}
        self._free = {id(t) for t in others if not isinstance(t, nn.Parameter)} - buffers  # these need no waiver
        self._versions = {name: version_of(t) for name, t in self._tensors.items()}
        self._had_grads = [(t.grad, version_of(t.grad)) for t, _ in self._grads]
        self.are_written = False  # whether `impurity` has ever seen a change, allowed or not

    def impurity(self) -> Impurity | None:
        changed = self._changed()
        grads = zip(self._grads, self._had_grads, strict=True)
        self.are_written |= bool(changed) or any(t.grad is not g or version_of(g) != v for (t, _), (g, v) in grads)
        refused = [name for name in changed if id(self._tensors.get(name)) not in self._free]
        named = self._parts.named_tensors() if refused else {}
        refused = [name for name in refused if not self._is_only_cast(name, named.get(name))]
        return Impurity("stateful", refused) if refused else None

    def lost(self) -> set[str]:
        """The tensors whose first values a pass has overwritten for good."""
        return {name for name in self._changed() if name in self._sums and name not in self._copies}

    def restore(self) -> None:
        for name in self._changed():
            if name in self._copies:
                _overwrite(self._tensors[name], self._copies[name])
        for tensor, was_trained in self._trained:
            if tensor.is_leaf and tensor.requires_grad != was_trained:
                tensor.requires_grad_(was_trained)
        for tensor, grad in self._grads:
            if tensor.grad is not None or grad is not None:
                tensor.grad = None if grad is None else grad.clone()

    def _is_only_cast(self, name: str, now: Tensor | None) -> bool:
        """Whether a buffer was replaced by itself in another dtype, as a table of positions is under autocast."""
        before = self._copies.get(name)
        if before is None or now is None or isinstance(now, nn.Parameter) or now.dtype == before.dtype:
            return False
        return now.device == before.device and torch.equal(now, before.to(now.dtype))

    def _changed(self) -> list[str]:
        """The version shows a change that keeps the sum, as when a queue of frames is rolled."""
        now = _checksums(self._parts.named_tensors() | self._unnamed)
        return [name for name in self._sums | now if self._sums.get(name) != now.get(name) or self._is_written(name)]

    def _is_written(self, name: str) -> bool:
        tensor = self._tensors[name]
        if version_of(tensor) == self._versions[name]:
            return False
        if id(tensor) in self._free:
            return True
        before = self._copies.get(name)
        if before is None or (before.dtype, before.device) != (tensor.dtype, tensor.device):
            return False
        return not torch.equal(bits_of(tensor), bits_of(before))


def version_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    if (tensor.shape, tensor.dtype) == (values.shape, values.dtype) and tensor.is_contiguous():
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(values)
    else:
        tensor.data = values.clone()


def _checksums(tensors: dict[str, Tensor]) -> dict[str, tuple[torch.Size, int]]:
    """Sums of the bits, since a kernel or `.data` can write without raising a tensor's version."""
    sums: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if is_dense(tensor):
            sums.setdefault(tensor.device, {})[name] = checksum_of(tensor)
    totals = {
        n: t for group in sums.values() for n, t in zip(group, torch.stack([*group.values()]).tolist(), strict=True)
    }
    return {name: (tensor.shape, totals[name]) for name, tensor in tensors.items() if name in totals}

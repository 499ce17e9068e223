"""float64 behind the model's back.

Each floating-point storage that a pass writes has a float64 twin, and each operator runs on the twins. The model holds
tensors of its own dtypes, which are the twins rounded. So it takes its real branches, passes its own asserts, keeps
its casts to fewer than 16 bits, and stays under autocast.

Rounding to 16 or 32 bits is noise, and twins skip it. Rounding to float8 or to an integer, and reading a value's bits,
are part of the function, and are kept as decisions. Weights that a pass only reads get no twin. Two machines then agree
to about 1e-14.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gm.run.blame import Unavailable, theirs
from gm.run.collectives import can_mirror, finished, mirrored
from gm.run.decisions import kind_of
from gm.run.dispatch import unobserved
from gm.run.exact import NoKernel
from gm.run.formulas.defaults import with_own_defaults
from gm.run.likenesses import Likenesses, plain_dtype
from gm.run.operators import Call
from gm.run.settings import setting
from gm.run.stream import Interceptor, Proceed, Values
from gm.run.unseen import Unseen
from gm.tensors.kinds import (
    SIXTEEN_BITS,
    WIDE,
    WIDER,
    has_memory,
    held_index,
    holds_values,
    is_float8,
    is_narrow,
    without_repeats,
)
from gm.tensors.storages import ByStorage, storage_of
from gm.tensors.tree import mapped, tensors_in


@dataclass(slots=True)
class _Twin:
    values: Tensor  # its storage mirrors the model's, element by element
    dtype: torch.dtype  # of the model's
    size: int  # of the model's, in bytes
    module: str | None  # that made it, or whose code it has been handed to since
    is_source: bool = False  # the model's was cast from it
    stretch: Hashable = None  # of calls, in which all of it has been set against the model's


class Twins(Interceptor, Values):
    """The interceptors after it see each call with twins in place of the tensors that have one."""

    def __init__(
        self, *, sees_all: bool = False, may_spoil: bool = False, only: Collection[str | None] | None = None
    ) -> None:
        """`sees_all` says that the model is known to change no memory but by operators, which saves looking.

        `may_spoil` is for a caller who asks `unseen` afterwards. With `only`, other modules need not be exact.
        """
        self._sees_all, self._only = sees_all, only
        self._twins = ByStorage[_Twin]()
        self._others: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}  # sparse and nested tensors, by identity
        self._unrounded = ByStorage[Tensor]()  # what each float8 tensor was cast from
        self._overwritten: list[tuple[Tensor, Tensor]] = []  # memory from before the pass, with its values then
        self._likenesses, self.unseen = Likenesses(), Unseen(may_wait=may_spoil)

    def __getstate__(self) -> dict[str, Any]:
        """The memory of a script's process is not restored."""
        return vars(self) | {"_overwritten": []}

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """FSDP frees a weight's memory and takes new, unknown to any operator."""
        original = torch.UntypedStorage.resize_

        def resize(storage: Any, size: int) -> Any:
            if size != storage.nbytes():
                self._catch_up()
                self._twins.discard_storage(storage)
            return theirs(original, storage, size)

        try:
            with setting(torch.UntypedStorage, "resize_", resize):
                yield
        finally:
            self._catch_up()

    def _catch_up(self) -> None:
        with unobserved():
            self.unseen.catch_up()

    def restore(self) -> None:
        """After the pass. A write that leaves a weight as it is in the real pass may move its last bit in this one."""
        with torch.inference_mode():
            for memory, values in reversed(self._overwritten):
                memory.data.copy_(values)
        self._overwritten.clear()
        self._twins, self._unrounded = ByStorage(), ByStorage()  # the garbage collector may come only passes later

    def of(self, tensor: Tensor) -> Tensor:
        with unobserved():
            return self._twin_of(tensor, can_wait=True)

    def final(self, value: Any) -> Any:
        """A float8 result is given as it was before its rounding, which would hide a small change.

        A wrapper, such as a DTensor, casts the tensors inside it by operators, which find their twins.
        """

        def exact(item: Any) -> Any:
            if isinstance(item, Tensor) and is_float8(item) and has_memory(item):
                source = self._unrounded.get(item)
                with unobserved():
                    return item if source is None else _viewed_as(item, source)
            if not is_narrow(item):
                return item
            if not holds_values(type(item)):
                return item.to(WIDER[item.dtype])
            with unobserved():
                return self.of(item).to(WIDER[item.dtype])

        return mapped(exact, value)

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        with unobserved(), torch.inference_mode():
            own = without_repeats(tensor.data)
            target = self._writable(own, None)
            target.copy_(without_repeats(value.detach()))
            if target is not own:
                own.copy_(target)

    def hand_over(self, tensor: Tensor, module: str | None) -> None:
        """What is written into it unseen from now on is that module's doing."""
        twin = self._twins.get(tensor) if is_narrow(tensor) and has_memory(tensor) else None
        if twin and twin.module != module:
            self.of(tensor)
            twin.module = module

    def numbers(self, tensor: Tensor, given: Any) -> None:
        exact = mapped(lambda item: self.of(item) if isinstance(item, Tensor) else item, given)
        self.assign(tensor, torch.tensor(exact, dtype=WIDER[tensor.dtype], device=tensor.device))

    def escape(self, tensor: Tensor, module: str | None, *, is_copy: bool) -> Tensor:
        with unobserved():
            twin = self._twin_of(tensor)
        if not is_copy and twin is not tensor and tensor.dtype in SIXTEEN_BITS:
            self.unseen.add(module, tensor)
        return twin if is_copy else tensor

    def operator(self, call: Call, proceed: Proceed) -> Any:
        operator, stretch = call.operator, None if self._sees_all else self.unseen.stretch_of(call)
        if operator.kind == "view" and all(map(has_memory, call.tensors())):
            return proceed(call)
        if operator.kind == "collective":
            return self._exchanged(call) if can_mirror(call) else finished(call, call.run())
        if "empty" in operator.name:
            return self._blank(call.run(), call.module)
        if operator.is_attention and call.argument("dropout_p"):
            raise Unavailable(f"{call.place} draws inside its kernel")
        if self._only is not None and call.module not in self._only and _only_computes(call):
            return call.run()
        if operator.kind == "transfer" and call.argument("non_blocking"):  # the result is read at once
            call = call.with_arguments(call.args[:2], call.kwargs | {"non_blocking": False})
        written = call.written()
        twins = {id(tensor): self._target(tensor, call, stretch) for tensor in written} if written else {}
        can_wait = not self._sees_all and self.unseen.is_routine(call)
        for tensor in call.tensors():
            if id(tensor) not in twins:
                twins[id(tensor)] = self._twin_of(tensor, stretch, can_wait=can_wait)
        wide = with_own_defaults(call).with_tensors(twins)
        try:
            exact = proceed(wide)
        except NoKernel:
            return self._as_it_is(call)
        if operator.kind == "view" and call.operator.writes:  # as `transpose_` of a sparse tensor
            return call.run()
        if not operator.makes and operator.kind != "view":
            result = exact
        elif dtype := plain_dtype(call, exact):
            result = self._as_twin_of(exact.to(dtype=dtype), exact, call.module)
        else:
            result = self._narrowed(exact, self._likenesses.of(call, exact), call.module)
        if operator.name == "_to_copy" and is_float8(result) and call.args[0].dtype in (*WIDER, *WIDE):
            source = torch.empty_like(result, dtype=torch.float64).copy_(wide.args[0])
            self._unrounded.set(result, source, 8 * source.numel())
        for tensor in written:
            self._write_back(tensor, twins[id(tensor)], call)
        if not written:
            return result
        originals = {id(twins[id(tensor)]): tensor for tensor in written}
        return mapped(lambda value: originals.get(id(value), value), result)

    def _exchanged(self, call: Call) -> Any:
        """The model gets the real call's handle, which holds its own tensors."""
        twins = {id(tensor): self._writable(tensor, call.module) for tensor in tensors_in((call.args, call.kwargs))}
        exact, real = mirrored(call, lambda tensor: twins[id(tensor)]), finished(call, call.run())
        for tensor in call.written():
            tensor.copy_(twins[id(tensor)])
        return real if call.operator.writes else self._narrowed(exact, real, call.module)

    def _twin_of(self, tensor: Tensor, stretch: Hashable = None, *, can_wait: bool = False) -> Tensor:
        """The tensor itself if it has none. Elements that changed behind gm's back lose theirs."""
        if tensor.dtype not in WIDER:
            return tensor
        if not has_memory(tensor):
            owner, whole = self._others.get(id(tensor), (None, tensor))
            return whole if owner is not None and owner() is tensor else tensor
        is_complex = tensor.is_complex()
        if (is_complex and tensor.is_conj()) or tensor.is_neg():
            flip = torch.conj if tensor.is_conj() else torch._neg_view
            return flip(self._twin_of(flip(tensor)))
        if (twin := self._twins.get(tensor)) is None:
            return tensor
        own = torch.view_as_real(tensor) if is_complex else tensor
        if twin.dtype is not own.dtype or twin.size != storage_of(own).nbytes():
            return tensor
        view = _viewed_as(own, twin.values)
        is_known = self._sees_all or (stretch is not None and twin.stretch is stretch)
        if not is_known and not (can_wait and self.unseen.puts_off(own, view)):
            self.unseen.take_over(own, view, twin.module, was_cast=twin.is_source)
            if stretch and own.numel() * own.element_size() == twin.size and own.is_contiguous():
                twin.stretch = stretch
        return torch.view_as_complex(view) if is_complex else view

    def _target(self, tensor: Tensor, call: Call, stretch: Hashable) -> Tensor:
        """What the exact call writes into. An `out` tensor may be resized, which a view of a twin cannot."""
        if is_narrow(tensor) and not tensor.numel() and has_memory(tensor):
            return torch.empty_like(tensor, dtype=WIDER[tensor.dtype])
        twin = self._twin_of(tensor, stretch)
        if is_narrow(twin) and has_memory(tensor):
            memory = _whole(tensor)
            self._overwritten.append((memory, memory.clone()))
        return self._writable(tensor, call.module) if is_narrow(twin) else twin

    def _writable(self, tensor: Tensor, module: str | None) -> Tensor:
        twin = self._twin_of(tensor)
        if not is_narrow(twin):
            return twin
        if not has_memory(tensor):
            return self._keep_whole(tensor, tensor.to(WIDER[tensor.dtype]))
        own = _whole(tensor)
        with torch.inference_mode(False):  # a GPU's foreach kernels write into an inference tensor, and then raise
            values = torch.empty(len(own), dtype=torch.float64, device=own.device)
        self._twins.set(own, _Twin(values.copy_(own), own.dtype, storage_of(own).nbytes(), module), 8 * len(own))
        return self._twin_of(tensor)

    def _write_back(self, tensor: Tensor, twin: Tensor, call: Call) -> None:
        if twin is tensor:
            if has_memory(tensor) and (call.reads_bits or is_float8(tensor)):
                self._twins.discard(tensor)
                self._unrounded.discard(tensor)
        elif twin.shape != tensor.shape and has_memory(tensor):
            self._keep(tensor.resize_(twin.shape), twin, call.module)
        else:
            without_repeats(tensor).copy_(without_repeats(twin))

    def _narrowed(self, exact: Any, real: Any, module: str | None) -> Any:
        if isinstance(real, (tuple, list)) and exact is not real:
            return type(real)(self._narrowed(*pair, module) for pair in itertools.zip_longest(exact, real))
        if exact is None or real is None:
            return real
        if not isinstance(real, Tensor) or exact.dtype == real.dtype:
            return exact
        if not is_narrow(real) or exact.dtype not in WIDE:
            return exact.to(real.dtype) if has_memory(real) else real
        if not has_memory(real):
            self._keep_whole(real, exact)
            return real
        return self._keep(real if real.shape == exact.shape else exact.to(real.dtype), exact, module)

    def _keep(self, tensor: Tensor, exact: Tensor, module: str | None) -> Tensor:
        """`exact` becomes the twin as it is, if it is laid out in the same way."""
        size = storage_of(tensor).nbytes()
        fills = size == tensor.numel() * tensor.element_size() and not exact.storage_offset()
        if fills and tensor.stride() == exact.stride() and not (exact.is_conj() or tensor.is_conj()):
            self._as_twin_of(_real(tensor), _real(exact), module)
        else:
            self._writable(tensor, module)[held_index(tensor)].copy_(exact[held_index(tensor)])
        if 0 in tensor.stride():
            tensor[held_index(tensor)].copy_(exact[held_index(tensor)])
            return tensor
        return tensor.copy_(exact)

    def _as_twin_of(self, tensor: Tensor, exact: Tensor, module: str | None) -> Tensor:
        """Both are real, fill their memory, and are laid out in the same way."""
        count = exact.numel()
        self._twins.set(tensor, _Twin(exact, tensor.dtype, count * tensor.element_size(), module, True), 8 * count)
        return tensor

    def _keep_whole(self, tensor: Tensor, exact: Tensor) -> Tensor:
        others, key = self._others, id(tensor)
        others[key] = weakref.ref(tensor, lambda _: others.pop(key, None)), exact
        return exact

    def _blank(self, tensor: Any, module: str | None) -> Any:
        """Zeros with a twin, so that whatever a kernel writes there unseen shows as a difference between the two."""
        if is_narrow(tensor) and has_memory(tensor):
            without_repeats(tensor).zero_()
            self._writable(tensor, module)
        return tensor

    def _as_it_is(self, call: Call) -> Any:
        """Another library's operator may be made of torch's own, which do have exact results."""
        if not call.operator.is_torchs and call.enter:
            return call.enter(call)
        result = call.run()
        for tensor in filter(is_narrow, tensors_in(result)):
            self.unseen.add(call.module, tensor)
        return result


def _only_computes(call: Call) -> bool:
    """Whether it changes no twin, and takes no decision that a pass may have to replay."""
    return call.operator.kind == "arithmetic" and call.operator.is_torchs and not call.written() and not kind_of(call)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _whole(tensor: Tensor) -> Tensor:
    """All of the storage that it lies in."""
    own = _real(tensor.conj() if tensor.is_conj() else tensor)
    return own.as_strided([storage_of(own).nbytes() // own.element_size()], [1], 0)


def _viewed_as(tensor: Tensor, mirror: Tensor) -> Tensor:
    return mirror.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

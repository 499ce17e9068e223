"""CUDA graphs in a pass that gm follows. A capture only notes the calls, and each replay makes them again.

A real capture would take in what gm computes beside the model, and a real replay shows no operator.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gm.run.blame import Unavailable, theirs
from gm.run.kernels.routing import KernelCall
from gm.run.operators import Call, operator_of
from gm.run.settings import setting
from gm.tensors.tree import tensors_in


@dataclasses.dataclass
class _Capture:
    calls: list[tuple[Callable[[], Any], list[Tensor]]] = dataclasses.field(default_factory=list)  # with their results
    written: list[tuple[Tensor, Tensor]] = dataclasses.field(default_factory=list)  # with their values before
    mode: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


class Graphs:
    def __init__(self, mode: Callable[..., Any], is_aside: Callable[[], bool], *, has_twins: bool) -> None:
        """`mode` makes a dispatch mode of a function."""
        self._mode, self._is_aside, self._has_twins = mode, is_aside, has_twins
        self._captures: dict[Any, _Capture] = {}
        self._open: _Capture | None = None

    @contextlib.contextmanager
    def interpreted(self) -> Iterator[None]:
        kind = torch.cuda.CUDAGraph
        with contextlib.ExitStack() as stack:
            own = {"capture_begin": self._begin, "capture_end": self._end}
            for name, method in (own | {"replay": functools.partial(self._replay, kind.replay)}).items():
                stack.enter_context(setting(kind, name, functools.partialmethod(functools.partial(method))))
            yield

    def launch(self, call: KernelCall) -> Any:
        """A kernel is noted as one call, since no operator may show what it does."""
        if (capture := self._open) is None:
            return call.run()
        with setting(self, "_open", None):
            capture.written += [(each.data, each.detach().clone()) for each in call.tensors().values()]
            result = call.run()
            capture.calls.append((call.run, [each.data for each in tensors_in(result)]))
        return result

    def _begin(self, graph: Any, *_: Any, **__: Any) -> None:
        self._open = self._captures[graph] = _Capture()
        self._open.mode.enter_context(self._mode(self._note))

    def _note(self, overload: Any, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._open is None or self._is_aside() or operator_of(overload).kind == "view":
            return theirs(overload, *args, **kwargs)
        call = Call(operator_of(overload), args, kwargs).map(lambda x: x.data if isinstance(x, Tensor) else x)
        self._open.written += [(each, each.clone()) for each in call.written()]
        result = theirs(overload, *args, **kwargs)
        self._open.calls.append((call.run, [each.data for each in tensors_in(result)] if call.operator.makes else []))
        return result

    def _end(self, graph: Any) -> None:
        """A real capture computes nothing."""
        capture, self._open = self._captures[graph], None
        capture.mode.close()
        for tensor, before in reversed(capture.written):
            tensor.copy_(before)
        capture.written.clear()

    def _replay(self, really: Callable[[Any], None], graph: Any) -> None:
        if graph not in self._captures:
            if self._has_twins:
                raise Unavailable("it replays a CUDA graph that was captured before the model's call")
            theirs(really, graph)
            return
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            for run, results in self._captures[graph].calls:
                for own, new in zip(results, tensors_in(run()), strict=False):
                    own.copy_(new)

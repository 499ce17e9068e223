"""gm's dispatch mode, and the two ways of computing beside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode, _push_mode


class Dispatch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dispatch: Callable[..., Any]) -> None:
        super().__init__()
        self._dispatch = dispatch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # intercepted passes run eagerly, and torch's own guard would import dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatch(func, types, args, kwargs or {})


class unwatched:
    """Leave the dispatch mode for a while. On small tensors, going through it takes longer than an operator does."""

    def __enter__(self) -> None:
        self._mode = _pop_mode() if isinstance(_get_current_dispatch_mode(), Dispatch) else None

    def __exit__(self, *_: object) -> None:
        if self._mode is not None:
            _push_mode(self._mode)


class unobserved:
    """What gm computes in the middle of a pass is no part of that pass. A generator would take twice as long."""

    def __enter__(self) -> None:
        self._guard, self._had_grad = no_dispatch(), torch.is_grad_enabled()
        self._guard.__enter__()
        if self._had_grad:
            torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        if self._had_grad:
            torch._C._set_grad_enabled(True)
        self._guard.__exit__(None, None, None)

"""Being told when each module of a model is entered and left.

A hook makes torch leave its fused transformer path, so a pass with hooks is never the one that is checked.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from gm.run.model_parts import ModelParts, module_label

Listener = Callable[[str, bool, Any], None]  # the module's name, whether it is being left, and its inputs or output


@contextlib.contextmanager
def listening(parts: ModelParts, listener: Listener) -> Iterator[None]:
    def enter(name: str, module: nn.Module, *inputs: Any) -> None:
        listener(name, False, inputs)

    def leave(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        listener(name, True, output)

    has_keywords = "with_kwargs" in inspect.signature(nn.Module.register_forward_pre_hook).parameters
    options = {"with_kwargs": True} if has_keywords else {}
    with contextlib.ExitStack() as stack:
        for name, module in parts.modules().items():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.callback(module.register_forward_pre_hook(functools.partial(enter, name), **options).remove)
                stack.callback(module.register_forward_hook(functools.partial(leave, name)).remove)
        yield


def calling_module(parts: ModelParts) -> str | None:
    """The innermost module whose code is running, read from the call stack, which needs no hook."""
    labels = {id(module): module_label(name, module) for name, module in parts.modules().items()}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and (label := labels.get(id(frame.f_locals.get("self")))):
            return label
        frame = frame.f_back
    return None

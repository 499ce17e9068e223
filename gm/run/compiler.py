"""Keeping torch.compile from running a model eagerly without a word, and making it do so for a probe."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gm.run.settings import setting

_LIMITS = ("cache_size_limit", "accumulated_cache_size_limit", "recompile_limit", "accumulated_recompile_limit")
_NO_LIMIT = 100_000  # compilations of one function


@contextlib.contextmanager
def fresh_compiler(*, resets: bool = True) -> Iterator[None]:
    """Keep torch.compile from running eagerly, as it does after a few compilations and with `suppress_errors`.

    What is compiled inside is forgotten afterwards, or it would use up the limit for the user's own calls.
    """
    dynamo: Any = sys.modules.get("torch._dynamo")
    if dynamo is None or not hasattr(dynamo, "config"):
        yield
        return
    if resets:
        dynamo.reset()
    limits, before = {name: _NO_LIMIT for name in _LIMITS if hasattr(dynamo.config, name)}, graphs_compiled()
    try:
        with dynamo.config.patch({"suppress_errors": False} | limits):
            yield
    finally:
        if graphs_compiled() != before:
            dynamo.reset()


@contextlib.contextmanager
def eagerly(on_compiled_code: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Probes look inside the model, and each would cost a compilation. From torch 2.6 on, each such call is told."""
    dynamo: Any = sys.modules.get("torch._dynamo")
    with contextlib.ExitStack() as stack:
        if dynamo is not None and hasattr(getattr(torch, "compiler", None), "set_stance"):
            choose = dynamo.eval_frame._callback_from_stance

            def noticing(callback: Any) -> Any:
                if callback is not None:  # as it is for `torch.compiler.disable`
                    on_compiled_code()
                return choose(callback)

            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(setting(dynamo.eval_frame, "_callback_from_stance", noticing))
        elif dynamo is not None and hasattr(dynamo.config, "disable"):
            stack.enter_context(dynamo.config.patch(disable=True))
        yield


def graphs_compiled() -> int:
    utils: Any = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0

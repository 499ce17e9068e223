"""Keeping torch.compile from running a model eagerly without a word."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

_LIMITS = ("cache_size_limit", "accumulated_cache_size_limit", "recompile_limit", "accumulated_recompile_limit")
_NO_LIMIT = 100_000  # compilations of one function


@contextlib.contextmanager
def fresh_compiler(*, resets: bool = True) -> Iterator[None]:
    """It does so after a few compilations of one function, and with `suppress_errors`.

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


def graphs_compiled() -> int:
    utils: Any = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0

"""Which stream `gm.rand` and `gm.randn` draw from next. Kept apart from them so that restarting imports no torch."""

from __future__ import annotations

_scope, _calls = "", 0


def restart(scope: str = "") -> None:
    """Make the draws that follow independent of whatever ran before."""
    global _scope, _calls
    _scope, _calls = scope, 0


def next_stream() -> str:
    global _calls
    _calls += 1
    return f"{_scope}/{_calls}"

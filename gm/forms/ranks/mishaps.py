"""What became of ranks that gave no result, in words."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from pathlib import Path

from gm.forms.ranks.protocol import Folder, receive
from gm.result import ErrorText
from gm.run.blame import GM

_LINES = 20  # enough for a short traceback
_PLUMBING = (GM, "/multiprocessing/", "<frozen ", "runpy.py")
_COLLECTIVES = "/torch/distributed/"


def ending(folder: Folder, count: int) -> ErrorText:
    """A death comes first, since it makes the other ranks raise. Else it is the rank that raised first."""
    if folder.death.exists():
        rank, code = receive(folder.death)
        how = f"ended with exit code {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
        return ErrorText("\n".join([f"Rank {rank} of {count} {how}.", *_tail(folder.log(rank)), *_stack(folder, rank)]))
    errors = {rank: receive(folder.error(rank)) for rank in range(count) if folder.error(rank).exists()}
    if not errors:
        return ErrorText("\n".join(["The launcher of the ranks ended.", *_tail(folder.log(None))]))
    first, (_, text) = min(errors.items(), key=lambda each: each[1][0])
    is_shared = sum(other == text for _, other in errors.values()) == count
    raised = f"Rank {first} of {count} raised{', as did all the others' * is_shared}:"
    return ErrorText(f"{raised}\n{text.message}", text.problem or text.message)


def hang(folder: Folder, busy: Sequence[int], count: int, seconds: float) -> ErrorText:
    """Ranks that wait in a collective come last: as a rule they wait for the others."""
    stacks = {rank: _stack(folder, rank) for rank in busy}
    waiting = {rank for rank, lines in stacks.items() if _COLLECTIVES in "".join(lines[1:2])}
    lines = [f"The {count} ranks gave no result within {max(seconds, 0):.0f} s. If they need longer, raise --timeout."]
    for rank in sorted(busy, key=waiting.__contains__):
        state = "waits in a collective" if rank in waiting else "hangs" if stacks[rank] else "has not started"
        lines += [f"Rank {rank} {state}.", *stacks[rank]]
    return ErrorText("\n".join(lines))


def _stack(folder: Folder, rank: int) -> list[str]:
    """Of the main thread, which Python dumps last."""
    threads = _text(folder.stack(rank)).split("(most recent call first):")
    frames = [line for line in threads[-1].splitlines() if line.startswith("  File ")]
    theirs = [line for line in frames if not any(part in line for part in _PLUMBING)]
    return ["Traceback (most recent call first):", *(theirs or frames)[:_LINES]] if frames else []


def _tail(path: Path) -> list[str]:
    return [line for line in _text(path).splitlines() if line.strip()][-_LINES:]


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""

"""The section that gm adds to the end of pytest's output."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from gm.report.findings import finding_lines
from gm.report.text import headline, message, tally
from gm.result import Result

_WARNED_SHOWN = 20  # a suite of 16-bit values warns of every check


def summary(results: Sequence[Result], notes: Sequence[str], *, records: bool) -> list[str]:
    """Under verify, a failed check has the report of its test already."""
    if not results:
        return []
    lines = []
    warned = [result for result in results if result.warnings and not result.failed]
    shown = set(map(id, warned[:_WARNED_SHOWN]))
    for result in results:
        if (result.failed and (records or result.unchecked)) or id(result) in shown:
            lines += message(result).splitlines()
        elif result.status == "written":
            lines.append(f"written {headline(result)}")
    if len(warned) > _WARNED_SHOWN:
        lines.append(f"{len(warned) - _WARNED_SHOWN} more checks have warnings, which `gm verify` shows.")
    if not records and sum(result.failed for result in results) > 1:
        lines += [line.text for line in finding_lines(results)]
    elif not records and any(result.candidates for result in results):
        lines.append("The new results were kept: `gm review` shows them, and `gm accept` makes them goldens.")
    environments = dict.fromkeys(msgspec.structs.replace(r.key, libraries={}).environment for r in results if r.key)
    return [*lines, *notes, f"gm: {tally(results)}, on {'; '.join(environments) or 'no device'}"]

"""The rows as Markdown tables."""

from collections import defaultdict
from pathlib import Path

import msgspec

from .checks import CAUGHT, GOOD, LADDER, OWN_TEST, RECORD, TRIALS, VERIFY, Row


def _table(title, header, lines):
    print(f"\n## {title}\n")
    for cells in (header, ["---"] * len(header), *lines):
        print("|", " | ".join(" ".join(str(cell or "").split()).replace("|", "/") for cell in cells), "|")


def _percent(share):
    return "" if share is None else f"{100 * share:.2g}%"


def _named(row):
    return [row.result.get(field) for field in ("cause", "operator", "where", "phase")]


def _remark(row):
    """A traceback ends with what went wrong."""
    message = (row.message or row.result.get("message") or "").strip()
    summary = (row.result.get("diagnosis") or {}).get("summary")
    return (message.rpartition("\n")[2] if row.status == "error" else summary or message)[:300]


def _smallest(rows):
    """The smallest gain that was caught, if the ladder got far enough to tell."""
    caught = min((row.size for row in rows if row.status in CAUGHT), default=None)
    below = [gain for gain in LADDER if caught is None or gain < caught]
    is_settled = not below or any(row.size == below[-1] and row.status in GOOD for row in rows)
    if caught is None:
        return f"over {_percent(LADDER[-1])}" if is_settled else "unknown"
    return _percent(caught) if is_settled else f"{_percent(caught)} or less"


def report(path: Path) -> None:
    rows = [msgspec.json.decode(line, type=Row) for line in path.read_bytes().split(b"\n")[:-1]]
    rows.sort(key=lambda row: list(TRIALS).index(row.architecture))
    healthy, faulty = ([row for row in rows if row.kind == kind] for kind in ("healthy", "fault"))
    warnings = list(dict.fromkeys(warning for row in healthy for warning in row.result.get("warnings", ())))

    def numbers(row):
        return ", ".join(str(warnings.index(warning) + 1) for warning in row.result.get("warnings", ()))

    lines = [
        (row.architecture, row.setting, row.status, _percent(row.result.get("sees")), numbers(row), row.seconds)
        for row in healthy
    ]
    _table("Healthy", ("Trial", "Check", "Status", "Sees", "Warnings", "Seconds"), lines)
    print("", *(f"{number}. {warning}" for number, warning in enumerate(warnings, 1)), sep="\n")

    shown = [row for row in faulty if row.size == TRIALS[row.architecture].gain and row.setting != OWN_TEST]
    lines = [(row.architecture, row.change, _percent(row.size), row.setting, row.status, *_named(row)) for row in shown]
    _table("Faults", ("Trial", "Planted in", "Gain", "Check", "Status", "Cause", "Operator", "Where", "Phase"), lines)
    caught = [row for row in shown if row.status in CAUGHT]
    named = sum(row.planted in (row.result.get("operator") or "") for row in caught)
    print(f"\nOf {len(shown)}, {len(caught)} were caught, and {named} named the kernel.")

    ladders, checks = defaultdict(lambda: defaultdict(list)), (RECORD, VERIFY, OWN_TEST)
    for row in faulty:
        if TRIALS[row.architecture].own_test:
            ladders[row.architecture, row.change][row.setting].append(row)
    lines = [(*key, *(_smallest(own[check]) for check in checks)) for key, own in ladders.items()]
    _table("The smallest gain that fails", ("Trial", "Planted in", "gm, " + RECORD, "gm, " + VERIFY, "Own test"), lines)

    wrong = [row for row in rows if row.status == "error" or (row.kind == "healthy" and row.status not in GOOD)]
    lines = [(row.architecture, row.setting, row.change, row.status, *_named(row), _remark(row)) for row in wrong]
    header = ("Trial", "Check", "Planted in", "Status", "Cause", "Operator", "Where", "Phase", "Message")
    _table("False alarms and errors", header, lines)

"""What gm should say of each run, and whether it did."""

from .rows import Row

_LEAST_SIZE = 1e-4  # of the float64 output's RMS: smaller faults are run, but not scored
_NOT_JUDGED = ("skipped", "cut off", "refused")


def is_judged(row: Row) -> bool:
    return bool(row.setting) and row.status not in _NOT_JUDGED


def is_sound(row: Row) -> bool:
    return row.kind in ("healthy", "refactor")


def is_sized(row: Row) -> bool:
    """Whether the change moves the float64 output. A faulty kernel is exact there."""
    return not is_sound(row) and row.kind != "kernel"


def is_faulty(row: Row) -> bool:
    return row.size > _LEAST_SIZE if is_sized(row) else not is_sound(row)


def should_pass(row: Row) -> bool:
    return is_judged(row) and is_sound(row)


def should_fail(row: Row) -> bool:
    return is_judged(row) and is_faulty(row)


def is_alarm(row: Row) -> bool:
    return should_pass(row) and row.status != "pass"


def is_caught(row: Row) -> bool:
    return should_fail(row) and row.status == "fail"


def is_placed(row: Row) -> bool:
    return row.where == row.planted or (row.kind == "kernel" and bool(row.operator))


def is_explained(row: Row) -> bool:
    """Whether the cause is right. A module's own 16-bit code can fairly be called the model or its backend."""
    if row.planted.endswith(".weight"):
        return row.cause == "weights"
    if row.change.endswith("/operator"):
        return row.cause == "backend"
    return row.cause == "model" or (row.cause == "backend" and row.kind in ("kernel", "branch"))

"""The errors that gm raises on purpose. Each message names the cause and the next step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from gm.api import Report

Waiver = Literal["nonfinite", "vacuous", "unstable", "stateful", "random", "blunt"]  # the words that `allow` takes


class GmError(Exception):
    """gm could not do what was asked. The command line exits with 2."""


class UsageError(GmError, ValueError):
    """An argument, an option of a case or a setting is wrong."""


class StoreError(GmError):
    """A pointer, a golden or a candidate cannot be read or written."""


class Refusal(GmError):
    """A result would make a bad golden. `word` is the `allow` word that waives the refusal, if one does."""

    def __init__(self, word: Waiver | None, where: str, message: str) -> None:
        super().__init__(message)
        self.word = word
        self.where = where


class Mismatch(AssertionError):
    """An output is not what was expected, or there is no golden to compare it with."""

    def __init__(self, *args: object, report: Report | None = None) -> None:
        super().__init__(*args)
        self.report = report  # of `gm.assert_same`

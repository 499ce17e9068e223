"""The ways in which one model is run. A check makes one run and one result for each."""

from __future__ import annotations

from dataclasses import dataclass

from gm.key import Precision


@dataclass(frozen=True)
class Variant:
    precision: Precision
    form: str | None = None  # None is eager, the only form that has goldens

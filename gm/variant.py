"""The ways in which one model is run. A check makes one run and one result for each."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from gm.key import Precision

AGAINST_ITSELF = ("alone", "cached")  # these convert nothing
BUILT_IN_FORMS = ("compile", "export", "script", "onnx", "ddp", "fsdp", *AGAINST_ITSELF)
EAGER = "eager"  # what `--form` calls the model as it is


@dataclass(frozen=True)
class Variant:
    precision: Precision
    form: str | None = None  # None is eager, the only form that has goldens


def form_variants(declared: Iterable[str], asked: Collection[str], precisions: Sequence[Precision]) -> list[Variant]:
    """The variants of the declared forms that were asked for. Asking for none is asking for all."""
    return [Variant(precision, form) for form in declared if not asked or form in asked for precision in precisions]

"""Forms: the other ways to run a model that a case declares."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from gm.errors import UsageError
from gm.names import suggestion
from gm.run.options import Words, as_words
from gm.variant import BUILT_IN_FORMS, EAGER

Convert = Callable[[Any, Any], Callable[..., Any]]
_NAME = re.compile(r"\w[\w.+-]*")  # what needs no quotes after `--form`


@dataclass(frozen=True)
class Form:
    """Another way to run a model, which is checked against the eager model's golden. See docs/guides/forms.md.

    `convert(model, inputs)` gets a freshly built model, and returns a callable for the same inputs.
    """

    name: str
    convert: Convert
    _: KW_ONLY
    processes: int = 1
    budget: float | None = None  # the RMS error allowed, as a share of the output's RMS
    libraries: Words = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name) or self.name == EAGER:
            raise UsageError(
                f"A form cannot be named {self.name!r}. Use letters, digits and `_.+-`, and any word but {EAGER!r}."
            )
        if not callable(self.convert):
            raise UsageError(f"The form {self.name} needs a function `convert(model, inputs)`, not {self.convert!r}.")
        if type(self.processes) is not int or self.processes < 1:
            raise UsageError(f"`processes` takes a whole number from 1 up, not {self.processes!r}.")
        budget = self.budget
        if budget is not None and not (isinstance(budget, float) and math.isfinite(budget) and 0 < budget < 1):
            raise UsageError(
                f"`budget` takes a share of the output's RMS between 0 and 1, such as 0.05 for 5%, not {budget!r}."
            )
        object.__setattr__(self, "libraries", as_words(self.libraries))


Forms = str | Form | Iterable[str | Form]


def parse_forms(forms: Forms) -> dict[str, str | Form]:
    """By name. A built-in form is its name."""
    parsed: dict[str, str | Form] = {}
    for form in [forms] if isinstance(forms, str) or not isinstance(forms, Iterable) else forms:
        if not isinstance(form, Form) and form not in BUILT_IN_FORMS:
            raise UsageError(
                f"`forms` takes {', '.join(BUILT_IN_FORMS)} and gm.Form(name, convert), not {form!r}."
                + suggestion(str(form), BUILT_IN_FORMS)
            )
        name = form.name if isinstance(form, Form) else form
        if name in parsed:
            raise UsageError(f"Two forms are named {name!r}. Give one another name.")
        parsed[name] = form
    return parsed

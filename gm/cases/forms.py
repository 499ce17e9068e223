"""Forms: the other ways to run a model that a case declares."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gm.errors import UsageError
from gm.names import suggestion
from gm.run.options import Words, as_words
from gm.variant import BUILT_IN_FORMS, EAGER

Convert = Callable[[Any, Any], Callable[..., Any]]
_NAME = re.compile(r"\w[\w.+-]*")  # what needs no quotes after `--form`


@dataclass(frozen=True, init=False)
class Form:
    """Another way to run a model, which is checked against the eager model's golden. See docs/guides/forms.md.

    `convert(model, inputs)` gets a freshly built model, and returns a callable for the same inputs.
    """

    name: str
    convert: Convert
    processes: int
    budget: float | None  # the RMS error allowed, as a share of the output's RMS
    libraries: tuple[str, ...]

    def __init__(
        self, name: str, convert: Convert, *, processes: int = 1, budget: float | None = None, libraries: Words = ()
    ) -> None:
        """Written out, since an error is placed at the last line outside gm, and a generated one is in no file."""
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name == EAGER:
            raise UsageError(
                f"A form cannot be named {name!r}. Use letters, digits and `_.+-`, and any word but {EAGER!r}."
            )
        if not callable(convert):
            raise UsageError(f"The form {name} needs a function `convert(model, inputs)`, not {convert!r}.")
        if problem := _why_not_two_arguments(convert):
            raise UsageError(
                f"The form {name} is made by `convert(model, inputs)`, and this function cannot be called so "
                f"({problem}). Wrap it, as in `lambda model, inputs: convert(model)`."
            )
        if type(processes) is not int or processes < 1:
            raise UsageError(f"`processes` takes a whole number from 1 up, not {processes!r}.")
        if budget is not None and not (isinstance(budget, float) and math.isfinite(budget) and 0 < budget < 1):
            raise UsageError(
                f"`budget` takes a share of the output's RMS between 0 and 1, such as 0.05 for 5%, not {budget!r}."
            )
        vars(self).update(name=name, convert=convert, processes=processes, budget=budget, libraries=as_words(libraries))


def _why_not_two_arguments(convert: Convert) -> str | None:
    try:
        inspect.signature(convert, follow_wrapped=False).bind("model", "inputs")
    except TypeError as error:
        return str(error)
    except ValueError:  # a built-in function may have no signature
        pass
    return None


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

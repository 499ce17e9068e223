"""What gm knows about a form, whether it is built in or a user's."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Literal

from gm.cases.forms import Form
from gm.forms.pieces import Splits

# How the outputs of modules are got out of a form. gm/forms/localise/taps.py has each way.
Tapping = Literal["hooks", "returned", "packed", "scripted"]


class Caveat(UserWarning):
    """Something that limits what a form's pass is worth. It becomes a warning of the result."""


@dataclass(frozen=True)
class Engine:
    form: Form
    absent: str | None = None  # why this environment lacks the form
    tappings: tuple[Tapping, ...] = ("hooks", "returned", "packed", "scripted")  # in the order of trying
    has_gradients: bool = True
    has_steps: bool = True
    has_draws: bool = True  # the same as the eager model, from the same seed
    is_float32_only: bool = False
    is_built_in: bool = True
    splits: Splits | None = None  # for a form that runs the model in pieces, and so is compared with the model itself

    @classmethod
    def of(cls, form: str | Form) -> Engine:
        if isinstance(form, str):
            return importlib.import_module(f"gm.forms.builtin.{form}").ENGINE
        return cls(form, is_built_in=False)

"""Telling an error of the model or of a kernel from one of gm's own. Only the former makes a probe unavailable."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

GM = str(Path(__file__).parents[1] / "_")[:-1]  # starts the name of each of gm's files
TORCH = str(Path(torch.__file__).parent / "_")[:-1]

_Result = TypeVar("_Result")


class Unavailable(Exception):
    """The model does not run under this probe or check."""


def theirs(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Call the user's code or a kernel. This frame marks what is raised there as not gm's."""
    return function(*args, **kwargs)


def is_theirs(error: BaseException) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((code for code in reversed(codes) if code.co_filename.startswith(GM)), None) is theirs.__code__


def brief(error: BaseException) -> str:
    first = str(error).strip().partition("\n")[0][:160]
    return first if isinstance(error, Unavailable) else f"{type(error).__name__}: {first}".removesuffix(": ")

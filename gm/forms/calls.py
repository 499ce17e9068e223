"""Which of the eager model's own code a form runs. One that falls back to the eager model runs all of it."""

from __future__ import annotations

import cProfile
from collections.abc import Callable
from types import CodeType

from gm.forms.source import Model
from gm.run.model_parts import ModelParts

Calls = dict[tuple[str, int], int]  # how often each function ran, by its file and line


def own_code(model: Model) -> list[CodeType]:
    """That of the model if it is a function, and of each module's `forward`."""
    functions = (model, *(getattr(module, "forward", None) for module in ModelParts.of(model).modules().values()))
    return [code for each in functions if isinstance(code := getattr(each, "__code__", None), CodeType)]


def calls_of(code: list[CodeType], run: Callable[[], object]) -> Calls:
    """By the profiler, since a hook would change what torch compiles or fuses. Compiled code is other code."""
    profile = cProfile.Profile()
    try:
        profile.enable()
    except ValueError:  # another profiler is at work
        return {}
    try:
        run()
    finally:
        profile.disable()
    wanted = set(map(id, code))
    found = ((each.code, each.callcount) for each in profile.getstats() if id(each.code) in wanted)
    return {(own.co_filename, own.co_firstlineno): count for own, count in found if isinstance(own, CodeType)}

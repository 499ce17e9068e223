"""Placing a form's fault by value, which needs no shared names, and follows the backward pass too."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from msgspec.structs import replace

from gm.environment.flags import autocast
from gm.forms.comparison import FormRuns
from gm.forms.naming import views
from gm.forms.source import Conditions, Model, prepared
from gm.result import Diagnosis
from gm.run.blame import theirs
from gm.run.compiler import eagerly
from gm.run.inputs import Inputs
from gm.run.model_parts import ModelParts
from gm.run.other_values import with_other_values
from gm.same.explain import explain
from gm.same.handing import Given
from gm.same.judgement import judge
from gm.same.pair import Pair
from gm.same.start import started


def by_value(runs: FormRuns, conditions: Conditions) -> Diagnosis | None:
    """None if the form runs no code of torch's that differs, or if its ranks each see a part of the values."""
    eager, form = runs.eager, runs.engine.form
    if runs.engine.is_built_in or form.processes > 1 or form.budget:
        return None
    options = eager.options if runs.has_gradients and not conditions.no_grad else eager.options.without_gradients()
    with contextlib.ExitStack() as stack:
        try:
            original, inputs = stack.enter_context(prepared(eager.source, conditions, eager.device))
            model, own = stack.enter_context(prepared(eager.source, conditions, eager.device))
            stack.enter_context(eagerly())
            with autocast(eager.device, conditions.flags.autocast), torch.enable_grad():
                converted = form.convert(model, own)
            other = with_other_values(Inputs.of(inputs)) if conditions.is_second else None
            given = Given.of(inputs if other is None else other.kwargs or other.args)
            sides = []
            for name, each in (("the form", converted), ("the eager model", original)):
                parts = ModelParts.of(each, given.inputs)
                program = functools.partial(_first_step, each, parts) if eager.is_run else each
                sides.append(stack.enter_context(started(name, program, given, options, conditions.flags, parts)))
            found = explain(judge(Pair(*sides))).diagnosis
        except Exception:  # the form has failed already, and stays without a place
            return None
    if found.module is None:
        return None
    mine, others = (side.runner.parts.modules() for side in sides)
    if found.module not in mine and found.expected_where in others:  # a graph has no modules of its own
        where = found.expected_where
        return replace(found, where=where, module=where, module_class=type(others[where]).__name__)
    named = {own: name for view in views({n: n for n in mine}, others.keys() - {""}) for name, own in view.items()}
    is_alike = len(named) == len(others) - 1 and found.module in named  # a wrapper has only added to the names
    return replace(found, where=named[found.module], module=named[found.module]) if is_alike else found


def _first_step(run: Model, parts: ModelParts, /, *args: Any, **kwargs: Any) -> Any:
    """What a run yields first, and one number that follows from all gradients until then."""
    squares: list[torch.Tensor] = []
    with contextlib.ExitStack() as stack, torch.enable_grad():
        for weight in (each for each in parts.state().values() if each.requires_grad):
            stack.enter_context(weight.register_hook(lambda gradient: squares.append(gradient.abs().square().sum())))
        return theirs(next, theirs(run, *args, **kwargs)), sum(squares)

"""Checking a model that a test or a script built itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from gm.environment.detect import CPU, resolve_device
from gm.environment.memory import fits
from gm.run.inputs import Inputs
from gm.run.model_parts import ModelParts
from gm.run.options import Options
from gm.run.placement import visiting
from gm.run.runner import Runner
from gm.variant import Variant
from gm.workflows.check.candidate import Checked
from gm.workflows.check.model import ModelCheck
from gm.workflows.check.path import check_model
from gm.workflows.check.verdict import Subject
from gm.workflows.request import Request

if TYPE_CHECKING:
    from gm.cases.forms import Form


@contextlib.contextmanager
def runner_for(
    model: Callable[..., Any],
    inputs: object,
    options: Options,
    device: str | torch.device | None,
    *,
    copy_parameters: bool = False,
) -> Iterator[Runner]:
    """The model runs where it is, or on `device` for the while."""
    parts = ModelParts.of(model, inputs)
    tensors = (*parts.state().values(), *Inputs.of(inputs).tensors().values())
    own = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), CPU)
    target = own if device is None else resolve_device(device)
    with contextlib.nullcontext() if target == own else visiting(parts, target, own):
        size = sum(tensor.numel() * tensor.element_size() for tensor in parts.state().values())
        copies = copy_parameters and fits(size, target)
        yield Runner(model, inputs, options, target, move_inputs=device is not None, copy_parameters=copies)


def check_given_model(
    subject: Subject,
    runner: Runner,
    inputs: object,
    variant: Variant,
    request: Request,
    forms: Mapping[str, str | Form],
) -> tuple[Any, list[Checked]]:
    """The model's output and its checks. The model and the random state are left as one forward pass leaves them."""
    check = ModelCheck(subject, runner, request.policy, (variant.precision,), has_cpu=None, is_borrowed=True)
    checked = check_model(check, [variant])
    if forms:
        from gm.workflows.check.forms import check_given_forms

        checked += check_given_forms(check, inputs, forms, request.form_variants(forms, [variant.precision]))
    return check.runs[variant].value, [each for each in checked if request.lists(each.result)]

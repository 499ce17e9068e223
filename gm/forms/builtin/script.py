"""The form `script`: TorchScript, by `torch.jit.script`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from gm.cases.forms import Form
from gm.forms.builtin.wrapping import Model, in_place, yields
from gm.forms.engine import Engine
from gm.run.model_parts import ModelParts


def convert(model: Model, inputs: object) -> Model:
    if isinstance(model, nn.Module) and not yields(model):
        return _scripted(model)
    if not ModelParts.of(model).roots:
        return torch.jit.script(model)
    scripts: list[Model] = []

    def script(module: nn.Module) -> Model:
        scripts.append(_scripted(module))
        return scripts[-1]

    whole = in_place(model, script)
    return lambda *args, _reached=scripts, **kwargs: whole(*args, **kwargs)  # the taps look for the scripts


def _scripted(module: nn.Module) -> Model:
    """torchvision's detectors return their losses too once they are scripted."""
    scripted = torch.jit.script(module)
    if not hasattr(module, "eager_outputs"):
        return scripted

    def detect(*args: Any, **kwargs: Any) -> Any:
        losses, detections = scripted(*args, **kwargs)
        return losses if module.training else detections

    return detect


ENGINE = Engine(Form("script", convert), tappings=("scripted",))

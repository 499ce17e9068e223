"""The form `export`: the graph that `torch.export` captures."""

from __future__ import annotations

import torch

from gm.cases.forms import Form
from gm.environment.detect import TORCH_RELEASE
from gm.forms.builtin.flat import Flat
from gm.forms.engine import Engine
from gm.forms.source import Model


def convert(model: Model, inputs: object) -> Model:
    flat = Flat(model, inputs)
    return flat.nested(torch.export.export(flat, flat.example, strict=False).module())


ENGINE = Engine(
    Form("export", convert),
    absent=None if TORCH_RELEASE >= (2, 3) else "the form needs torch.export as of torch 2.3 or later",
    tappings=("returned",),
    has_steps=False,
)

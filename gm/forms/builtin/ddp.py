"""The form `ddp`: DistributedDataParallel on two processes, with the batch split between them."""

from __future__ import annotations

from torch import nn

from gm.cases.forms import Form
from gm.forms.builtin.batch import data_parallel
from gm.forms.engine import Engine
from gm.forms.source import Model


def convert(model: Model, inputs: object) -> Model:
    return data_parallel(model, _wrap)


def _wrap(module: nn.Module) -> Model:
    """DDP refuses a module with nothing to train, which has nothing to synchronise either."""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return module
    return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)


ENGINE = Engine(Form("ddp", convert, processes=2), tappings=("hooks",))

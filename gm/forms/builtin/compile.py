"""The form `compile`: `torch.compile` with its default backend, Inductor."""

from __future__ import annotations

import warnings
from collections.abc import Generator
from typing import Any

import torch

from gm.cases.forms import Form
from gm.environment.detect import TORCH_RELEASE
from gm.errors import UsageError
from gm.forms.builtin.wrapping import in_place, yields
from gm.forms.copying import copy_of
from gm.forms.engine import Caveat, Engine
from gm.forms.source import Model
from gm.run.compiler import graphs_compiled
from gm.run.inputs import Inputs
from gm.run.model_parts import ModelParts

_RNN = (
    "By default torch.compile runs this whole model eagerly, because of its recurrent layer. gm compiled it with "
    "torch._dynamo.config.allow_rnn = True."
)


def convert(model: Model, inputs: object) -> Model:
    rnn = {"allow_rnn": True} if _stops_at_rnn(model, inputs) else {}
    if rnn:
        warnings.warn(_RNN, Caveat, stacklevel=1)
    compiled = in_place(model, _compiled) if yields(model) else _compiled(model)
    before = graphs_compiled()

    def require_graph() -> None:
        if graphs_compiled() == before:
            raise UsageError(
                "torch.compile compiled nothing, so the eager model ran. Unset TORCHDYNAMO_DISABLE and "
                "TORCH_COMPILE_DISABLE, or run with TORCH_LOGS=graph_breaks to see what it skipped."
            )

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch({"suppress_errors": False} | rnn):
            value = compiled(*args, **kwargs)
        require_graph()
        return value

    def steps(*args: Any, **kwargs: Any) -> Generator[Any, None, Any]:
        value = yield from compiled(*args, **kwargs)
        require_graph()
        return value

    return steps if yields(model) else call


def _stops_at_rnn(model: Model, inputs: object) -> bool:
    """Whether a recurrent layer keeps torch from compiling anything at all, tried on a copy and without Inductor."""
    if yields(model) or not any(isinstance(each, torch.nn.RNNBase) for each in ModelParts.of(model).modules().values()):
        return False
    given, before = Inputs.of(inputs).map(lambda _, tensor: tensor.clone()), graphs_compiled()
    torch.compile(copy_of(model), backend="eager")(*given.args, **given.kwargs)
    torch._dynamo.reset()
    return graphs_compiled() == before


def _compiled(model: Model) -> Model:
    """Inductor would otherwise draw other random numbers than the eager model."""
    return torch.compile(model, options={"fallback_random": True})


ENGINE = Engine(
    Form("compile", convert, libraries="triton"),
    absent=None if TORCH_RELEASE >= (2, 0) else "torch.compile needs torch 2.0 or later",
    tappings=("hooks",),
)

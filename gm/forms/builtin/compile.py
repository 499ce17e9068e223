"""The form `compile`: `torch.compile` with its default backend, Inductor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from gm.cases.forms import Form
from gm.environment.detect import TORCH_RELEASE
from gm.errors import UsageError
from gm.forms.builtin.wrapping import Model, in_place, yields
from gm.forms.engine import Engine


def convert(model: Model, inputs: object) -> Model:
    from torch._dynamo.utils import counters

    compiled = in_place(model, _compiled) if yields(model) else _compiled(model)
    before = counters["stats"]["unique_graphs"]

    def require_graph() -> None:
        if counters["stats"]["unique_graphs"] == before:
            raise UsageError(
                "torch.compile compiled nothing, so the eager model ran. Unset TORCHDYNAMO_DISABLE and "
                "TORCH_COMPILE_DISABLE, or run with TORCH_LOGS=graph_breaks to see what it skipped."
            )

    def call(*args: Any, **kwargs: Any) -> Any:
        value = compiled(*args, **kwargs)
        require_graph()
        return value

    def steps(*args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from compiled(*args, **kwargs)
        require_graph()

    return steps if yields(model) else call


def _compiled(model: Model) -> Model:
    """Inductor would otherwise draw other random numbers than the eager model."""
    return torch.compile(model, options={"fallback_random": True})


ENGINE = Engine(
    Form("compile", convert, libraries="triton"),
    absent=None if TORCH_RELEASE >= (2, 0) else "torch.compile needs torch 2.0 or later",
    tappings=("hooks",),
)

"""The form `fsdp`: FSDP2's `fully_shard` on two processes, with the batch split between them."""

from __future__ import annotations

import torch
from torch import nn

from gm.cases.forms import Form
from gm.environment.detect import TORCH_RELEASE
from gm.forms.builtin.batch import data_parallel
from gm.forms.engine import Engine
from gm.forms.source import Model
from gm.run.model_parts import ModelParts


def convert(model: Model, inputs: object) -> Model:
    """Sharding replaces the parameters, also in the lists of an optimizer that the case has made already."""
    parts = ModelParts.of(model)
    lists, before = [each for each in parts.reach().containers if isinstance(each, list)], parts.state()
    converted = data_parallel(model, _wrap)
    after = parts.state()
    replaced = {id(tensor): after[name] for name, tensor in before.items()}
    for held in lists:
        held[:] = [replaced.get(id(item), item) for item in held]
    return converted


def _wrap(module: nn.Module) -> Model:
    """One group for the whole module: smaller ones need to know which modules read another's weights."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    kind = "cuda" if torch.distributed.get_backend() == "nccl" else "cpu"
    fully_shard(module, mesh=init_device_mesh(kind, (torch.distributed.get_world_size(),)))
    return module


ENGINE = Engine(
    Form("fsdp", convert, processes=2),
    absent=None if TORCH_RELEASE >= (2, 6) else "FSDP2 needs torch 2.6 or later",
    tappings=("hooks",),
)

"""The eager model's names for the modules and tensors of a converted one, which wrappers have renamed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from torch import Tensor

from gm.run.model_parts import WRAPPED, ModelParts

_Item = TypeVar("_Item")


def parameters_of(models: Sequence[object], names: Collection[str]) -> dict[str, Tensor]:
    """By eager name: the converted model's, else those of the one it was made of. One that has a gradient wins."""
    found = [view for model in models for view in views(ModelParts.of(model).named_tensors(), names)]
    own = {name: [view[name] for view in found if name in view and view[name].is_leaf] for name in names}
    return {name: max(tensors, key=lambda tensor: tensor.grad is not None) for name, tensors in own.items() if tensors}


def views(named: Mapping[str, _Item], eager: Collection[str]) -> list[dict[str, _Item]]:
    """The items by their eager names, under each of the prefixes that account for the most of those."""
    found: dict[tuple[str, ...], dict[str, _Item]] = {}
    for name, item in named.items():
        words = [word for word in name.split(".") if word and word not in WRAPPED]
        for cut in range(len(words) + 1):
            if (rest := ".".join(words[cut:])) in eager:
                found.setdefault(tuple(words[:cut]), {})[rest] = item
    most = max(map(len, found.values()), default=0)
    return [view for view in found.values() if len(view) == most]

"""The eager model's names for the modules and tensors of a converted one, which wrappers have renamed."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeVar

_Item = TypeVar("_Item")
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")  # torch puts these inside names


def views(named: Mapping[str, _Item], eager: Collection[str]) -> list[dict[str, _Item]]:
    """The items by their eager names, under each of the prefixes that account for the most of those."""
    found: dict[tuple[str, ...], dict[str, _Item]] = {}
    for name, item in named.items():
        words = [word for word in name.split(".") if word and word not in _WRAPPERS]
        for cut in range(len(words) + 1):
            if (rest := ".".join(words[cut:])) in eager:
                found.setdefault(tuple(words[:cut]), {})[rest] = item
    most = max(map(len, found.values()), default=0)
    return [view for view in found.values() if len(view) == most]

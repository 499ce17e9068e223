"""The inputs and buffers that a pass changes. Its caller sees those, so they are outputs too."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gm.compare.outputs import Outputs, split
from gm.compare.rules import Rules
from gm.run.dispatch import unobserved
from gm.schema import SUFFIXES, Site
from gm.tensors.kinds import bits_of, has_memory, is_opaque


class Writes:
    def __init__(self, tensors: Callable[[], Mapping[str, Tensor]], originals: Mapping[str, Tensor] | None) -> None:
        """Before the pass. `originals` are what the tensors are plain copies of, if they are."""
        self._tensors = tensors
        with unobserved():
            self._before = originals or {name: each.clone() for name, each in self._readable().items()}

    def changed(self) -> dict[str, Tensor]:
        with unobserved():
            now = self._readable().items()
            return {
                name: each for name, each in now if name not in self._before or not _is_same(each, self._before[name])
            }

    def _readable(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._tensors().items() if has_memory(each) and not is_opaque(each.dtype)}


def with_written(outputs: Outputs, inputs: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> Outputs:
    changed = {f"input.{path}": tensor for path, tensor in inputs.items()} | dict(buffers)
    if not changed:
        return outputs
    found = split({f"{name}.{SUFFIXES['written']}": tensor for name, tensor in changed.items()}, Rules())
    added = {output.path: dataclasses.replace(output, site=Site(role="written")) for output in found}
    return dataclasses.replace(outputs, by_path=outputs.by_path | added)


def _is_same(now: Tensor, before: Tensor) -> bool:
    return (now.shape, now.dtype) == (before.shape, before.dtype) and torch.equal(
        bits_of(now), bits_of(before.to(now.device))
    )

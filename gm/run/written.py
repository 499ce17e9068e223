"""The inputs that a pass changes. Its caller sees those, so they are outputs too."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from gm.compare.outputs import WRITTEN, Outputs, split
from gm.compare.rules import Rules
from gm.run.stream import unobserved
from gm.tensors.kinds import WORDS, has_memory, is_opaque


class Written:
    def __init__(self, given: Mapping[str, Tensor], originals: Mapping[str, Tensor] | None) -> None:
        """Before the pass. `originals` are what `given` are plain copies of, if they are."""
        self._given = {path: each for path, each in given.items() if has_memory(each) and not is_opaque(each.dtype)}
        with unobserved():
            self._before = originals or {path: each.clone() for path, each in self._given.items()}

    def changed(self) -> dict[str, Tensor]:
        with unobserved():
            return {path: now for path, now in self._given.items() if not _is_same(now, self._before.get(path, now))}


def with_written(outputs: Outputs, changed: Mapping[str, Tensor]) -> Outputs:
    if not changed:
        return outputs
    found = split({f"input.{path}.{WRITTEN}": tensor for path, tensor in changed.items()}, Rules())
    added = {output.path: dataclasses.replace(output, gradient=True) for output in found}
    return dataclasses.replace(outputs, by_path=outputs.by_path | added)


def _is_same(now: Tensor, before: Tensor) -> bool:
    return now.shape == before.shape and torch.equal(_bits(now), _bits(before.to(now.device)))


def _bits(tensor: Tensor) -> Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg()
    real = torch.view_as_real(plain) if plain.is_complex() else plain
    return real.view(WORDS[real.element_size()])

"""Runs of a form, and their comparison with a golden, rank by rank."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
import torch

from gm.compare.differences import is_identical
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs, is_beside, split_tree, to_records, with_values
from gm.forms.eager import Eager, without_gradients
from gm.forms.engine import Engine
from gm.forms.execute import Execute, Product
from gm.forms.localise.shards import split_axis
from gm.forms.source import Recipe
from gm.result import Check, Difference
from gm.schema import Golden


@dataclass(frozen=True)
class Standard:
    """What the eager model passed against, and how."""

    expected: Expectation
    tie: str | None  # the decision that keeps the eager outputs from the golden's
    deep: bool | None  # as in `Policy`


@dataclass(frozen=True)
class Comparison:
    """One run of a form against one golden."""

    recipe: Recipe
    golden: Golden
    ranks: list[Outputs]
    by_rank: list[list[Difference]]
    tie: str | None = None

    @property
    def differences(self) -> list[Difference]:
        """The worst of each output over the ranks."""
        found = sorted((each for own in self.by_rank for each in own), key=lambda each: each.ratio)
        worst = {(each.path, each.kind): each for each in found}.values()
        return sorted(worst, key=lambda each: (each.kind != "structure", -each.ratio))

    @property
    def failed(self) -> bool:
        return self.tie is None and any(each.failed for each in self.differences)

    @property
    def odd_ranks(self) -> tuple[int, ...]:
        """Those that fail, if the ranks differ among themselves."""
        records, tensors = to_records(self.ranks[0])
        first = Golden(msgspec.structs.replace(self.golden.record, outputs=records), tensors)
        if all(is_identical(outputs, first) for outputs in self.ranks[1:]):
            return ()
        return tuple(rank for rank, own in enumerate(self.by_rank) if any(each.failed for each in own))


@dataclass(frozen=True)
class FormVerdict:
    decisive: Comparison  # one that failed, at fp32 if there is one; else any
    checks: tuple[Check, ...]
    sees: float
    gap: str | None = None  # why no float32 copy was checked
    tie: str | None = None
    caveats: tuple[str, ...] = ()


class FormRuns:
    """One form of one model. No recipe is converted twice."""

    def __init__(self, engine: Engine, execute: Execute, eager: Eager) -> None:
        self.engine, self.execute, self.eager = engine, execute, eager
        self.products = functools.cache(execute)
        self.has_gradients = eager.options.backward and engine.has_gradients

    def without_gradients(self) -> FormRuns:
        runs = copy.copy(self)
        runs.has_gradients = False
        return runs

    def compare(
        self, recipe: Recipe, golden: Golden, judge: Callable[[Outputs, Golden], list[Difference]]
    ) -> Comparison:
        ranks = self.outputs(self.products(recipe))
        return Comparison(recipe, golden, ranks, [judge(outputs, golden) for outputs in ranks])

    def beside(self, recipe: Recipe, golden: Golden) -> Golden:
        """The golden's limits around what the eager model gives under the same recipe, and with the same draws."""
        return with_values(golden, self.outputs([self.eager.product(recipe)])[0])

    def covered(self, golden: Golden) -> Golden:
        """The golden without what gm has added to it, and without its gradients if the form has none."""
        outputs = tuple(
            record
            for record in golden.record.outputs
            if not record.gradient or (self.has_gradients and not is_beside(record.path))
        )
        return Golden(msgspec.structs.replace(golden.record, outputs=outputs), golden.tensors)

    def outputs(self, products: Sequence[Product]) -> list[Outputs]:
        gradients, inputs = self._whole_gradients(products), self.eager.inputs
        options = self.eager.options if any(gradients) else without_gradients(self.eager.options)
        pairs = zip(products, gradients, strict=True)
        return [split_tree(p.tree, options.rules, own, inputs=inputs) for p, own in pairs if p.tree]

    def _whole_gradients(self, products: Sequence[Product]) -> list[dict[str, torch.Tensor]]:
        """A parameter that was split by hand has its gradient joined, in the order of the ranks."""
        found = [dict(product.gradients or {}) if self.has_gradients else {} for product in products]
        for name, shape in self.eager.shapes.items():
            shards = [own[name] for own in found if name in own]
            if len(shards) == len(found) and (axis := split_axis(shape, shards)) is not None:
                whole = torch.cat(shards, axis)
                for own in found:
                    own[name] = whole
        return found

"""Runs of a form, and their comparison with a golden, rank by rank."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec
import torch

from gm.compare.differences import is_identical
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs, split_tree, to_records
from gm.compare.recorded import with_values
from gm.forms.eager import Eager
from gm.forms.engine import Engine
from gm.forms.execute import Execute, Product
from gm.forms.localise.shards import split_axis
from gm.forms.source import Conditions
from gm.result import Check, Difference
from gm.run.steps.drive import run_outputs
from gm.schema import Golden


@dataclass(frozen=True)
class EagerPass:
    """What the eager model passed against, and how."""

    expected: Expectation
    tie: str | None  # the decision that keeps the eager outputs from the golden's
    deep: bool | None  # as in `Policy`


@dataclass(frozen=True)
class Comparison:
    """One run of a form against one golden."""

    conditions: Conditions
    golden: Golden
    ranks: list[Outputs]
    by_rank: list[list[Difference]]
    tie: str | None = None

    @property
    def differences(self) -> list[Difference]:
        """The worst of each output over the ranks, in the order of the phases."""
        found = sorted((each for own in self.by_rank for each in own), key=lambda each: each.ratio)
        worst = {(each.path, each.kind): each for each in found}.values()
        return sorted(worst, key=lambda each: (each.kind != "structure", each.site.order, -each.ratio))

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
    obstacle: str | None = None  # why no copy with more bits was checked
    is_coarse: bool = False  # `sees` is that of its own 16-bit code, which the copy does not run
    tie: str | None = None
    caveats: tuple[str, ...] = ()


class FormRuns:
    """One form of one model. None is converted twice under the same conditions."""

    def __init__(self, engine: Engine, execute: Execute, eager: Eager) -> None:
        self.engine, self.execute, self.eager = engine, execute, eager
        self._products: dict[Conditions, list[Product]] = {}
        self.has_gradients = eager.options.backward and engine.has_gradients

    def products(self, conditions: Conditions) -> list[Product]:
        """A second call brings the result of the first along."""
        if conditions not in self._products:
            found = self._products[conditions] = self.execute(conditions)
            if firsts := [product.first for product in found if product.first]:
                self._products.setdefault(replace(conditions, is_second=False), firsts)
        return self._products[conditions]

    def without_gradients(self) -> FormRuns:
        runs = copy.copy(self)
        runs.has_gradients = False
        return runs

    def compare(
        self, conditions: Conditions, golden: Golden, judge: Callable[[Outputs, Golden], list[Difference]]
    ) -> Comparison:
        ranks = self.outputs(self.products(conditions))
        return Comparison(conditions, golden, ranks, [judge(outputs, golden) for outputs in ranks])

    def beside(self, conditions: Conditions, golden: Golden) -> Golden:
        """The golden's limits around what the eager model gives under the same conditions, and with the same draws."""
        return with_values(golden, self.of_eager(conditions))

    def of_eager(self, conditions: Conditions) -> Outputs:
        return self.outputs([self.eager.product(conditions)])[0]

    def covered(self, golden: Golden) -> Golden:
        """The golden without what gm has added to it, and without its gradients if the form has none."""
        outputs = tuple(
            record
            for record in golden.record.outputs
            if record.site.role == "result" or (self.has_gradients and record.site.role == "gradient")
        )
        return Golden(msgspec.structs.replace(golden.record, outputs=outputs), golden.tensors)

    def outputs(self, products: Sequence[Product]) -> list[Outputs]:
        gradients, inputs = self._whole_gradients(products), self.eager.inputs
        options = self.eager.options if any(gradients) else self.eager.options.without_gradients()
        found: list[Outputs] = []
        for product, own in zip(products, gradients, strict=True):
            assert product.tree is not None
            if self.eager.step_end and product.prints:
                found.append(run_outputs(self.eager.step_end, product.tree, product.prints, options.rules, inputs))
            else:
                found.append(split_tree(product.tree, options.rules, own, inputs=inputs).with_weights(product.weights))
        return found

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

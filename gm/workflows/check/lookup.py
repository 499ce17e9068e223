"""Looking up a case's golden for code that runs the model itself."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from gm.cases.discover import discovered
from gm.compare.comparators.base import Comparator, field_path
from gm.compare.comparators.custom import Custom
from gm.compare.differences import failures, limit_for
from gm.compare.expectation import Expectation
from gm.compare.outputs import Outputs, split_tree, stored_outputs
from gm.compare.rules import Rules, comparator_from, patterns_for
from gm.diagnosis.causes import diagnose_values
from gm.environment.detect import detect_context, detect_key
from gm.environment.libraries import installed_versions
from gm.errors import UsageError
from gm.fallback import Selection, select
from gm.key import PRECISIONS, Key, Precision, is_coarser
from gm.names import suggestion
from gm.result import Result
from gm.run.gathering import gathered
from gm.schema import Golden, Node, Tolerance
from gm.tensors.tree import Tree
from gm.workflows.check.verdict import Subject, Verdict
from gm.workflows.check.worth import with_worth

_UNCHECKED = "The case has gradients, which were not checked. Give them as `assert_close(output, gradients=...)`."
_WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True)
class Chosen:
    """The golden that a device and a precision choose."""

    subject: Subject
    device: torch.device
    key: Key
    selection: Selection
    whole: Golden

    @property
    def golden(self) -> Golden:
        """Without the gradients."""
        outputs = tuple(output for output in self.whole.record.outputs if not output.is_beside)
        return Golden(msgspec.structs.replace(self.whole.record, outputs=outputs), self.whole.tensors)

    @property
    def has_gradients(self) -> bool:
        return self.whole.record.has("gradient")

    @property
    def limited_at(self) -> Precision:
        """The running precision or, if the case never declared it, the nearest finer one: never a looser limit."""
        held = [p for p in PRECISIONS if p in self.golden.record.precisions and not is_coarser(p, self.key.precision)]
        return held[-1]

    def expected(self) -> Outputs:
        return stored_outputs(self.golden, self._comparators())

    def gradients(self) -> dict[str, Any]:
        outputs = stored_outputs(self.whole, self._comparators())
        return {o.site.name: o.fields.get("", o.fields) for o in outputs if o.site.role == "gradient"}

    def tolerances(self) -> dict[str, Tolerance]:
        return {
            field_path(output.path, field): Tolerance(bound.rtol, bound.atol)
            for output in self.expected()
            for field, bound in limit_for(output, output, self.limited_at).bounds.items()
        }

    def check(self, tree: Tree, gradients: Mapping[str, Tensor] | None, advice: str, *, exact: bool) -> Result:
        """`advice` ends the summary of a failure."""
        if gradients is not None and not self.has_gradients:
            raise UsageError(f"{self.subject.case} has no gradients. Give the case `backward=True`, and regenerate.")
        stored = self.golden if gradients is None else self._with_gradients(gradients)
        outputs = self._split(tree, gradients, stored)
        differences = failures(outputs, stored, self.limited_at, check_dtypes=self.limited_at == self.key.precision)
        golden = Golden(msgspec.structs.replace(self.golden.record, precisions=(self.key.precision,), refused={}), {})
        verdict = Verdict(self.subject, self.key, outputs, self.selection, golden, differences)
        verdict.diagnosis = diagnose_values(differences, advice) if differences else None
        result = verdict.result(exact=exact, context=detect_context(self.device) if differences else {})
        if not differences:
            result = with_worth(result, outputs, Expectation(stored, self.limited_at), None, "values")
            return result.warned(*[_UNCHECKED] * (gradients is None and self.has_gradients))
        if self.limited_at == self.key.precision:
            return result
        return result.warned(
            f"The output was computed at {self.key.precision}, which the case has no limit for, so that of "
            f"{self.limited_at} applied. Add it to the case's `precisions` and regenerate, or run at {self.limited_at}."
        )

    def _with_gradients(self, given: Mapping[str, Tensor]) -> Golden:
        """Those of all parameters, and of the inputs that are given: training seldom asks for an input's."""
        left_out = set(self.whole.record.inputs) - given.keys()
        outputs = tuple(
            output
            for output in self.whole.record.outputs
            if output.site.role in ("result", "gradient") and output.site.name not in left_out
        )
        return Golden(msgspec.structs.replace(self.whole.record, outputs=outputs), self.whole.tensors)

    def _split(self, tree: Tree, gradients: Mapping[str, Tensor] | None, stored: Golden) -> Outputs:
        records = {record.path: record for record in stored.record.outputs}
        try:
            comparators = {path: each for path, each in self._comparators().items() if path in records}
            outputs = split_tree(tree, Rules(comparators), gradients)
        except UsageError:  # the output no longer fits the golden's comparators, which the comparison reports
            outputs = split_tree(tree, Rules(), gradients)
        own = {
            o.path: dataclasses.replace(o, tolerance=records[o.path].tolerance if o.path in records else None)
            for o in outputs
        }
        return Outputs(outputs.layout, own)

    def _comparators(self) -> dict[str, Comparator]:
        specs = {record.path: record.comparator for record in self.whole.record.outputs}
        return {
            path: self._metric(path) if spec.kind == Custom.kind else comparator_from(spec)
            for path, spec in specs.items()
            if spec.kind != "elementwise"
        }

    def _metric(self, path: str) -> Comparator:
        case = discovered(self.subject.store.project).cases.get(self.subject.case)
        compare = case.options.rules.compare if case else {}
        for pattern in patterns_for(path, compare):
            return compare[pattern]
        raise UsageError(f"{path} of {self.subject.case} has a comparator of your own, and no case file declares it.")


def choose(subject: Subject, device: torch.device, precision: Precision) -> Chosen | Result:
    """A result, of status `missing`, if there is no golden to choose."""
    baseline = subject.baseline
    key = detect_key(device, precision, installed_versions(baseline.key.libraries if baseline else ()))
    selection = select(subject.entries, key)
    if selection is None:
        nothing = Outputs(Node("dict", "output"), {})
        missing = Verdict(subject, key, nothing, None, None).result(exact=False, context={})
        hint = "" if subject.entries else suggestion(subject.case, subject.store.scan()[0])
        return msgspec.structs.replace(missing, message=f"{missing.message}{hint}")
    return Chosen(subject, device, key, selection, subject.store.read(selection.entry))


def given_gradients(gradients: object, names: Collection[str]) -> dict[str, Tensor]:
    """The caller's gradients, whole and under the eager model's `names`. None stands for no gradient, as in torch."""
    if not isinstance(gradients, Mapping) or not all(g is None or isinstance(g, Tensor) for g in gradients.values()):
        raise UsageError(
            "`gradients` takes a dict of tensors by parameter name, such as "
            "{name: parameter.grad for name, parameter in model.named_parameters()}."
        )
    given = {str(name): gathered(gradient) for name, gradient in gradients.items() if gradient is not None}
    bare = {name: _WRAPPERS.sub("", name) for name in given}
    return {name if name in names or bare[name] not in names else bare[name]: each for name, each in given.items()}

"""The `golden` fixture."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pytest
import torch

from gm.api import Found
from gm.cases.sketching import with_sketching
from gm.compare.outputs import split_tree
from gm.environment.detect import detect_key, why_switched_off, why_unsupported
from gm.environment.flags import Flags
from gm.environment.libraries import library_versions
from gm.errors import Mismatch
from gm.key import parse_precision
from gm.pytest_plugin.session import Session
from gm.report.text import message
from gm.result import Result
from gm.run.options import Options, Words
from gm.tensors.tree import flatten
from gm.variant import Variant
from gm.workflows.check.candidate import Checked
from gm.workflows.check.values import check_values, infer_device, infer_precision
from gm.workflows.check.verdict import Subject

if TYPE_CHECKING:
    from gm.cases.forms import Forms


class GoldenFixture:
    """Checks within one test. Each is a case named after the test, its `name`, and its place among equals."""

    def __init__(self, session: Session, item: pytest.Item, subtests: Sequence[str] = ()) -> None:
        """`subtests` are the labels of those that are running at any moment."""
        self._subtests = subtests
        self._store, self._ledger, self._item = session.store, session.ledger, item
        self._test = self._ledger.test_id(item)
        self._taken = self._ledger.names_taken(item)

    def run(
        self,
        model: Callable[..., Any],
        inputs: object = (),
        *,
        name: str | None = None,
        precision: str | None = None,
        device: str | torch.device | None = None,
        backward: bool = False,
        compare: object = None,
        tolerance: object = None,
        libraries: Words = (),
        allow: Words = (),
        forms: Forms = (),
    ) -> Any:
        """Run a model, check its output and return it. gm may run it again, to measure its limit or to name a cause.

        It runs where it is, or on `device`, and at strict fp32, or at `precision`, or in the caller's autocast.
        """
        __tracebackhide__ = True
        from gm.cases.declare import forms_by_name
        from gm.workflows.check.given_model import check_given_model, runner_for

        subject = self._subject(name)
        options = self._sketching(Options.parse(backward, compare, tolerance, libraries, allow), subject)
        named_forms = forms_by_name(forms)
        with runner_for(model, inputs, options, device) as runner:
            at = (
                parse_precision(precision)
                if precision
                else Flags(autocast=Flags.current(runner.device).autocast).precision
            )
            if reason := why_switched_off(runner.device, at):
                pytest.skip(f"gm: {reason}")
            if reason := why_unsupported(runner.device, at):
                self._ledger.skip(self._item, reason)
            if not self._ledger.wants(subject.case, at):
                self._ledger.leave_out(self._item, subject.case)
                return runner.run(Flags.of(at)).value
            value, checked = check_given_model(subject, runner, inputs, Variant(at), self._ledger.request, named_forms)
        if not checked:  # it has none of the forms that were asked for
            self._ledger.leave_out(self._item, subject.case)
        self._finish(*checked)
        return value

    def check(
        self,
        output: object,
        name: str | None = None,
        *,
        precision: str | None = None,
        device: str | torch.device | None = None,
        compare: object = None,
        tolerance: object = None,
        libraries: Words = (),
        allow: Words = (),
    ) -> None:
        """Check values that you computed, with a limit that follows from their dtype, precision and scale."""
        __tracebackhide__ = True
        subject, tree = self._subject(name), flatten(output)
        options = self._sketching(Options.parse(False, compare, tolerance, libraries, allow), subject)
        where = infer_device(tree, device)
        key = detect_key(where, infer_precision(tree, where, precision), library_versions((), options.libraries, None))
        if self._ledger.wants(subject.case, key.precision):
            outputs, policy = split_tree(tree, options.rules), self._ledger.request.policy
            self._finish(check_values(subject, key, where, outputs, policy, options.allow, bool(device or precision)))
        else:
            self._ledger.leave_out(self._item, subject.case)

    def lookup(self, name: str, *, device: str | torch.device | None = None, precision: str | None = None) -> Found:
        """The golden of a case from a case file, with its measured limit."""
        __tracebackhide__ = True
        return Found(
            self._store, name, device, precision, exact=self._ledger.request.policy.exact, on_result=self._note
        )

    def _subject(self, name: str | None) -> Subject:
        base = self._test + "".join(f"[{label}]" for label in self._subtests if label)
        base = base if name is None else f"{base}::{name}"
        case = next(c for n in itertools.count(1) if (c := base if n == 1 else f"{base}#{n}") not in self._taken)
        self._taken.add(case)
        return Subject.of(self._store, case, self._test)

    def _sketching(self, options: Options, subject: Subject) -> Options:
        anew = self._ledger.request.policy.choice == "supersede"
        return with_sketching(options, self._store.project, subject.case, anew=anew)

    def _note(self, result: Result) -> None:
        self._ledger.add(self._item, Checked(result))

    def _finish(self, *checks: Checked) -> None:
        __tracebackhide__ = True
        for checked in checks:
            self._ledger.add(self._item, checked)
        records = self._ledger.request.policy.records
        if failed := [each.result for each in checks if each.result.failed and not (records and each.candidates)]:
            raise Mismatch("\n".join(map(message, failed)))

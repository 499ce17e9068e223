"""gm without pytest: looking up a golden, comparing two values or two computations, and diagnosing a model."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gm.compare.close import Closeness, not_close
from gm.config import Project
from gm.errors import GmError, Mismatch, UsageError
from gm.key import Key
from gm.report.advice import about_own_values
from gm.report.text import evidence, message, printable
from gm.report.words import cause_without_golden, place
from gm.result import TOO_BLUNT, Diagnosis, Difference, Experiment, Result
from gm.run.scripts.script import Script
from gm.schema import Cause, First, Phase, Tolerance
from gm.tensors.tree import Tree, flatten

if TYPE_CHECKING:
    import torch

    from gm.store.store import Store
    from gm.workflows.check.lookup import Chosen


def assert_close(
    actual: object,
    expected: object,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = False,
    check_dtype: bool = True,
    check_layout: bool = False,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise `gm.Mismatch` unless `|actual - expected| <= atol + rtol * |expected|` for every element.

    It takes the keywords of `torch.testing.assert_close`. Values may be nested, and by default on different devices.

    >>> import gm
    >>> gm.assert_close({"loss": 1.0}, {"loss": 1.001}, rtol=1e-2, atol=0)
    """
    __tracebackhide__ = True
    rule = Closeness(rtol, atol, equal_nan, allow_subclasses, check_device, check_dtype, check_layout, check_stride)
    if differences := not_close(actual, expected, rule):
        text = "\n  ".join(["The values are not close.", *evidence(None, differences, full=True)])
        raise Mismatch(text if msg is None else msg(text) if callable(msg) else msg)


def assert_same(
    actual: Callable[..., Any] | Script,
    expected: Callable[..., Any] | Script,
    inputs: object = (),
    *,
    backward: bool = False,
    sizes: bool = False,
    compare: object = None,
    tolerance: object = None,
) -> Report:
    """Raise `gm.Mismatch` unless two callables compute the same, and `actual` rounds about as well as `expected`.

    It needs no golden and no tolerance, and leaves the models, the inputs and the random state as they were. `inputs`
    is one value, a tuple of positional arguments or a dict of keywords. `backward` also compares the gradients, and
    `sizes` also cuts the inputs to other sizes. Two `gm.Script`s are compared step by step.

    >>> import gm, torch
    >>> gm.assert_same(lambda x: x * x.sigmoid(), torch.nn.SiLU(), gm.randn(4, 8), backward=True).cause is None
    True
    """
    __tracebackhide__ = True
    from gm.run.options import Options
    from gm.same.comparison import compare_callables

    options = Options.parse(backward, compare, tolerance)
    try:
        if isinstance(actual, Script) or isinstance(expected, Script):
            from gm.same.scripts import compare_scripts

            found = compare_scripts(actual, expected, inputs, options, sizes=sizes)
        else:
            found = compare_callables(actual, expected, inputs, options, sizes=sizes)
    except GmError as error:
        raise error.with_traceback(None) from error.__cause__  # gm's own frames would hide those of the side
    report = Report(found.diagnosis, found.differences, sees=found.sees)
    if report.cause:
        raise Mismatch(f"actual differs from expected: {report}", report=report)
    for caveat in found.caveats:
        warnings.warn(caveat, stacklevel=2)
    if (report.sees or 0) > TOO_BLUNT:
        warnings.warn(
            f"Only 16-bit results were checked, so a change of {report.sees:.1%} could pass. Compare in float32 too.",
            stacklevel=2,
        )
    return report


def lookup(name: str, *, device: str | torch.device | None = None, precision: str | None = None) -> Found:
    """The golden of a case in the project around the current folder. Raises `gm.Mismatch` if there is none."""
    __tracebackhide__ = True
    from gm.store.store import Store

    return Found(Store(Project.find()), name, device, precision)


class Found:
    """A case's golden. Its attributes are for the declared device and precision, or else for the default ones."""

    def __init__(
        self,
        store: Store,
        name: str,
        device: str | torch.device | None,
        precision: str | None,
        *,
        exact: bool = False,
        on_result: Callable[[Result], None] | None = None,
    ) -> None:
        __tracebackhide__ = True
        from gm.workflows.check.verdict import Subject

        self._subject = Subject.of(store, name)
        self._device, self._precision, self._exact, self._on_result = device, precision, exact, on_result
        self._chosen = self._choose(None)

    @functools.cached_property
    def expected(self) -> Any:
        """The stored output in its own nesting, on the CPU."""
        return self._chosen.expected().value()

    @functools.cached_property
    def gradients(self) -> dict[str, torch.Tensor]:
        """The stored gradients by parameter name, and as `input.0` for an input. Empty without `backward=True`."""
        return self._chosen.gradients()

    @property
    def tolerance(self) -> Tolerance | dict[str, Tolerance]:
        """The `rtol` and `atol` of a lone tensor, or a dict of them by output path."""
        by_path = self._chosen.tolerances()
        return by_path["output"] if list(by_path) == ["output"] else by_path

    @property
    def key(self) -> Key:
        """The environment that recorded the golden."""
        return self._chosen.selection.entry.key

    @property
    def match(self) -> str:
        """`exact` or `fallback`."""
        return self._chosen.selection.match

    def assert_close(self, output: object, *, gradients: Mapping[str, torch.Tensor | None] | None = None) -> None:
        """Check an output against the golden of the device that it is on, and the precision that is in effect.

        `gradients` are by parameter name. DTensors are gathered, so every rank has to make the call.
        """
        __tracebackhide__ = True
        from gm.run.gathering import gathered
        from gm.workflows.check.lookup import given_gradients

        tree, given = (
            flatten(gathered(output)),
            None if gradients is None else given_gradients(gradients, self.gradients),
        )
        self._finish(self._choose(tree).check(tree, given, about_own_values(self._subject.case), exact=self._exact))

    def _choose(self, tree: Tree | None) -> Chosen:
        __tracebackhide__ = True
        from gm.environment.detect import resolve_device
        from gm.workflows.check.lookup import choose
        from gm.workflows.check.values import infer_device, infer_precision

        device = infer_device(tree, self._device) if tree else resolve_device(self._device)
        chosen = choose(self._subject, device, infer_precision(tree, device, self._precision))
        if isinstance(chosen, Result):
            self._finish(chosen)
        assert not isinstance(chosen, Result), "a missing golden has raised"
        return chosen

    def _finish(self, result: Result) -> None:
        __tracebackhide__ = True
        if self._on_result:
            self._on_result(result)
        if result.failed:
            raise Mismatch(message(result, advice=not result.differences))  # recording cannot mend the caller's code


class Report:
    """What `gm.diagnose` or `gm.assert_same` found. Printing it gives the evidence."""

    def __init__(
        self, found: Diagnosis, differences: list[Difference], script: Path | None = None, sees: float | None = None
    ) -> None:
        self._diagnosis, self._differences, self._script = found, differences, script
        self.cause: Cause | None = found.cause
        self.where: str | None = found.where
        self.source: str | None = found.source
        self.expected_where: str | None = found.expected_where
        self.expected_source: str | None = found.expected_source
        self.step: int | None = found.step
        self.phase: Phase | None = found.phase
        self.first: First | None = found.first
        self.variation: str | None = found.variation
        self.summary: str = found.summary
        self.probes: tuple[Experiment, ...] = found.probes
        self.sees: float | None = sees

    def __repr__(self) -> str:
        phase = None if self.step is None and self.phase == "forward" else self.phase
        title = (
            cause_without_golden(self.cause, place(self.step, phase, self.where)) if self.cause else "no fault found"
        )
        script = [f"{self._script} shows the difference."] if self._script else []
        return printable("\n  ".join([title, *evidence(self._diagnosis, self._differences), *script]))


def diagnose(
    model: Callable[..., Any],
    inputs: object,
    *,
    device: str | torch.device | None = None,
    backward: bool = False,
    compare: object = None,
    tolerance: object = None,
    allow: str | Iterable[str] = (),
    repro: str | os.PathLike[str] | None = None,
) -> Report:
    """Run a model under torch's flags as they are, and say why it differs from strict fp32 on the CPU, if it does.

    It needs no golden, and leaves the model and the random state as they were. For the cause `backend`, `repro` is a
    folder for a script that shows the fault without gm.

    >>> import gm, torch
    >>> gm.diagnose(torch.nn.Sequential(torch.nn.Dropout()), torch.ones(8)).cause
    'random'
    """
    from gm.diagnosis.repro import write_repro
    from gm.diagnosis.standalone import diagnose_model
    from gm.environment.detect import detect_key
    from gm.environment.flags import Flags
    from gm.run.options import Options
    from gm.workflows.check.given_model import runner_for

    options, script = Options.parse(backward, compare, tolerance, (), allow), None
    if repro is not None and Path(repro).is_file():
        raise UsageError(f"`repro` takes a folder, and {repro} is a file.")
    with runner_for(model, inputs, options, device, copy_parameters=True) as runner, runner.undisturbed():
        diagnosis, differences = diagnose_model(runner)
        if repro is not None and diagnosis.cause == "backend":
            key = detect_key(runner.device, "fp32")
            script = write_repro(Path(repro), runner, Flags.current(runner.device), key, diagnosis)
    return Report(diagnosis, differences, script)

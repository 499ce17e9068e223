"""Cases: what a user declares with `@gm.case`."""

from __future__ import annotations

import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from gm.errors import UsageError
from gm.key import BACKENDS, PRECISIONS, Precision, parse_precision
from gm.run.options import Options, Words, as_words, words_among
from gm.scope import Scope

if TYPE_CHECKING:
    from gm.cases.forms import Form, Forms

CASES_ATTRIBUTE = "__gm_cases__"
Builder = TypeVar("Builder", bound=Callable[..., Any])

collecting: list[list[Case]] = []  # while a case file loads, the innermost list gets every case declared


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Any]
    precisions: tuple[Precision, ...]
    devices: tuple[str, ...]  # backends; empty for any
    options: Options
    place: tuple[str, int]  # file and line
    forms: Mapping[str, str | Form] = field(default_factory=dict)  # by name
    root: Path | None = None  # of its project, once it has been discovered
    origin: Mapping[str, Any] = field(default_factory=dict, repr=False)  # the globals of the file that declared it

    @property
    def scope(self) -> Scope:
        return Scope(self.precisions, tuple(backend for backend in BACKENDS if backend in self.devices))

    def runs_on(self, backend: str) -> bool:
        return backend in self.scope.backends


@overload
def case(function: Builder, /) -> Builder: ...
@overload
def case(
    *,
    name: str | None = None,
    params: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]] | None = None,
    precisions: Words = ("fp32",),
    devices: Words = (),
    backward: bool = False,
    compare: object = None,
    tolerance: object = None,
    libraries: Words = (),
    allow: Words = (),
    forms: Forms = (),
) -> Callable[[Builder], Builder]: ...
def case(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    params: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]] | None = None,
    precisions: Words = ("fp32",),
    devices: Words = (),
    backward: bool = False,
    compare: object = None,
    tolerance: object = None,
    libraries: Words = (),
    allow: Words = (),
    forms: Forms = (),
) -> Any:
    """Declare a function that returns `(model, inputs)`, built on the CPU, as a case. See docs/guides/cases.md."""
    options = Options.parse(backward, compare, tolerance, libraries, allow)
    asked = {parse_precision(precision) for precision in as_words(precisions)}
    if not asked:
        raise UsageError("`precisions` is empty. Leave it out for fp32.")
    declared = tuple(precision for precision in PRECISIONS if precision in asked)
    backends = words_among(devices, BACKENDS, "devices")
    named_forms = forms_by_name(forms)

    def declare(builder: Builder) -> Builder:
        if not callable(builder):
            raise UsageError(f"@gm.case takes its options by keyword, as in @gm.case(name={builder!r}).")
        place, origin = _where(builder)
        cases = [
            Case(
                _name(name or builder.__name__, entry),
                functools.partial(builder, **entry),
                declared,
                backends,
                options,
                place,
                named_forms,
                origin=origin,
            )
            for entry in _grid(params)
        ]
        setattr(builder, CASES_ATTRIBUTE, [*getattr(builder, CASES_ATTRIBUTE, ()), *cases])
        if collecting:
            collecting[-1].extend(cases)
        return builder

    return declare if function is None else declare(function)


def _where(builder: Callable[..., Any]) -> tuple[tuple[str, int], Mapping[str, Any]]:
    """The builder's file and line, and the globals of the file that is being loaded, which may call a helper."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    top = next((frame for frame in frames if frame.f_code.co_name == "<module>"), frames[-1])
    code = getattr(inspect.unwrap(builder), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (top.f_code.co_filename, top.f_lineno), top.f_globals


def forms_by_name(forms: Forms) -> dict[str, str | Form]:
    if not forms:
        return {}
    from gm.cases.forms import parse_forms

    return parse_forms(forms)


def _grid(params: object) -> list[Mapping[str, Any]]:
    if params is None:
        return [{}]
    entries: list[Any] = []
    if isinstance(params, Mapping):
        if all(isinstance(values, Iterable) and not isinstance(values, str) for values in params.values()):
            entries = [dict(zip(params, values, strict=True)) for values in itertools.product(*params.values())]
    elif isinstance(params, Iterable):
        entries = list(params)
    if not entries or not all(isinstance(entry, Mapping) for entry in entries):
        raise UsageError("`params` takes a dict of lists, such as {'depth': [18, 50]}, or a list of dicts.")
    return entries


def _name(name: str, entry: Mapping[str, Any]) -> str:
    labels = {key: str(getattr(value, "__name__", value)) for key, value in entry.items()}
    try:
        full = name.format(**labels) if entry and "{" in name else "-".join([name, *labels.values()])
    except (KeyError, IndexError, ValueError) as error:
        raise UsageError(f"The name {name!r} does not fit the params {', '.join(entry)}: {error!r}.") from error
    if " at 0x" in full:
        raise UsageError(f"The name {full!r} would change from run to run. Give `params` plain values, or set `name`.")
    return full

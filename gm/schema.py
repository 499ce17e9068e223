"""What gm stores: the record inside a golden, and the short one in its pointer. See docs/reference/format.md."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import msgspec

from gm.errors import StoreError, Waiver
from gm.key import Key, Precision
from gm.scope import Scope

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 3
BASELINE = "baseline"
REFERENCE = "reference/"  # starts the names of the float64 reference's tensors
FINGERPRINT_SIZE = 5  # a norm and four projections
PROJECTIONS = FINGERPRINT_SIZE - 1  # a step keeps no norms, since only projections can be subtracted
STEP_PRINTS, STEP_LIMITS = "steps/prints", "steps/limits"  # tensors of a run's reference, by step and column
# The last part of the path of an output that gm adds to a result.
SUFFIXES = {role: f"({role})" for role in ("odds", "scores", "picks", "written", "loss", "evaluation")}
GRADIENTS = "grad"  # the first part of a gradient's path
MAX_DEPTH = 64  # Hugging Face outputs nest 4 deep; Python's own recursion limit is still far

Origin = Literal["run", "values", "imported"]
Draws = Literal["portable", "torch"]
Cause = Literal[
    "structure",
    "weights",
    "inputs",
    "stateful",
    "random",
    "nondeterministic",
    "precision",
    "backend",
    "model",
    "form",
    "inconclusive",
    "unknown",
]
Phase = Literal["forward", "backward", "update"]
# result: what the program returns or yields. odds, scores: what its samples and its discrete values came from.
# picks: what its other decisions were made by. written: what it changes in place.
# loss: what a step differentiates, if the program does not yield.
# evaluation: what a script's models give between steps. input, output: of a module.
# gradient, update: of a tensor that it holds. clue: what a step starts from, such as its batch.
Role = Literal[
    "result",
    "odds",
    "scores",
    "picks",
    "written",
    "loss",
    "evaluation",
    "input",
    "output",
    "gradient",
    "update",
    "clue",
]
SCORES: tuple[Role, ...] = ("scores", "picks")  # only a reference holds these
ColumnKind = Literal["input", "output", "gradient", "update", "yield", "clue"]
# What differs first in a run. setting: one of the optimizer's, other than the learning rate. state: the optimizer's.
First = Literal["weights", "batch", "output", "loss", "gradient", "learning rate", "setting", "state", "evaluation"]
Settings = dict[str, dict[int, tuple[float, ...]]]  # by name, and by the step from which the groups have these values
# What a golden of an earlier release may be without. twins: its reference kept the model's dtypes.
Lack = Literal["twins", "dtypes", "draws", "ties", "scores"]
NodeKind = Literal["tensor", "array", "image", "number", "numbers", "constant", "list", "tuple", "dict"]


class Value(msgspec.Struct, frozen=True, omit_defaults=True):
    """The base of gm's frozen values. Defaults are left out of their JSON."""


class Site(Value, frozen=True, kw_only=True):
    """Where in a program's run a tensor is."""

    step: int | None = None  # None if the program is no run
    phase: Phase = "forward"
    module: str | None = None
    call: int = 0  # how many updates the step has made before it, or in a pass how many calls the module has had
    role: Role = "result"
    name: str = ""  # of the parameter, buffer or input, or the path within what a step yields

    @classmethod
    def of_gradient(cls, name: str, step: int | None = None) -> Site:
        return cls(step=step, phase="backward", role="gradient", name=name)

    @property
    def is_exit(self) -> bool:
        """Whether it leaves its module. In a backward pass that is the gradient of the module's input."""
        return self.role == "output"

    @property
    def is_backward(self) -> bool:
        return self.phase == "backward"

    @property
    def order(self) -> tuple[int, int]:
        """Sorts sites as a run reaches them."""
        return self.step or 0, ("forward", "backward", "update").index(self.phase)


RESULT = Site()  # of a pass. As a default it is left out of JSON only if it is this very object


class Tolerance(Value, frozen=True):
    """An element passes if `|actual - expected| <= atol + rtol * |expected|`."""

    rtol: float
    atol: float


class Bound(Value, frozen=True):
    """The limit of one floating-point tensor, with the largest error that each probe saw."""

    rtol: float
    atol: float
    small: Tolerance | None = None  # a second line, tighter for small elements; the lower of the two applies
    noise: dict[str, float] = {}
    slices: tuple[bytes, ...] = ()  # by axis: how far below `atol` each slice's own limit is, in half octaves


class Limit(Value, frozen=True):
    """The limit of one output at one precision. Tensors without a bound are compared exactly."""

    source: Literal["measured", "default", "user"]
    bounds: dict[str, Bound] = {}  # by field
    shares: dict[str, float] = {}  # the share of rows that may differ, by kind of difference
    dtypes: dict[str, str] = {}  # by field, where this precision gives another dtype than the stored one
    sees: float | None = None  # the smallest relative change that fails it, kept so that a pass need not work it out


class ComparatorSpec(Value, frozen=True):
    kind: str = "elementwise"
    options: dict[str, str | int | bool | None] = {}


class OutputRecord(Value, frozen=True):
    """One output: what one comparator judges. Its tensors are named by field, and a lone tensor's field is empty."""

    path: str
    is_beside: bool = msgspec.field(default=False, name="gradient")  # the result: it is not in the layout
    dtypes: dict[str, str] = {}
    constants: dict[str, str] = {}  # as JSON text
    comparator: ComparatorSpec = ComparatorSpec()
    tolerance: Tolerance | None = None
    limits: dict[Precision, Limit] = {}
    site: Site = RESULT  # a file has it in the path
    weight: tuple[float, ...] = ()  # of a gradient: its parameter's fingerprint, which a file has among the `weights`


class Node(Value, frozen=True):
    """The nesting of a result."""

    kind: NodeKind
    path: str
    keys: tuple[str | int, ...] = ()
    children: tuple[Node, ...] = ()


class RelativeError(Value, frozen=True):
    """How far a tensor is from float64."""

    rms: float  # of the error over that of the tensor; or the median element's relative error, if that is larger
    worst: float  # the most of `|error| / (|x| + RMS)`

    def over(self, limit: RelativeError) -> float:
        return max(self.rms / limit.rms, self.worst / limit.worst)

    def rounded(self) -> RelativeError:
        """To two digits, so that the last bits of an error do not change the stored bytes."""
        return RelativeError(float(f"{self.rms:.2g}"), float(f"{self.worst:.2g}"))

    def times(self, factor: float) -> RelativeError:
        return RelativeError(self.rms * factor, self.worst * factor)


class Accuracy(Value, frozen=True):
    """How exactly the parts of a model were computed at one precision."""

    # Of the coarsest rounding, or 0 for float32. It sets the limit of the modules that are not listed.
    unit: float | None = None  # None if the modules could not be examined
    modules: dict[str, RelativeError] = {}  # the limit of a module's own rounding error
    operators: dict[str, RelativeError] = {}  # the error of each operator that was unsound, and was accepted so
    tipped: str | None = None  # the first decision that fell otherwise than in float64
    decisions: dict[str, float] | None = None  # by module: how far its own rounding moved what it decides by
    phases: dict[Phase, float] = {}  # for a run: the limit of each step's gap to float64, in the phases that have one
    gaps: dict[Phase, dict[str, float]] = {}  # that of each module and weight for which it is wider
    kernels: dict[str, dict[str, float]] = {}  # those that ran beside a formula: the gain of each result and gradient


class Column(Value, frozen=True, array_like=True):
    """One thing that each step of a run has a fingerprint of."""

    round: int  # how many updates the step has made before it
    kind: ColumnKind
    name: str  # of the module, parameter or buffer

    @classmethod
    def of(cls, site: Site) -> Column:
        kind: ColumnKind = "yield" if site.role == "result" else site.role  # type: ignore[assignment]
        return cls(site.call, kind, site.module or site.name)

    @property
    def phase(self) -> Phase:
        return "backward" if self.kind == "gradient" else "update" if self.kind == "update" else "forward"

    def at(self, step: int) -> Site:
        if self.kind == "yield":
            return Site(step=step)
        if self.kind == "clue":  # only the gradient that an optimizer gets can fail a run
            return Site(step=step, phase="update", role="gradient", name=self.name)
        place = {"name" if self.is_weight else "module": self.name}
        return Site(step=step, phase=self.phase, call=self.round, role=self.kind, **place)  # type: ignore[arg-type]

    @property
    def is_weight(self) -> bool:
        return self.phase != "forward"

    @property
    def order(self) -> tuple[int, int]:
        """Sorts columns as a step computes them."""
        return self.round, ("input", "output", "gradient", "update", "yield", "clue").index(self.kind) or 1


class Steps(Value, frozen=True):
    """What a golden keeps of a run beside its outputs. The fields from `columns` to `settings` are the reference's."""

    count: int
    digest: str = ""  # of the real pass's gradients and weights
    columns: tuple[Column, ...] = ()
    tensors: tuple[str, ...] = ()  # all that the model holds, whether they change or not
    held_from: int | None = None  # of a chaotic run: each later step starts from the state that this one had
    lost_at: int | None = None  # the step from which last bits decide the run all the same
    settings: Settings = {}  # of its optimizers
    returns: bool = False  # its steps end at an optimizer's, and its outputs are what it returns
    losses: int = 0  # how many numbers its first step has differentiated, if that is known
    processes: int = 1
    is_unreduced: bool = False  # each rank's backward pass leaves its own gradients, of which the mean is kept
    evaluated: dict[str, tuple[int, int]] = {}  # by the path of each evaluation: its outputs' rows and elements


class Refused(Value, frozen=True):
    word: Waiver | Literal[""]  # empty if none waives it
    where: str
    message: str


class Stamp(Value, frozen=True):
    """A stored golden at one moment: its file's stem and its hash."""

    name: str
    md5: str


class Provenance(Value, frozen=True, kw_only=True):
    """What a candidate adds to a golden: where it came from and what it was judged against."""

    case: str
    test: str | None = None
    md5: str = ""  # of the golden that it would become
    seal: str = ""  # the hash of the candidate's own file, with zeros in this place
    commit: str | None = None
    edits: str = ""  # a hash of the uncommitted changes to Python files, if there were any
    revision: str | None = None  # the case's, when the candidate was made
    against: Stamp | None = None
    replaces: str | None = None  # the hash of the golden that had this key then
    can_be_baseline: bool = msgspec.field(default=False, name="anchor")
    baseline_only: bool = msgspec.field(default=False, name="companion")  # made only in case a baseline is needed
    opposes: tuple[str, ...] = ()  # hashes of the goldens that it disagreed with
    tied: tuple[str, ...] = ()  # hashes of the goldens that it passed against only by a deep check's experiment
    cause: Cause | None = None
    where: str | None = None
    step: int | None = None  # of a run: the first that differs, and the part of it
    phase: Phase | None = None
    declared: bool = False
    scope: Scope | None = None  # what its case file declares
    context: dict[str, str] = {}


class Record(Value, frozen=True, kw_only=True):
    """The JSON inside a golden. It depends on the result alone, so the same result gives the same bytes."""

    format: int
    key: Key
    origin: Origin
    layout: Node
    outputs: tuple[OutputRecord, ...]
    precisions: tuple[Precision, ...]  # those that the outputs hold limits for
    refused: dict[Precision, Refused] = {}
    unavailable: dict[str, str] = {}  # probe: why it could not run
    rounds_itself: bool = msgspec.field(default=False, name="halves")  # to 16 bits or TF32, by the model's own choice
    weights: tuple[str, ...] = ()  # names of the rows of the `weights` tensor
    inputs: tuple[str, ...] = ()
    modules: dict[str, str] = {}  # name: class, in the order that the `trace/events` tensor counts them
    dtypes: dict[str, str] = {}  # of the weights and inputs that are tensors, but not float32
    accuracy: dict[Precision, Accuracy] = {}
    steps: Steps | None = None  # if the model is a run
    digest: str | None = None  # of all that the real pass computed, if equal outputs would not settle a check
    draws: Draws | None = None  # None if the model draws nothing from torch
    unportable: str | None = None  # the first draw that kept torch's own numbers among portable ones
    reference: Record | None = None  # the result in float64, with limits of its own under `fp32`
    under: dict[Precision, Record] = {}  # in a reference: one more for each autocast that changes what is computed
    provenance: Provenance | None = msgspec.field(default=None, name="proposal")  # only in a candidate
    lacks: tuple[Lack, ...] = ()  # a file has it in `format`
    unread: tuple[OutputRecord, ...] = ()  # a file has them at the end of `outputs`, and no check can use them

    @property
    def has_twins(self) -> bool:
        return "twins" not in self.lacks

    @property
    def has_torch_draws(self) -> bool:
        """Whether any draws behind the result were torch's own, as those behind plain values are."""
        return self.draws == "torch" or "draws" in self.lacks or self.origin != "run"

    @property
    def held(self) -> range | None:
        """The steps of a chaotic run's reference that all start from one state."""
        return range(self.steps.held_from, self.steps.count) if self.steps and self.steps.held_from else None

    def has(self, *roles: Role) -> bool:
        return any(output.site.role in roles for output in self.outputs)


class Former(Value, frozen=True):
    """A name that a case once had, and its revision when it was renamed."""

    case: str
    revision: str


class Meta(Value, frozen=True, kw_only=True):
    """The `meta` of a pointer: what a reviewer reads, and all that selection needs."""

    format: int
    case: str
    test: str | None = None
    formerly: tuple[Former, ...] = ()  # oldest first
    key: Key
    revision: str
    divergent: bool = False
    reason: str | None = None
    origin: Origin
    declared: bool = False
    scope: Scope | None = None  # in the baseline of a case from a case file: where the case is to be checked
    outputs: tuple[str, ...] = ()
    context: dict[str, str] = {}
    md5: str


class Entry(Value, frozen=True):
    """A golden as its pointer describes it."""

    name: str
    size: int
    meta: Meta

    @property
    def is_baseline(self) -> bool:
        return self.name == BASELINE

    @property
    def key(self) -> Key:
        return self.meta.key

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.name, self.meta.md5)


@dataclass(frozen=True)
class Golden:
    """The contents of a golden's or a candidate's file."""

    record: Record
    tensors: dict[str, Tensor]

    @functools.cached_property
    def reference(self) -> Golden | None:
        """The float64 reference, as a golden of its own."""
        own = {name.removeprefix(REFERENCE): t for name, t in self.tensors.items() if name.startswith(REFERENCE)}
        return Golden(self.record.reference, own) if self.record.reference else None

    def under(self, precision: Precision) -> Golden:
        """Of a reference: the one that holds at a precision."""
        if precision not in self.record.under:
            return self
        own = {n.removeprefix(f"{precision}/"): t for n, t in self.tensors.items() if n.startswith(f"{precision}/")}
        return Golden(self.record.under[precision], own)

    def with_under(self, others: Mapping[Precision, Golden]) -> Golden:
        records = self.record.under | {precision: each.record for precision, each in others.items()}
        tensors = {f"{p}/{name}": tensor for p, each in others.items() for name, tensor in each.tensors.items()}
        return Golden(msgspec.structs.replace(self.record, under=records), self.tensors | tensors)

    def with_reference(self, reference: Golden | None) -> Golden:
        tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(REFERENCE)}
        tensors |= {REFERENCE + name: tensor for name, tensor in reference.tensors.items()} if reference else {}
        return Golden(msgspec.structs.replace(self.record, reference=reference.record if reference else None), tensors)

    def with_provenance(self, provenance: Provenance | None) -> Golden:
        return Golden(msgspec.structs.replace(self.record, provenance=provenance), self.tensors)


def require_known_format(version: object, source: str) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise StoreError(f"{source} has format {version}, and this gm reads up to {FORMAT}. Upgrade gm-goldens.")


def tensor_name(path: str, field: str) -> str:
    """The name of an output's tensor in the file."""
    return f"out/{path}#{field}" if field else f"out/{path}"

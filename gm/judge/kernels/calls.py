"""Judging one call of a kernel: its results as it returns, and its gradients at the end of each backward pass."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gm.environment.detect import CPU
from gm.environment.flags import Flags
from gm.judge.faults import Evidence, KernelFault
from gm.judge.kernels.findings import Findings
from gm.judge.kernels.formula import Formula, NoFormula, Snapshot, copy_of, has_changed
from gm.judge.kernels.overwrites import Overwrites, shares_memory
from gm.judge.kernels.readings import Readings
from gm.limits import FLOAT32_UNIT, TF32_UNIT
from gm.run.blame import Unavailable
from gm.run.dispatch import unobserved
from gm.run.kernels.arguments import Part, results_in
from gm.run.kernels.gradients import Backward, GradientTap
from gm.run.kernels.nodes import Edges, base_of, running_autograd_node
from gm.run.kernels.routing import KernelCall
from gm.run.steps.progress import Progress
from gm.run.stream import Launch
from gm.schema import RelativeError, Site
from gm.tensors.kinds import (
    SIXTEEN_BITS,
    dtype_name,
    has_memory,
    is_float8,
    is_inexact,
    is_transformed,
    unit_of,
    without_repeats,
)
from gm.tensors.storages import storage_of
from gm.tensors.tree import mapped

_TF32 = 4 * TF32_UNIT  # Triton cuts the bits off, and does not round: twice as much, and one way for both factors


class Judge:
    """Of one pass. After a fault, calls are only made."""

    def __init__(self, progress: Callable[[], Progress], *, of_regions: bool = False, shows: KernelFault | None = None):
        """`shows` is a fault of an earlier pass, whose tensors are wanted."""
        self.findings, self.overwrites, self.progress = Findings(are_regions=of_regions), Overwrites(), progress
        self.calls = Counter[str]()
        self.shows, self.evidence = shows, list[Evidence]()

    def judged(self, call: KernelCall, proceed: Launch) -> Any:
        number = self.calls[call.kernel.name]
        self.calls[call.kernel.name] += 1
        return proceed(call) if self.findings.fault else _Call(self, call, number).make(call, proceed)

    def note(self, fault: KernelFault | None) -> None:
        self.findings.fault = self.findings.fault or fault


class _Call:
    """It lives as long as the call's graph, and so must hold nothing that leads there."""

    def __init__(self, judge: Judge, call: KernelCall, number: int) -> None:
        self._judge, self._number, self._aside, self._name = judge, number, call.aside, call.kernel.name
        self._site = judge.progress().site(call.module)
        if running_autograd_node() is not None:  # a backward pass launches it
            self._site = self._backward_site()
        with self._aside():
            self._snapshot = Snapshot(call)
        self._unit, self._leaves = FLOAT32_UNIT, dict[str, Tensor]()

    def make(self, call: KernelCall, proceed: Launch) -> Any:
        """A cast that autocast keeps would lead a weight's gradient through another call's nodes."""
        arguments = call.tensors()
        torch.clear_autocast_cache()
        edges = Edges(arguments)
        result = proceed(call)
        torch.clear_autocast_cache()
        with self._aside():
            try:
                return self._forward(call, arguments, edges, result)
            except Unavailable as error:
                self._judge.findings.obstacle = self._judge.findings.obstacle or str(error)
                return result

    def _forward(self, call: KernelCall, arguments: dict[str, Tensor], edges: Edges, result: Any) -> Any:
        formula, leaves = Formula(self._snapshot), results_in(result)
        results = {part: leaf for part, leaf in leaves.items() if isinstance(leaf, Tensor)}
        if any(map(is_transformed, arguments.values())) or not all(map(has_memory, results.values())):
            raise Unavailable(f"{self._name} gives tensors whose values gm cannot read, as under vmap")
        _require_alike(self._name, leaves, formula.plain.values, self._snapshot.autocast)
        self._unit = _unit_of([*arguments.values(), *results.values()], self._snapshot)
        written = {part: arguments[part.name] for part in formula.plain.values if part.role == "argument"}
        counts = {
            p: torch.tensor(x, dtype=torch.float64, device=CPU)
            for p, x in leaves.items()
            if isinstance(x, numbers.Real)
        }
        with torch.no_grad():
            self._read(formula, self._site, {p: t for p, t in (results | written | counts).items() if has_memory(t)})
        self._show_write(None)
        spoilt = self._spoilt(call, arguments, list(results.values()), list(written.values()))
        anchor = torch.zeros((), device=CPU, requires_grad=True)
        needing = formula.plain.differentiable
        handed = {id(t): _as_handed(t, arguments, spoilt, anchor, p in needing) for p, t in results.items()}
        if not torch.is_grad_enabled():
            return mapped(lambda leaf: handed.get(id(leaf), leaf), result)
        rewritten = edges.rewritten()
        for part, tensor in written.items():
            is_unknown = part in needing and part.name not in rewritten and call.kernel.parameters is None
            if is_unknown and not (tensor.is_leaf and tensor.requires_grad):
                tensor.add_(anchor)  # autograd has missed the write, so the gradient passes the kernel by
        tap = GradientTap(edges, arguments, {p: handed[id(t)] for p, t in results.items()}, self._backward, anchor)
        self._leaves = tap.leaves
        if not self._judge.findings.are_regions:
            self._watch_writes(call.nodes, {name: each.detach() for name, each in arguments.items()})
        return mapped(lambda leaf: handed.get(id(leaf), leaf), result)

    def _spoilt(
        self, call: KernelCall, arguments: Mapping[str, Tensor], results: list[Tensor], written: list[Tensor]
    ) -> list[Tensor]:
        """The arguments that only the kernel has changed. It may keep a result there, or what its backward needs."""
        found = []
        for name in self._snapshot.changed_in(arguments):
            tensor, before, part = arguments[name], self._snapshot.tensors[name], Part("argument", name)
            if before.shape != tensor.shape or any(_overlap(tensor, each) for each in written):
                continue
            saved = (each for node in call.nodes for each in getattr(node, "saved_tensors", ()) if each is not None)
            was_blank = is_inexact(before) and not is_float8(before) and bool(before.isnan().all())
            if not (was_blank or shares_memory(tensor, results) or shares_memory(tensor, saved)):
                self._fault("overwrite", self._site, part)
            self._mark(tensor, before, self._site, part)
            found.append(tensor)
        return found

    def _watch_writes(self, nodes: list[Any], arguments: dict[str, Tensor]) -> None:
        """A backward pass in Python may write into its upstream gradient, or into what it has saved."""
        watched: list[tuple[Part, Tensor, Tensor]] = []

        def before(upstream: tuple[Tensor | None, ...]) -> None:
            own = {Part("upstream", str(at) * (len(upstream) > 1)): each for at, each in enumerate(upstream)}
            with self._aside(), unobserved():
                self._judge.note(self._judge.overwrites.read_in(each for each in upstream if each is not None))
                given = (own | {Part("argument", name): each for name, each in arguments.items()}).items()
                watched[:] = [(part, t.detach(), copy_of(t)) for part, t in given if t is not None and has_memory(t)]

        def after(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
            with self._aside():
                changed = [(part, tensor, old) for part, tensor, old in watched if has_changed(old, tensor)]
                watched.clear()
                for part, tensor, old in changed:
                    self._mark(tensor, old, self._backward_site(), part)
                marked = self._judge.overwrites.read_in
                return tuple(g.clone() if g is not None and marked([g]) else g for g in gradients)

        for node in (each for each in nodes if isinstance(each, torch.autograd.function.BackwardCFunction)):
            node.register_prehook(before)
            node.register_hook(after)

    def _backward(self, found: Backward) -> None:
        """A GradScaler relies on overflows, and they come at other places in a kernel than in its formula."""
        with self._aside():
            zeros = {
                name: torch.zeros_like(self._snapshot.tensors[name]) for name in found.absent - self._leaves.keys()
            }
            zeros |= {name: torch.zeros_like(self._leaves[name]) for name in found.absent & self._leaves.keys()}
            real = {Part("gradient", name): each for name, each in sorted((found.gradients | zeros).items())}
            may_overflow = [*found.upstream.values(), *(real.values() if self._judge.progress().is_scaled else ())]
            self._show_write(found.upstream)
            if self._judge.findings.fault or not all(bool(each.isfinite().all()) for each in may_overflow):
                return
            try:
                if not all(map(has_memory, real.values())):
                    raise Unavailable(f"{self._name} gives gradients whose values gm cannot read")
                with torch.no_grad():
                    formula = Formula(self._snapshot, found.upstream, self._leaves)
                    self._read(formula, self._backward_site(), real, found.upstream)
            except Unavailable as error:
                self._judge.findings.obstacle = self._judge.findings.obstacle or str(error)

    def _read(
        self, formula: Formula, site: Site, real: Mapping[Part, Tensor], upstream: Mapping[Part, Tensor] | None = None
    ) -> None:
        judge, readings = self._judge, Readings(formula, self._unit)
        for reading in readings.of(real):
            judge.findings.may_tip |= formula.takes_decisions
            judge.findings.readings.append((self._name, site, self._number, reading))
            gain, most = (RelativeError(each, each) for each in (reading.gain.size, reading.most_gain))
            is_gain = gain.over(most) > 1 and reading.gain.size > reading.gain.rest
            if reading.error.over(reading.limit) > 1 and not is_gain:
                self._fault("error", site, reading.part, reading.error, reading.limit)
            elif gain.over(most) > 1:
                self._fault("gain", site, reading.part, gain, most)
            elif reading.line:
                sizes = (RelativeError(each, each) for each in reading.line[1:])
                judge.note(replace(self._about("gain", site, reading.part, *sizes), line=reading.line[0]))
            if self._is_shown(reading.part):
                judge.evidence.append(self._evidence(upstream, readings.expected(reading.part, real[reading.part])))

    def _show_write(self, upstream: Mapping[Part, Tensor] | None) -> None:
        fault = self._judge.shows
        if fault and fault.kind in ("overwrite", "read") and fault.site.is_backward == bool(upstream):
            self._judge.evidence += [self._evidence(upstream, None)] * self._is_shown(fault.part)

    def _is_shown(self, part: Part) -> bool:
        fault = self._judge.shows
        return fault is not None and (fault.operator, fault.number, fault.part) == (self._name, self._number, part)

    def _evidence(self, upstream: Mapping[Part, Tensor] | None, expected: Tensor | None) -> Evidence:
        snapshot = self._snapshot
        return Evidence(snapshot.tensors, snapshot.wanted, snapshot.autocast, dict(upstream or {}), expected)

    def _fault(self, kind: Any, site: Site, part: Part, *sizes: RelativeError) -> None:
        self._judge.note(self._about(kind, site, part, *sizes))

    def _mark(self, tensor: Tensor, before: Tensor, site: Site, part: Part) -> None:
        self._judge.overwrites.mark(tensor.detach(), before, self._about("read", site, part))

    def _about(self, kind: Any, site: Site, part: Part, *sizes: RelativeError) -> KernelFault:
        fault = KernelFault(kind, self._name, site, part, *sizes)  # type: ignore[arg-type]
        return replace(fault, number=self._number, is_region=self._judge.findings.are_regions)

    def _backward_site(self) -> Site:
        return Site(step=self._site.step, phase="backward", module=self._site.module)


def _as_handed(
    result: Tensor, arguments: Mapping[str, Tensor], spoilt: list[Tensor], anchor: Tensor, is_differentiable: bool
) -> Tensor:
    """What the model goes on with: the result itself, unless that would hide from gm what happens to it."""
    if is_differentiable and not result.requires_grad and not any(result is each for each in arguments.values()):
        return result + anchor  # so that a gradient which the kernel drops arrives somewhere
    is_own_view = base_of(result).grad_fn is not None and result._base is not None  # a write would skip its node
    is_own_view = is_own_view and not shares_memory(result, arguments.values())
    return result.clone() if is_own_view or shares_memory(result, spoilt) else result


def _overlap(first: Tensor, second: Tensor) -> bool:
    if not shares_memory(first, [second]) or first.element_size() != second.element_size():
        return False
    marks = torch.zeros(storage_of(first).nbytes() // first.element_size(), dtype=torch.bool, device=first.device)
    own, other = (marks.as_strided(each.shape, each.stride(), each.storage_offset()) for each in (first, second))
    without_repeats(own).fill_(True)
    return bool(other.any())


def _unit_of(tensors: list[Tensor], snapshot: Snapshot) -> float:
    """Tensor cores add float8 products up in about 14 bits."""
    dtypes = {torch.bfloat16 if is_float8(each) else each.dtype for each in tensors} | {snapshot.autocast}
    products = {"high": _TF32, "medium": unit_of(torch.bfloat16)}.get(Flags.current(snapshot.device).matmul, 0.0)
    return max([FLOAT32_UNIT, products, *(unit_of(each) for each in SIXTEEN_BITS if each in dtypes)])


def _require_alike(
    name: str, real: Mapping[Part, Any], plain: Mapping[Part, Any], autocast: torch.dtype | None
) -> None:
    """Or the model would compute something else wherever the formula runs in the kernel's place."""
    own = {part.name: _described(leaf) for part, leaf in real.items()}
    theirs = {part.name: _described(leaf) for part, leaf in plain.items() if part.role == "result"}
    if own != theirs:
        first, second = (", ".join(f"{k}: " * bool(k) + v for k, v in each.items()) for each in (own, theirs))
        raise NoFormula(
            f"{name} gives {first or 'nothing'}, and its formula gives {second or 'nothing'}. Make the formula return "
            "the same shapes and dtypes, in the same order."
            + " It runs under autocast, as the model does."
            * bool(autocast)
        )


def _described(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{dtype_name(leaf)}{list(leaf.shape)}"
    return "a number" if isinstance(leaf, numbers.Real) else "None" if leaf is None else type(leaf).__name__

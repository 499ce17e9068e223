"""Each step's own rounding error, measured in one real run.

A tensor's residue is measured and forgotten wherever a module is entered or left, and after each backward pass, so that
no drift gets into it. So it is when a later step reads the tensor. Only what the updates write keeps its residue from
step to step: there the real gradients drive an exact optimizer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from gm.judge.errors import FEW, is_judged
from gm.judge.modules import OUTSIDE
from gm.judge.operator_limits import FILTER, winograd_limit
from gm.judge.optimizers import FUSED_SHARE
from gm.judge.residues import Residue, Residues
from gm.judge.tape import judged_in, starts_anew
from gm.result import UNBOUNDED
from gm.run.decisions import is_a_guard, kind_of
from gm.run.formulas.optimizers import is_fused_step
from gm.run.gathering import shard_of
from gm.run.kernels.routing import KernelCall
from gm.run.operators import Call
from gm.run.steps.progress import Follower
from gm.run.stream import Crossing, Launch, Proceed
from gm.run.trace.prints import size_of
from gm.schema import Site
from gm.tensors.fingerprint import fingerprint
from gm.tensors.kinds import SIXTEEN_BITS, dtype_name, unit_of

_CARRIED = -1  # the epoch of what an update has written. That of all else is its step
SKIPPED = "(skipped steps)"  # the name of a gap that counts the steps whose gradients overflow under a GradScaler
_FAINT = 0.1  # of a weight's RMS: smaller elements have come from larger ones, and kept their errors
_UPDATE_SHARE = 1e-5  # of a weight's change: 160 roundings of float32, for an optimizer's chain of operators


@dataclass(frozen=True)
class Gap:
    """How far the real run is from its exact result at one site, as a share of the tensor's size."""

    site: Site
    share: float
    unit: float = 0.0  # of the tensor's own rounding, if that has 16 bits. The share is then its worst element's


@dataclass(slots=True)
class _Trajectory:
    """What a weight has been through."""

    last: Tensor  # its fingerprint
    largest: float  # of its norms
    length: float = 0.0  # the sum of its updates' norms


class Shadow(Follower):
    def __init__(self) -> None:
        self.gaps: list[Gap] = []  # in the order of the run
        self._residues = Residues()
        self._pending: list[tuple[Site, Tensor]] = []  # fetched once in a step
        self._highest: dict[tuple[str, str], float] = {}
        self._trajectories: dict[str, _Trajectory] = {}
        self._largest_gradient, self._update_share, self._skipped = 0.0, _UPDATE_SHARE, 0
        self._named: set[int] = set()  # the residues of the weights, by identity

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if call.operator.kind == "view":
            return proceed(call)
        if is_fused_step(call.operator):
            self._update_share = FUSED_SHARE
        if self.progress.phase == "forward" and (
            starts_anew(call.operator) or (kind_of(call) and not is_a_guard(call))
        ):
            self._measure(call.module, list(filter(is_judged, call.tensors())))
        for tensor in call.tensors() if self.progress.phase == "forward" else ():
            self._measure_left_over(call.module, tensor)
        for tensor in call.tensors() if self.progress.phase == "update" else ():
            self._measure_state(tensor)
        result = self._residues.follow(call, proceed, self._epoch, self.progress.step)
        if winograd_limit(call):  # the operator check answers for it
            self._residues.forget(result[FILTER])
        return result

    def kernel(self, call: KernelCall, proceed: Launch) -> Any:
        """The kernel check answers for it. It may write where no operator sees, so no residue goes through it."""
        given = [each for each in call.tensors().values() if not isinstance(each, torch.nn.Parameter)]
        with call.aside():
            self._measure(call.module, judged_in(given) if self.progress.phase == "forward" else [])
        self._forget(call.aside, given)
        self._forget(call.aside, result := proceed(call))
        for node in call.nodes:
            node.register_hook(functools.partial(self._forget, call.aside))
        return result

    def module(self, crossing: Crossing, value: Any) -> Any:
        if self.progress.phase == "forward":  # a checkpoint calls its modules again in the backward pass
            tensors = judged_in(value)
            self._measure(crossing.owner, tensors)
            for tensor in tensors:
                self._residues.forget(tensor, self._epoch)
        return value

    def forward_ends(self, value: Any) -> None:
        self._measure(None, judged_in(value))
        for name, tensor in () if self._trajectories else self._weights().items():
            start = fingerprint(tensor).cpu()
            self._trajectories[name] = _Trajectory(start, float(start[0]))

    def backward_ends(self, gradients: Mapping[str, Tensor]) -> None:
        """All of them as one, beside the largest so far: the gradients of a trained model are what is left of sums."""
        judged = _judged(gradients)
        if not judged:
            return
        self._fetch()
        rows = [self._residues.error_and_size(each, self.progress.step).cpu() for each in judged.values()]
        errors, sizes = torch.stack(rows).T / self.progress.scale
        if self.progress.is_scaled:
            self._skipped += not sizes.isfinite().all()
            self._note(Gap(Site.of_gradient(SKIPPED, self.progress.step), self._skipped))
        if not sizes.isfinite().all():  # a GradScaler relies on overflows, as long as it can lower its factor
            share, worst = UNBOUNDED * (self.progress.scale <= 1), int(sizes.isfinite().int().argmin())
        else:
            self._largest_gradient = max(self._largest_gradient, float(sizes.norm()))
            share, worst = float(errors.norm()) / (self._largest_gradient or 1), int(errors.argmax())
        self._note(Gap(Site.of_gradient(list(judged)[worst], self.progress.step), share))

    def step_ends(self, value: Any) -> None:
        self._named.clear()
        updates = []
        for name, tensor in sorted(self._weights().items(), key=lambda item: not item[1].requires_grad):
            residue = self._residues.get(tensor, _CARRIED)
            if residue is None and tensor.requires_grad:
                residue = self._residues.get(tensor, self.progress.step)
            if residue is not None:
                self._named.add(id(residue))
                updates.append(self._update_gap(name, tensor, residue))
        for tensor in judged_in(value):
            self._measure_state(tensor, is_result=True)
        self._fetch(updates)

    def run_ends(self) -> None:
        """The weights may have been rounded since."""
        known = len(self.gaps)
        self.step_ends(None)
        last = (replace(gap.site, step=self.progress.step - 1) for gap in self.gaps[known:])
        self.gaps[known:] = [Gap(site, gap.share, gap.unit) for site, gap in zip(last, self.gaps[known:], strict=True)]

    def _forget(self, aside: Callable[[], Any], value: Any, *_: Any) -> None:
        with aside():
            for tensor in judged_in(value):
                self._residues.forget(tensor)

    def _measure_left_over(self, module: str | None, tensor: Tensor) -> None:
        """What an earlier step has rounded since it last crossed a module's boundary, as when it stores a cache."""
        residue = self._residues.get(tensor) if is_judged(tensor) and tensor.numel() >= FEW else None
        if residue and residue.epoch not in (_CARRIED, self.progress.step):
            site = Site(step=self.progress.step, module=module, role="output")
            self._pending.append((site, self._residues.error_and_size(tensor, residue.epoch)))
            self._residues.forget(tensor)

    def _measure_state(self, tensor: Tensor, *, is_result: bool = False) -> None:
        """What an update has left for a later step, or yields, and gm has no name for: moments, averages and sums."""
        residue = self._residues.get(tensor, _CARRIED) if is_judged(tensor) else None
        if residue is None or id(residue) in self._named or not (is_result or residue.step < self.progress.step):
            return
        error, size = self._residues.error_and_size(tensor, _CARRIED)
        residue.step = self.progress.step
        residue.largest = size if residue.largest is None else torch.maximum(size, residue.largest.to(size.device))
        explained = (residue.depth * unit_of(torch.float32) + self._update_share) * residue.largest
        site = Site(step=self.progress.step, phase="update", name=f"(state in {dtype_name(tensor)})")
        self._pending.append((site, torch.stack([(error - explained).clamp(min=0), residue.largest])))

    def _update_gap(self, name: str, tensor: Tensor, residue: Residue) -> Gap:
        """Beyond what float32 explains, which grows with each write and with the way that the weight has come."""
        now = fingerprint(tensor).cpu()
        way = self._trajectories.setdefault(name, _Trajectory(now, float(now[0])))
        error, size = self._residues.error_and_size(tensor, residue.epoch).tolist()
        way.length += float(size_of(now[1:] - way.last[1:]))
        way.last, way.largest = now, max(way.largest, size)  # a small weight may pass through zero
        excess = error - residue.depth * unit_of(torch.float32) * way.largest - self._update_share * way.length
        site = Site(step=self.progress.step, phase="update", role="update", name=name)
        if tensor.dtype not in SIXTEEN_BITS:
            return Gap(site, excess / way.largest if excess > 0 else 0.0)
        faint = max(_FAINT * way.largest / tensor.numel() ** 0.5, torch.finfo(tensor.dtype).tiny)
        worst = (residue.of(tensor).abs() / tensor.detach().float().abs().clamp(min=faint)).max()
        return Gap(site, float(worst), unit_of(tensor.dtype))

    @property
    def _epoch(self) -> int:
        return _CARRIED if self.progress.phase == "update" else self.progress.step

    def _weights(self) -> dict[str, Tensor]:
        return _judged(self.progress.weights.compared() if self.progress.weights else {})

    def _measure(self, module: str | None, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.numel() >= FEW and self._residues.get(tensor, self.progress.step):
                site = Site(step=self.progress.step, module=module, role="output")
                self._pending.append((site, self._residues.error_and_size(tensor, self.progress.step)))

    def _fetch(self, updates: Sequence[Gap] = ()) -> None:
        """Those that have names come before the state that has none."""
        device = self._pending[0][1].device if self._pending else None
        rows = torch.stack([row.to(device) for _, row in self._pending]).tolist() if self._pending else []
        shares = (error / size if 0 < size < math.inf else 0.0 for error, size in rows)
        found = [Gap(site, share) for (site, _), share in zip(self._pending, shares, strict=True)]
        for gap in sorted([*updates, *found], key=lambda each: each.site.phase == "update"):
            self._note(gap)
        self._pending.clear()

    def _note(self, gap: Gap) -> None:
        """Only a gap above all earlier ones of its kind can be the first that is over a limit."""
        key = gap.site.phase, owner_of(gap.site)
        if gap.share > self._highest.get(key, -1.0):
            self._highest[key] = gap.share
            self.gaps.append(gap)


def _judged(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    shards = ((name, shard_of(each)) for name, each in named.items())
    return {name: each for name, each in shards if is_judged(each) and not each.is_complex()}


def owner_of(site: Site) -> str:
    """What has one limit in a phase: a module or a weight. All gradients share one."""
    if site.phase == "backward" and site.name != SKIPPED:
        return ""
    return site.name or (OUTSIDE if site.module is None else site.module)

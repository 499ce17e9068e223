"""Each step's own rounding error, measured in one real run.

Beside each tensor, the shadow keeps what its operators' exact results would add to it. That is measured and forgotten
wherever a module is entered or left, and after each backward pass, so that no drift gets into it. Only what the updates
write keeps its error from step to step: there the real gradients drive an exact optimizer.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gm.judge.errors import FEW, is_judged, unit_of
from gm.judge.modules import OUTSIDE, judged_in, starts_anew
from gm.judge.operators import exact_results, has_one_right_result
from gm.judge.optimizers import FUSED_SHARE
from gm.result import UNBOUNDED
from gm.run.decisions import kind_of
from gm.run.formulas.defaults import with_own_defaults
from gm.run.formulas.optimizers import is_fused_step
from gm.run.operators import Call
from gm.run.steps.prints import size_of
from gm.run.steps.progress import Follower
from gm.run.stream import Crossing, Proceed
from gm.schema import Site
from gm.tensors.fingerprint import fingerprint
from gm.tensors.kinds import SIXTEEN_BITS, dtype_name, has_memory, is_narrow, widened, without_repeats
from gm.tensors.storages import ByStorage, storage_of

_CARRIED = -1  # in place of a step, for what an update has written
SKIPPED = "(skipped steps)"  # the name of a gap that counts the steps whose gradients overflow under a GradScaler
_FAINT = 0.1  # of a weight's RMS: smaller elements have come from larger ones, and kept their errors
_UPDATE_SHARE = 1e-5  # of a weight's change: torch's unfused optimizers stay below 1e-6


@dataclass(frozen=True)
class Gap:
    """How far the real run is from its exact result at one site, as a share of the tensor's size."""

    site: Site
    share: float
    unit: float = 0.0  # of the tensor's own rounding, if that has 16 bits. The share is then its worst element's


@dataclass(slots=True)
class _Residue:
    values: Tensor  # mirrors a storage, element by element
    dtype: torch.dtype  # of that storage
    step: int
    depth: int  # how many operators in a row it has come through
    seen_in: int = 0  # the step that has last written or measured it
    largest: Tensor | None = None  # the norm of the state that it has come from


@dataclass(slots=True)
class _Trajectory:
    """What a weight has been through."""

    last: Tensor  # its fingerprint
    largest: float  # of its norms
    length: float = 0.0  # the sum of its updates' norms


class Shadow(Follower):
    def __init__(self) -> None:
        self.gaps: list[Gap] = []  # in the order of the run
        self._residues = ByStorage[_Residue]()
        self._pending: list[tuple[Site, Tensor]] = []  # fetched once in a step
        self._highest: dict[tuple[str, str], float] = {}
        self._trajectories: dict[str, _Trajectory] = {}
        self._largest_gradient, self._update_share, self._skipped = 0.0, _UPDATE_SHARE, 0
        self._named: set[int] = set()  # the residues of the weights, by identity

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if call.operator.kind == "view":
            return proceed(call)
        if is_fused_step(call):
            self._update_share = FUSED_SHARE
        kind, given = kind_of(call), call.tensors()
        if self.progress.phase == "forward" and (kind or starts_anew(call)):
            self._measure(call.module, list(filter(is_judged, given)))
        has_exact = call.operator.kind not in ("blank", "random") and kind in (None, "gate") and not starts_anew(call)
        followed = given[:1] if kind == "gate" else given  # a gate takes the real decision
        found = {id(each): own for each in followed if (own := self._residue_of(each, self._step))}
        for tensor in (each for each in given if id(each) in found):
            self._measure_state(tensor, found[id(tensor)])
        can_differ = found or call.operator.kind != "lookup"
        exact = []
        if has_exact and can_differ and has_one_right_result(call) and _is_followed(given):
            wide = {
                id(each): widened(each) + widened(_viewed(each, found[id(each)])) for each in given if id(each) in found
            }
            exact = exact_results(with_own_defaults(call).map(lambda value: wide.get(id(value), value)))
        result = proceed(call)
        depth = 1 + max((each.depth for each in found.values()), default=0)
        for at, real in enumerate(call.results_of(result)):
            if is_judged(real) and is_narrow(real) and not real.is_complex():
                is_paired = at < len(exact) and exact[at].shape == real.shape and not exact[at].is_complex()
                before = (found[id(each)].largest for each in given if id(each) in found and each.shape == real.shape)
                largest = next((each for each in before if each is not None), None)
                self._keep(real, exact[at], depth, largest) if is_paired else self._forget(real)
        return result

    def module(self, crossing: Crossing, value: Any) -> Any:
        if self.progress.phase == "forward":  # a checkpoint calls its modules again in the backward pass
            tensors = judged_in(value)
            self._measure(crossing.name if crossing.leaving else crossing.caller, tensors)
            for tensor in (each for each in tensors if self._residue_of(each, self._step)):
                self._forget(tensor)
        return value

    def forward_ends(self, value: Any) -> None:
        self._measure(None, judged_in(value))
        for name, tensor in () if self._trajectories else self._weights().items():
            start = fingerprint(tensor).cpu()
            self._trajectories[name] = _Trajectory(start, float(start[0]))

    def backward_ends(self, gradients: Mapping[str, Tensor]) -> None:
        """All of them as one, beside the largest so far: the gradients of a trained model are what is left of sums."""
        judged = {name: each for name, each in gradients.items() if is_judged(each) and not each.is_complex()}
        if not judged:
            return
        self._fetch()
        rows = [self._error_and_size(each, self.progress.step).cpu() for each in judged.values()]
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
            residue = self._residue_of(tensor, _CARRIED)
            if residue is None and tensor.requires_grad:
                residue = self._residue_of(tensor, self.progress.step)
            if residue is not None:
                self._named.add(id(residue))
                updates.append(self._update_gap(name, tensor, residue))
        for tensor in judged_in(value):
            if residue := self._residue_of(tensor, _CARRIED):
                self._measure_state(tensor, residue, is_result=True)
        self._fetch(updates)

    def _measure_state(self, tensor: Tensor, residue: _Residue, *, is_result: bool = False) -> None:
        """What an update has left for a later step, or yields, and gm has no name for: moments, averages and sums."""
        is_due = is_result or residue.seen_in < self.progress.step
        if residue.step != _CARRIED or not is_due or id(residue) in self._named or not is_judged(tensor):
            return
        error, size = self._error_and_size(tensor, _CARRIED)
        residue.seen_in = self.progress.step
        residue.largest = size if residue.largest is None else torch.maximum(size, residue.largest.to(size.device))
        explained = (residue.depth * unit_of(torch.float32) + self._update_share) * residue.largest
        site = Site(step=self.progress.step, phase="update", name=f"(state in {dtype_name(tensor)})")
        self._pending.append((site, torch.stack([(error - explained).clamp(min=0), residue.largest])))

    def _update_gap(self, name: str, tensor: Tensor, residue: _Residue) -> Gap:
        """Beyond what float32 explains, which grows with each write and with the way that the weight has come."""
        now = fingerprint(tensor).cpu()
        way = self._trajectories.setdefault(name, _Trajectory(now, float(now[0])))
        error, size = self._error_and_size(tensor, residue.step).tolist()
        way.length += float(size_of(now[1:] - way.last[1:]))
        way.last, way.largest = now, max(way.largest, size)  # a small weight may pass through zero
        excess = error - residue.depth * unit_of(torch.float32) * way.largest - self._update_share * way.length
        site = Site(step=self.progress.step, phase="update", role="update", name=name)
        if tensor.dtype not in SIXTEEN_BITS:
            return Gap(site, excess / way.largest if excess > 0 else 0.0)
        faint = max(_FAINT * way.largest / tensor.numel() ** 0.5, torch.finfo(tensor.dtype).tiny)
        worst = (_viewed(tensor, residue).abs() / tensor.detach().float().abs().clamp(min=faint)).max()
        return Gap(site, float(worst), unit_of(tensor.dtype))

    @property
    def _step(self) -> int:
        return _CARRIED if self.progress.phase == "update" else self.progress.step

    def _weights(self) -> dict[str, Tensor]:
        named = self.progress.weights.compared() if self.progress.weights else {}
        return {name: each for name, each in named.items() if is_judged(each) and not each.is_complex()}

    def _residue_of(self, tensor: Tensor, step: int | None = None) -> _Residue | None:
        found = self._residues.get(tensor) if is_narrow(tensor) and has_memory(tensor) else None
        if found is None or found.dtype != tensor.dtype or step not in (None, found.step):
            return None
        return found if len(found.values) * tensor.element_size() == storage_of(tensor).nbytes() else None

    def _keep(self, real: Tensor, exact: Tensor, depth: int, largest: Tensor | None) -> None:
        residue = self._residue_of(real, self._step)
        if residue is None:
            count = storage_of(real).nbytes() // real.element_size()
            with torch.inference_mode(False):
                values = torch.zeros(count, dtype=torch.float32, device=real.device)
            residue = _Residue(values, real.dtype, self._step, depth)
            self._residues.set(real, residue, 4 * count)
        residue.depth, residue.seen_in, residue.largest = max(depth, residue.depth), self.progress.step, largest
        difference = (widened(exact) - widened(real).to(exact.device)).float().nan_to_num_(0, 0, 0)
        if all(stride or extent == 1 for stride, extent in zip(real.stride(), real.shape, strict=True)):
            _viewed(real, residue).copy_(difference)

    def _forget(self, tensor: Tensor) -> None:
        if residue := self._residue_of(tensor):
            without_repeats(_viewed(tensor, residue)).zero_()

    def _error_and_size(self, tensor: Tensor, step: int) -> Tensor:
        real, residue = widened(tensor.detach()), self._residue_of(tensor, step)
        error = widened(_viewed(tensor, residue)) if residue else real.new_zeros(())
        return torch.stack([torch.linalg.vector_norm(error), torch.linalg.vector_norm(real + error)])

    def _measure(self, module: str | None, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.numel() >= FEW and self._residue_of(tensor, self.progress.step):
                site = Site(step=self.progress.step, module=module, role="output")
                self._pending.append((site, self._error_and_size(tensor, self.progress.step)))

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


def owner_of(site: Site) -> str:
    """What has one limit in a phase: a module or a weight. All gradients share one."""
    return (
        ""
        if site.phase == "backward" and site.name != SKIPPED
        else site.name or (OUTSIDE if site.module is None else site.module)
    )


def _is_followed(given: list[Tensor]) -> bool:
    return any(map(is_narrow, given)) and all(map(has_memory, given))


def _viewed(tensor: Tensor, residue: _Residue) -> Tensor:
    return residue.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

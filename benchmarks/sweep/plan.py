"""Where each change goes in an architecture, and how far it moves the float64 output. gm has no part in this."""

from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec
from torch import Tensor

from . import branches, fp8
from .architecture import Specimen
from .change import Change, Site, sites_of
from .faults import FAULTS
from .kernels import KERNELS
from .refactors import REFACTORS
from .rows import FP8, Kind, Row, brief

CHANGES = {change.name: change for change in (*FAULTS, *REFACTORS, *KERNELS, *branches.BRANCHES, *fp8.FP8_FAULTS)}
_EQUAL = 1e-5  # `.double()` keeps a model's own casts to float32, which move equal code by up to 1e-6
_TRIES = 3  # modules, from the middle outwards: an attribute that looks right may be one that no code reads


class Placement(msgspec.Struct, frozen=True):
    module: str
    size: float  # the RMS of the change of the float64 output, as a share of that output's RMS


class Plan(msgspec.Struct):
    placements: dict[str, Placement] = {}  # by the change's name
    fp8_sizes: dict[str, float] = {}  # of the ordinary faults, which rounding to FP8 may erase or magnify
    left_out: dict[str, str] = {}  # changes that seemed to fit, with the reason why they do not
    recordings: dict[str, Row] = {}  # by case
    skipped: str | None = None  # why the architecture cannot be built or run

    def size_of(self, change: Change, setting: str) -> float | None:
        """None if the change was not measured at that setting."""
        if setting == FP8 and change.kind == "fault":
            return self.fp8_sizes.get(change.name)
        return self.placements[change.name].size

    @classmethod
    def read(cls, folder: Path, name: str) -> "Plan | None":
        path = _path_of(folder, name)
        return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else None

    def write(self, folder: Path, name: str) -> None:
        _path_of(folder, name).parent.mkdir(exist_ok=True)
        _path_of(folder, name).write_bytes(msgspec.json.format(msgspec.json.encode(self)))


def _path_of(folder: Path, name: str) -> Path:
    return folder / "plans" / f"{name}.json"


def extend_plan(plan: Plan, specimen: Specimen, kinds: Collection[Kind], settings: Collection[str]) -> None:
    """Places the changes of those kinds that run at one of those settings, in place of any that the plan has."""
    changes = [change for change in CHANGES.values() if change.kind in kinds and {*change.settings} & {*settings}]
    for change in changes:
        for table in (plan.placements, plan.left_out):
            table.pop(change.name, None)
    exact, sites = specimen.copy().run_in_float64(), sites_of(specimen)
    for change in changes:
        if change in FAULTS or change in REFACTORS:
            _place(plan, change, sites, specimen, exact)
    if narrow := [change for change in changes if change in KERNELS or change.kind == "branch"]:
        _place_at_16_bits(plan, narrow, specimen, exact)
    if FP8 in settings and (quantised := [change for change in changes if FP8 in change.settings]):
        _place_in_fp8(plan, quantised, fp8.quantised(specimen))


def _place_at_16_bits(plan: Plan, changes: Sequence[Change], specimen: Specimen, exact: Tensor) -> None:
    try:
        sites = sites_of(specimen.with_16_bit_weights())
    except Exception as error:
        plan.left_out["16 bits"] = brief(error)
        return
    tried: dict[object, str] = {}
    for change in changes:  # kernels that fit the same modules are the same code in float64
        if change.kind == "branch" or (first := tried.setdefault(change.fits, change.name)) == change.name:
            _place(plan, change, sites, specimen, exact)
        elif first in plan.placements:
            plan.placements[change.name] = plan.placements[first]


def _place_in_fp8(plan: Plan, changes: Sequence[Change], specimen: Specimen) -> None:
    try:
        exact, sites = specimen.copy().run_in_float64(), sites_of(specimen)
    except Exception as error:
        plan.left_out[FP8] = brief(error)
        return
    for change in changes:
        if change.kind == "fp8":
            _place(plan, change, sites, specimen, exact)
        elif placement := plan.placements.get(change.name):
            try:
                plan.fp8_sizes[change.name] = _size(change, placement.module, specimen, exact)
            except Exception as error:
                plan.left_out[f"{change.name} in {FP8}"] = brief(error)


def _place(plan: Plan, change: Change, sites: Sequence[Site], specimen: Specimen, exact: Tensor) -> None:
    names, reason = [site.name for site in sites if change.fits(site)], None
    for number in sorted(range(len(names)), key=lambda number: abs(number - len(names) // 2))[:_TRIES]:
        try:
            size = _size(change, names[number], specimen, exact)
        except Exception as error:
            reason = brief(error)
            continue
        if size < _EQUAL if change.kind in ("refactor", "kernel") else size > 1e-12:
            plan.placements[change.name] = Placement(names[number], size)
            return
        reason = f"it moves the float64 output by {size:.1e}"
    if reason:
        plan.left_out[change.name] = reason


def _size(change: Change, module: str, specimen: Specimen, exact: Tensor) -> float:
    changed = specimen.copy()
    change.plant(changed, module)
    if change.kind == "branch":
        branches.force(changed, module)
    return float((changed.run_in_float64() - exact).norm() / exact.norm())

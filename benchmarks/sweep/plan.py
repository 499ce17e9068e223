"""Where each change goes in an architecture, and how far it moves the float64 output. gm has no part in this."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from torch import Tensor

from .architecture import Specimen
from .change import Change, Site, sites_of
from .faults import FAULTS
from .kernels import KERNELS
from .refactors import REFACTORS
from .rows import Row, brief

CHANGES = {change.name: change for change in (*FAULTS, *REFACTORS, *KERNELS)}
_EQUAL = 1e-5  # `.double()` keeps a model's own casts to float32, which move equal code by up to 1e-6
_TRIES = 3  # modules, from the middle outwards: an attribute that looks right may be one that no code reads


class Placement(msgspec.Struct, frozen=True):
    module: str
    size: float  # the RMS of the change of the float64 output, as a share of that output's RMS


class Plan(msgspec.Struct):
    placements: dict[str, Placement] = {}  # by the change's name
    left_out: dict[str, str] = {}  # changes that seemed to fit, with the reason why they do not
    recordings: dict[str, Row] = {}  # by case
    skipped: str | None = None  # why the architecture cannot be built or run

    @classmethod
    def read(cls, folder: Path, name: str) -> "Plan | None":
        path = _path_of(folder, name)
        return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else None

    def write(self, folder: Path, name: str) -> None:
        _path_of(folder, name).parent.mkdir(exist_ok=True)
        _path_of(folder, name).write_bytes(msgspec.json.format(msgspec.json.encode(self)))


def _path_of(folder: Path, name: str) -> Path:
    return folder / "plans" / f"{name}.json"


def make_plan(specimen: Specimen) -> Plan:
    plan, exact, sites = Plan(), specimen.copy().run_in_float64(), sites_of(specimen)
    for change in (*FAULTS, *REFACTORS):
        _place(plan, change, sites, specimen, exact)
    try:
        narrow_sites = sites_of(specimen.with_16_bit_weights())
    except Exception as error:
        plan.left_out["kernels"] = brief(error)
        return plan
    tried: dict[object, str] = {}
    for change in KERNELS:  # those that fit the same modules are the same code in float64
        if (first := tried.setdefault(change.fits, change.name)) == change.name:
            _place(plan, change, narrow_sites, specimen, exact)
        elif first in plan.placements:
            plan.placements[change.name] = plan.placements[first]
    return plan


def _place(plan: Plan, change: Change, sites: Sequence[Site], specimen: Specimen, exact: Tensor) -> None:
    names, reason = [site.name for site in sites if change.fits(site)], None
    for number in sorted(range(len(names)), key=lambda number: abs(number - len(names) // 2))[:_TRIES]:
        try:
            size = _size(change, names[number], specimen, exact)
        except Exception as error:
            reason = brief(error)
            continue
        if size > 1e-12 if change.kind == "fault" else size < _EQUAL:
            plan.placements[change.name] = Placement(names[number], size)
            return
        reason = f"it moves the float64 output by {size:.1e}"
    if reason:
        plan.left_out[change.name] = reason


def _size(change: Change, module: str, specimen: Specimen, exact: Tensor) -> float:
    changed = specimen.copy()
    change.plant(changed, module)
    return float((changed.run_in_float64() - exact).norm() / exact.norm())

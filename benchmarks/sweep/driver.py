"""Recording and checking a built model in this process. No other file of the sweep uses gm's private modules.

Results are the dicts that `--json` prints.
"""

import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from gm.cases.build import built
from gm.cases.declare import Case
from gm.config import Project
from gm.environment.detect import resolve_device, why_unsupported
from gm.names import folder_name
from gm.run.options import Options
from gm.store.format import decode_record, read_header
from gm.store.pending import Pending
from gm.store.store import Store
from gm.variant import Variant
from gm.workflows.accept.apply import settle
from gm.workflows.check.case import check_case
from gm.workflows.check.model import ModelCheck
from gm.workflows.check.path import check_model
from gm.workflows.check.verdict import Subject
from gm.workflows.request import Decision, Policy, Request

from .architecture import Specimen


def set_up(folder: Path) -> None:
    """gm writes DVC's cache itself, so an empty `.dvc` makes a project even where DVC is not installed."""
    (folder / ".dvc").mkdir(parents=True, exist_ok=True)


def supports(device: str, precision: str) -> bool:
    return why_unsupported(resolve_device(device), precision) is None


def record(folder: Path, name: str, specimen: Specimen, declared: Sequence[str], device: str = "cpu") -> dict:
    """`gm regenerate --precision fp32`, in place of any goldens that the case had. On a GPU the case is GPU-only."""
    store, request = Store(Project.at(folder)), Request(Policy(mode="regenerate"), precisions=("fp32",))
    shutil.rmtree(store.project.goldens / folder_name(name), ignore_errors=True)
    case = dataclasses.replace(_case(name, specimen, declared), devices=() if device == "cpu" else (device,))
    checked = check_case(store, case, resolve_device(device), request)
    results = [item.save(Pending(store.project.pending), request.policy) for item in checked]
    return msgspec.to_builtins(settle(store, results, Decision())[0])


def check(
    folder: Path, name: str, specimen: Specimen, declared: Sequence[str], device: str, precisions: Sequence[str]
) -> dict[str, dict]:
    """`gm verify`, by precision, with its diagnosis and without its candidates."""
    subject = Subject.of(Store(Project.at(folder)), name)
    with built(_case(name, specimen, declared), resolve_device(device)) as runner:
        model_check = ModelCheck(subject, runner, Policy(leaves_candidates=False), declared)
        checked = check_model(model_check, [Variant(precision) for precision in precisions])
    return {item.result.precision: msgspec.to_builtins(item.result) for item in checked}


def limits(folder: Path) -> Iterator[tuple[str, str, str, float, float]]:
    """Each bound of each baseline: its case, precision or `reference`, output, `rtol` and `atol`."""
    for path in folder.glob("goldens/*/baseline.safetensors"):
        with path.open("rb") as file:
            record = decode_record(read_header(file), str(path))
        for own, label in ((record, None), (record.reference, "reference")):
            for output in own.outputs if own else ():
                for precision, limit in output.limits.items():
                    for field, bound in limit.bounds.items():
                        name = f"{output.path}#{field}" if field else output.path
                        yield path.parent.name, label or precision, name, bound.rtol, bound.atol


def _case(name: str, specimen: Specimen, declared: Sequence[str]) -> Case:
    return Case(
        name,
        lambda: (specimen.model, specimen.inputs),
        tuple(declared),
        (),
        Options.parse(allow=specimen.allow),
        (__file__, 0),
    )

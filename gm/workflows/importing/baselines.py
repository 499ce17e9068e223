"""Making baselines of expected outputs that gm did not record."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gm.cases.discover import Discovery, discover
from gm.compare.outputs import split_tree
from gm.environment.detect import CPU
from gm.errors import GmError, Refusal, UsageError
from gm.key import UNKNOWN, Key, Precision
from gm.measure.assemble import values_golden
from gm.names import suggestion
from gm.result import Result
from gm.run.options import Options
from gm.schema import Golden, Provenance
from gm.store.format import hash_of
from gm.store.pending import Pending
from gm.store.store import Store
from gm.tensors.tree import ROOT, Tree, descend, flatten, rebuild
from gm.workflows.accept.apply import accept
from gm.workflows.check.values import infer_precision
from gm.workflows.check.verdict import Subject
from gm.workflows.importing.files import collected_tests, respelled
from gm.workflows.importing.readers import read_foreign
from gm.workflows.request import Decision


@dataclass(frozen=True)
class Importing:
    """What the user says about the files."""

    decision: Decision
    precision: Precision | None = None
    select: str | None = None  # the path of the part that is the output
    allow: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Owner:
    """What will check the baseline: a case in a case file, a test, or nothing yet."""

    options: Options
    precisions: tuple[Precision, ...] = ()
    test: str | None = None
    warnings: tuple[str, ...] = ()


def import_files(store: Store, files: Mapping[str, Path], asked: Importing) -> list[Result]:
    """`files` are by case. One that cannot be imported does not stop the others."""
    store.require_dvc()
    Options.parse(allow=asked.allow)
    owned = [case for case in files if _is_test(case)]
    tests = collected_tests(store.project, owned) if owned else []
    declared = discover(store.project) if len(owned) < len(files) else Discovery()
    results = []
    for name, file in files.items():
        case = respelled(name, tests) if _is_test(name) else name
        try:
            owner = _test_of(case, tests) if _is_test(case) else _case_of(case, declared)
            results += _import(Subject.of(store, case, owner.test), owner, file, asked)
        except Refusal as refused:
            message = str(refused) + f" For an import, `--allow {refused.word}` does the same." * bool(refused.word)
            results.append(
                Result(
                    case=case,
                    precision=None,
                    status="refused",
                    cause=refused.word,
                    where=refused.where,
                    message=message,
                )
            )
        except GmError as error:
            results.append(Result(case=case, precision=None, status="error", message=str(error)))
    return results


def _import(subject: Subject, owner: _Owner, file: Path, asked: Importing) -> list[Result]:
    tree = _selected(flatten(read_foreign(file)), asked.select, file)
    key = Key(backend=UNKNOWN, arch=UNKNOWN, torch="", precision=asked.precision or _precision(tree, owner))
    outputs = split_tree(tree, owner.options.rules)
    golden, warnings = values_golden(key, outputs, {*owner.options.allow, *asked.allow}, "imported")
    if kept := _baseline_kept(subject, golden, asked.decision):
        return [kept]
    # A candidate is not left pending: the file is still there, and an accept of something else must not take it along.
    with tempfile.TemporaryDirectory(prefix="gm-") as folder:
        path = Pending(Path(folder)).add(golden, _provenance(subject, file))
        results = accept(subject.store, [path], asked.decision)
    return [msgspec.structs.replace(found, candidates=()).warned(*warnings, *owner.warnings) for found in results]


def _baseline_kept(subject: Subject, golden: Golden, decision: Decision) -> Result | None:
    baseline, key = subject.baseline, golden.record.key
    if baseline is None:
        return None
    same = baseline.meta.md5 == hash_of(golden)
    if not same and decision.choice == "supersede" and decision.reason:
        return None
    return Result(
        case=subject.case,
        test=subject.test,
        precision=key.precision,
        key=key,
        golden=subject.store.show(baseline),
        status="unchanged" if same else "refused",
        message=None if same else 'The case has a baseline already. To replace it, add --supersede -m "why".',
    )


def _provenance(subject: Subject, file: Path) -> Provenance:
    baseline = subject.baseline
    return Provenance(
        case=subject.case,
        test=subject.test,
        commit=subject.store.head,
        revision=baseline.meta.revision if baseline else None,
        against=baseline.stamp if baseline else None,
        replaces=baseline.meta.md5 if baseline else None,
        can_be_baseline=True,
        declared=True,
        context={"file": file.name.encode("utf-8", "backslashreplace").decode()},
    )


def _precision(tree: Tree, owner: _Owner) -> Precision:
    """16-bit values mean autocast only if the case runs under it. Else its model is a 16-bit one."""
    inferred = infer_precision(tree, CPU, None)
    return inferred if inferred in owner.precisions else "fp32"


def _selected(tree: Tree, path: str | None, file: Path) -> Tree:
    if path is None:
        return tree
    nodes = {node.path: node for node in descend(tree.layout) if node is not tree.layout}
    node = nodes.get(f"{ROOT}'" if path == ROOT else path)  # `flatten` marks a key that is named like the root
    if node is None:
        held = ", ".join(map(str, tree.layout.keys)) or f"one {tree.layout.kind}"
        raise UsageError(f"{file} has no part {path!r}.{suggestion(path, nodes)} It holds {held}.")
    return flatten(rebuild(node, tree.leaves.get))


def _is_test(case: str) -> bool:
    return ".py::" in case


def _test_of(case: str, tests: Collection[str]) -> _Owner:
    owners = [test for test in tests if case == test or case.startswith((f"{test}::", f"{test}#"))]
    if not owners:
        raise UsageError(f"pytest has no such test.{suggestion(case, tests)} `pytest --collect-only -q` lists them.")
    return _Owner(Options(), test=max(owners, key=len))


def _case_of(name: str, declared: Discovery) -> _Owner:
    case = declared.cases.get(name)
    if case is None and declared.errors:
        file, error = next(iter(declared.errors.items()))
        raise UsageError(f"The options of this case are not known until {file} is fixed:\n{error.message}")
    if case is None:
        hint = suggestion(name, declared.cases)
        return _Owner(
            Options(), warnings=(f"No case file declares {name!r}, so `gm verify` cannot check it yet.{hint}",)
        )
    if case.options.backward:
        raise UsageError(
            "The case records gradients, and an imported baseline holds none. Import and verify it without "
            "`backward=True`, then put that back and run `gm regenerate`."
        )
    return _Owner(case.options, case.precisions)

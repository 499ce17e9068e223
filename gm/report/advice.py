"""The next step after a result, which follows from its cause and from the choices that are open."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gm.choice import Choice
from gm.names import move_command
from gm.remedies import NEVER_THE_FUNCTION, remedy
from gm.report import commands
from gm.result import Result
from gm.variant import AGAINST_ITSELF
from gm.workflows.history.changes import CaseChanges, Changes


@dataclass(frozen=True)
class Advice:
    words: str
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.words}: {self.command}" if self.command else self.words


def next_steps(result: Result, sources: Sequence[str] = ()) -> list[Advice]:
    """`sources` are the artifacts that a pending result came from."""
    if result.status == "pending":
        return _pending(result, sources)
    if result.unchecked == "skipped":
        marked = ", or mark it `gpu` if it needs one" if result.test else ""
        return [Advice(f"Let it run here{marked}. To pass without it", "gm verify --no-strict")] * result.failed
    if result.unchecked:
        dropped = Advice("If it was dropped on purpose", commands.prune(result.case))
        renamed = [Advice("If it was renamed, `gm mv` takes its goldens along.")] * (result.precision is None)
        return [*renamed, dropped] * result.failed
    if result.renamed_from:
        return [
            Advice(
                f"It passes the golden of {result.renamed_from}, which nothing checks. If it was renamed",
                move_command(result.renamed_from, result.case),
            ),
            Advice("Else, to record it", commands.regenerate(result)),
        ]
    if result.status == "missing" and result.cause == "backend":
        return [Advice("Mend that first: gm refuses to record it.")]
    if result.status == "missing" or (result.status == "fail" and result.message and result.cause is None):
        return [Advice("To record it", commands.regenerate(result))]
    if result.cause == "backend" and result.operator and (result.status == "refused" or not result.recordable):
        return [Advice("For a script that shows it", commands.repro(result))]
    return _failed(result) if result.status == "fail" else []


def after_diagnosis(result: Result) -> list[Advice]:
    """A diagnosis measures no candidate, so it cannot know whether a recording would be refused."""
    steps = next_steps(result)
    others = [step for step in steps if not (step.command or "").startswith(commands.regenerate(result))]
    return others + [Advice("To learn how it can be recorded", commands.verify(result.case, result.lane))] * (
        others != steps
    )


def after_review(
    found: Changes, patterns: Sequence[str], sources: Sequence[str], foreign: Collection[str]
) -> list[Advice]:
    """One command for the cases that need the same flags. Those in `foreign` have candidates made from other code."""
    refused = {problem.case for problem in found.problems}
    groups: dict[tuple[str, Choice | None, bool], list[CaseChanges]] = {}
    for case in (case for case in found.cases if case.case not in refused):
        for words, choice in _ways(case.open_choice) if case.needs == "choice" else [("To accept", None)]:
            groups.setdefault((words, choice, case.case in foreign), []).append(case)
    steps = []
    for (words, choice, is_foreign), cases in groups.items():
        is_all = len(cases) == len(found.cases) and not refused and not any(text.startswith("-") for text in patterns)
        names = patterns if is_all else [case.case for case in cases]
        command = commands.accept(names, sources, reason=any(case.needs for case in cases), choice=choice)
        steps.append(
            Advice(f"{words}, though other code made it", f"{command} --any-commit")
            if is_foreign
            else Advice(words, command)
        )
    return steps


def after_accept(*, in_git: bool) -> str:
    return "commit goldens/ and .dvc/store" if in_git else "run `gm push`, and commit goldens/"


def about_own_values(case: str) -> str:
    """For values that the caller computed, and checked against the golden of a case."""
    return f"If `{commands.verify(case)}` passes, the fault is in the code that made them."


def _failed(result: Result) -> list[Advice]:
    if result.form and result.cause == "inconclusive":
        return []  # its summary has the remedy
    if result.form in AGAINST_ITSELF:
        return [Advice("Fix the model, which disagrees with itself. Recording cannot accept that.")]
    if result.form and result.diagnosis and result.diagnosis.first:  # of a script, whose summary has all there is
        return [Advice("Fix the form: recording cannot accept it.")]
    if result.form:
        return [Advice("Fix the form: recording cannot accept it. For each layer's error", commands.diagnose(result))]
    if not result.recordable:
        return [Advice("This result cannot be recorded. Fix what the warning names.")]
    by_default = result.default_choice == "supersede"
    supersede = commands.regenerate(result, reason=True, choice=None if by_default else "supersede")
    diverge = commands.regenerate(result, reason=True, choice=result.open_choice or "diverge")
    is_meant = Advice("If the change is a bug, fix it. If it is meant", supersede)
    has_changed = [Advice("If the case changed", supersede)] * (result.open_choice != "diverge")
    if result.diagnosis and result.diagnosis.mask:
        masked = f"compare=gm.Masked(by={json.dumps(result.diagnosis.mask)})"
        return [
            Advice(
                f"To leave those positions out, give the case {masked}, then", commands.regenerate(result, reason=True)
            )
        ]
    match result.cause:
        case "structure" if result.golden_key and result.golden_key.is_imported:
            again = "If the imported file nests its values otherwise, import it again with --select PATH."
            return [Advice(again), Advice("Else", supersede)]
        case "random" if result.diagnosis and result.diagnosis.other_draws:
            anew = Advice("To record it with portable draws wherever gm has them", supersede)
            return (
                [anew]
                if result.open_choice == "supersede"
                else [anew, Advice("To keep a golden for this device", diverge)]
            )
        case "inconclusive" if result.diagnosis and NEVER_THE_FUNCTION in result.diagnosis.summary:
            return [
                Advice("If the code is right as it is", commands.regenerate(result, reason=True, choice="supersede"))
            ]
        case "inconclusive":  # it leaves no candidate, so whether a recording would be refused is not known
            return [Advice("Remove what keeps the check from being made. The same may keep gm from recording it anew.")]
        case "stateful" | "random":
            return [Advice(remedy(result.cause))]
        case "nondeterministic" if any(difference.source == "user" for difference in result.differences):
            return [
                Advice("Make the model deterministic, or remove your `tolerance`, and the measured limit covers it")
            ]
        case "nondeterministic":
            return [
                Advice(
                    "Make the model deterministic. If only the order of its sums varies, measure the spread", diverge
                )
            ]
        case "precision" if result.diagnosis and not result.diagnosis.switch:
            return [Advice("Undo what changed the rounding. If that is meant", diverge)]
        case "precision" if result.precision == "fp32":
            declare = "declare it in the case's `precisions` to check it too"
            return [Advice(f"Switch {result.where} off in the model, and {declare}.")]
        case "precision":
            return [Advice(f"The model is sound. If {result.precision} may be this far off here", diverge)]
        case "backend":
            upstream = Advice("To report it upstream", commands.repro(result))
            return [
                upstream,
                Advice("To accept it" + " for this environment" * (result.open_choice != "supersede"), diverge),
            ]
        case "weights" | "inputs" if not by_default and result.open_choice != "supersede":
            return [*has_changed, Advice("If this version draws other values, use gm.seeded and gm.rand, or", diverge)]
        case "weights" | "inputs" if result.test:
            return [Advice("If the test draws them at random, use gm.seeded and gm.rand."), is_meant]
    if by_default or result.open_choice == "supersede":
        return [is_meant]
    return [*has_changed, Advice("If only this environment differs", diverge)]


def _pending(result: Result, sources: Sequence[str]) -> list[Advice]:
    accept = functools.partial(commands.accept, [result.case], sources, reason=True)
    if result.needs == "reason":
        return [Advice("It contradicts a golden, so it needs a reason", accept(choice=result.open_choice))]
    if result.needs is None:
        return []
    return [Advice(words, accept(choice=choice)) for words, choice in _ways(result.open_choice)]


def _ways(only: Choice | None) -> list[tuple[str, Choice | None]]:
    if only:
        return [(f"Only --{only} can record it", only)]
    return [("If the case changed", "supersede"), ("If only this environment differs", "diverge")]

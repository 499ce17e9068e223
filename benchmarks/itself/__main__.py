"""The forms `alone` and `cached` on tiny causal models of transformers, healthy and with planted faults.

    python -m benchmarks.itself [NAME ...] [--device cuda] [--workers N] [--bf16] [--no-faults]

plain.py is the judge. A healthy model's failure is real if it disagrees with itself there too, and a fault counts
if it makes it do so. Exits with 1 after a false alarm, an error or a miss.

Of the 65 architectures, 13 are mixtures of experts, and 15 are state-space models or hybrids. On transformers 5.27
these failures are real, with logits that are off by 40% of the largest or have another shape:

    mamba, falcon_mamba, jamba   cached   a call with several tokens ignores the cached state
    bamba                        cached   the default positions leave out the length of the cache
    minimax                      cached   the length of the cache is read from a layer of linear attention
    rwkv                         cached   single tokens are broadcast wrongly in a batch
    rwkv, recurrent_gemma        alone    padding enters the time shift, or the convolution
"""

import argparse
import copy
import functools
import multiprocessing
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from torch import nn

from benchmarks.sweep.pool import _quieten
from gm.environment.flags import STRICT

from . import plain
from .faults import GROUPS, Fault
from .models import ARCHITECTURES, build, inputs_of

_HEALTHY = ("passed", "real failures", "false alarms", "missed real failures", "errors", "skipped")


@dataclass
class Result:
    """Of one architecture. Each of its two forms counts once among the healthy outcomes."""

    words: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    misses: list[str] = field(default_factory=list)

    def add_error(self, what: str, error: Exception) -> None:
        traceback.print_exception(error)
        self.counts["errors"] += 1
        self.misses.append(f"{what}: error: {error!r:.200}")


def run(options: argparse.Namespace, name: str) -> Result:
    result = Result()
    try:
        model = build(name)
        subject = build(name, bf16=True) if options.bf16 else model
    except Exception as error:
        return Result(["skipped"], Counter(skipped=len(plain.FORMS)), [f"cannot be built: {error!r:.200}"])
    healthy = [form for form in plain.FORMS if _check_healthy(result, form, model, subject, options.device)]
    if not options.no_faults:
        for fault, place in effective_faults(model, healthy, list(ARCHITECTURES).index(name)):
            _check_fault(result, fault, place, subject, options.device)
        result.words.append("faults {faults caught}/{faults} caught, {faults placed} placed".format_map(result.counts))
    return result


def effective_faults(model: nn.Module, forms: list[str], turn: int) -> Iterator[tuple[Fault, str]]:
    """The first fault of each group that changes the result, with its place. `turn` says where a group starts."""
    for group in GROUPS:
        start = turn % len(group)
        faults = [fault for fault in group[start:] + group[:start] if fault.form in forms]
        tries = ((fault, place) for fault in faults for place in fault.places(model))
        if found := next((each for each in tries if _is_effective(model, *each)), None):
            yield found


def _is_effective(model: nn.Module, fault: Fault, place: str) -> bool:
    try:
        faulty = fault.planted(model, place)
        return plain.disagrees(plain.differences(fault.form, faulty, inputs_of(fault.form, model)))
    except Exception:  # the fault does not fit this module
        return False


def _diagnose(form: str, model: nn.Module, device: str):
    from gm.forms.itself import check_itself

    model = copy.deepcopy(model).to(device)
    return check_itself(form, model, inputs_of(form, model), device, STRICT).diagnosis


def _check_healthy(result: Result, form: str, model: nn.Module, subject: nn.Module, device: str) -> bool:
    """Whether the model agrees with itself and passes. plain.py judges `model`, and gm `subject`, which may be bf16."""
    try:
        found = plain.differences(form, model, inputs_of(form, model))
    except Exception as error:
        result.counts["skipped"] += 1
        result.words.append(f"{form} skipped")
        result.notes.append(f"{form} does not run plainly: {error!r:.200}")
        return False
    try:
        diagnosis = _diagnose(form, subject, device)
    except Exception as error:
        result.add_error(form, error)
        result.words.append(f"{form} ERROR")
        return False
    is_real, fails = plain.disagrees(found), diagnosis.cause is not None
    total, word = {
        (False, False): ("passed", "passes"),
        (True, True): ("real failures", "really fails"),
        (False, True): ("false alarms", "FALSE ALARM"),
        (True, False): ("missed real failures", "WRONGLY PASSES"),
    }[is_real, fails]
    result.counts[total] += 1
    result.words.append(f"{form} {word}")
    if is_real or fails:
        lines = result.notes if is_real and fails else result.misses
        lines.append(f"{form} {word} (plainly: {plain.describe(found)}): {_describe(diagnosis)}")
    return not (is_real or fails)


def _check_fault(result: Result, fault: Fault, place: str, model: nn.Module, device: str) -> None:
    what = f"{fault.form}, {fault.name} in {place}"
    result.counts["faults"] += 1
    try:
        diagnosis = _diagnose(fault.form, fault.planted(model, place), device)
    except Exception as error:
        result.add_error(what, error)
        return
    is_caught = diagnosis.cause is not None
    is_placed = is_caught and f"{diagnosis.where}.".startswith(f"{place}.")
    result.counts.update({"faults caught": int(is_caught), "faults placed": int(is_placed)})
    if not is_placed:
        result.misses.append(f"{what}: {_describe(diagnosis)}")


def _describe(diagnosis) -> str:
    if diagnosis.cause is None:
        return "not caught"
    return f"{diagnosis.cause} in {diagnosis.where}, {diagnosis.variation}: {diagnosis.summary}"


def _results(options: argparse.Namespace, names: list[str]) -> Iterator[Result]:
    task = functools.partial(run, options)
    if options.workers == 1:
        yield from map(task, names)
        return
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn"), _quieten) as pool:
        for future in [pool.submit(task, name) for name in names]:
            if error := future.exception():
                yield Result(["ERROR"], Counter(errors=1), misses=[f"error: {error!r:.200}"])
            else:
                yield future.result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="architectures; all by default")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--workers", type=int, default=1, help="processes, of one thread each")
    parser.add_argument("--bf16", action="store_true", help="give gm the models with bf16 weights")
    parser.add_argument("--no-faults", action="store_true", help="check only the healthy models")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"{', '.join(sorted(unknown))}: choose among {', '.join(ARCHITECTURES)}")
    _quieten()
    names, totals, misses = options.names or list(ARCHITECTURES), Counter(), []
    for name, result in zip(names, _results(options, names), strict=True):
        print(f"{name:18} {'; '.join(result.words)}", *result.notes, sep="\n    ", flush=True)
        totals.update(result.counts)
        misses += [f"{name}: {miss}" for miss in result.misses]
    print("", *misses, sep="\n")
    print(f"{len(names)} architectures, in two forms:", ", ".join(f"{totals[word]} {word}" for word in _HEALTHY))
    for word in ("faults caught", "faults placed") if totals["faults"] else ():
        print(f"{word}: {totals[word]} of {totals['faults']} ({totals[word] / totals['faults']:.1%})")
    return int(bool(misses))


if __name__ == "__main__":
    # A spawned worker finds `run` by importing its module, which it cannot do under the name `__main__`.
    from benchmarks.itself import __main__ as importable

    raise SystemExit(importable.main())

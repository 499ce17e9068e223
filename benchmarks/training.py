"""False alarms and missed faults over 100 tiny training runs, and how a run's cost grows with its steps.

    python -m benchmarks.training record DIR          CPU baselines
    python -m benchmarks.training check DIR LABEL     healthy and faulty runs here, as DIR/check-LABEL.jsonl
    python -m benchmarks.training report DIR          tables, and every miss and false alarm
    python -m benchmarks.training scale DIR           time, memory and size at 100 and 1,000 steps, and of a ResNet-18

To check on SSE kernels, set ATEN_CPU_CAPABILITY=default ONEDNN_MAX_CPU_ISA=SSE41 MKL_ENABLE_INSTRUCTIONS=SSE4_2.

The runs are ReLU and max-pool networks and transformers, of 20 to 300 steps. Each of six faults is planted in six runs:
weight decay 0.011 for 0.01, `beta2` 0.998, a missing `zero_grad`, a schedule that is one step late, a loss that is not
divided by the accumulation count, and a wrong custom backward. A catch needs the right step and phase.
docs/reference/accuracy.md gives these 36 runs, which `--only '1[4-9]-*,[234]?-*'` selects. They are checked at fp32 and
bf16, and on a GPU the healthy ones at tf32 too.
"""

import argparse
import dataclasses
import fnmatch
import functools
import math
import multiprocessing
import os
import resource
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import msgspec

from .sweep import rows

PRECISIONS = ("fp32", "tf32", "bf16")
FAULT_PRECISIONS = ("fp32", "bf16")


class Row(rows.Row, frozen=True, kw_only=True, omit_defaults=True):
    step: int | None = None
    phase: str | None = None

    @property
    def moment(self):
        return f"step {self.step}, {self.phase}"


def record(folder, name):
    from .sweep import driver
    from .training_runs import RECIPES

    start = time.perf_counter()
    result = driver.record(folder, name, RECIPES[name].build(), PRECISIONS)
    yield Row(architecture=name, setting="fp32", seconds=time.perf_counter() - start, **rows.fields_of(result))


def check(folder, device, name):
    from .sweep import driver
    from .training_runs import FAULTS, RECIPES

    recipe = RECIPES[name]
    for fault in dict.fromkeys([None, recipe.fault]):
        precisions = [each for each in (FAULT_PRECISIONS if fault else PRECISIONS) if driver.supports(device, each)]
        start = time.perf_counter()
        try:
            results = driver.check(folder, name, recipe.build(fault), PRECISIONS, device, precisions)
        except Exception:
            results = {each: {"status": "error", "message": traceback.format_exc()} for each in precisions}
        planted = {"kind": "fault", "change": fault, "planted": "step {}, {}".format(*FAULTS[fault])} if fault else {}
        for precision, result in results.items():
            found = rows.fields_of(result) | {"step": result.get("step"), "phase": result.get("phase")}
            seconds = (time.perf_counter() - start) / len(results)
            yield Row(architecture=name, setting=precision, seconds=seconds, **found, **planted)


def report(folder):
    for path in (*folder.glob("record.jsonl"), *sorted(folder.glob("check-*.jsonl"))):
        found = [msgspec.json.decode(line, type=Row) for line in path.read_bytes().split(b"\n")[:-1]]
        print(f"\n{path.stem}: {sum(row.seconds for row in found):.0f} s of work")
        groups = defaultdict(list)
        for row in found:
            groups[row.change or "healthy", row.setting].append(row)
        for (change, precision), own in sorted(groups.items()):
            counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(map(_outcome, own)).items())
            print(f"  {change:<24} {precision:<5} {counts}")
        for row in found:
            if _outcome(row) not in ("pass", "written", "caught in place", "cut off"):
                said = row.summary or " ".join(row.warnings) or (row.message or "").strip().rpartition("\n")[2]
                place = f"{row.cause}, {row.moment}, {row.where}. " if row.cause else ""
                print(f"    {_outcome(row)}: {row.architecture} {row.setting} {row.change}: {place}{said}")


def _outcome(row):
    if row.kind == "fault" and row.status == "fail":
        return "caught in place" if row.moment == row.planted else "caught elsewhere"
    if row.kind == "fault" and row.status == "pass":
        return "missed"
    return "false alarm" if row.status == "fail" else row.status + " with a warning" * bool(row.warnings)


def scale(folder, name, steps):
    """In a process of its own, for its peak memory. The check at bf16 goes through the deep checks."""
    from .sweep import driver
    from .training_runs import RECIPES, resnet18

    def build(count):
        return resnet18(count) if name == "resnet18" else dataclasses.replace(RECIPES[name], steps=count).build()

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    precisions, case = ("fp32",) if name == "resnet18" else ("fp32", "bf16"), f"{name}-{steps}"
    driver.set_up(folder)
    driver.record(folder, "warm-up", build(2), precisions)
    before, start = peak(), time.process_time()
    recorded = driver.record(folder, case, build(steps), precisions)["status"]
    middle = time.process_time()
    checked = driver.check(folder, case, build(steps), precisions, "cpu", precisions)[precisions[-1]]["status"]
    size = (folder / "goldens" / case / "baseline.safetensors").stat().st_size / 1e6
    times = f"{recorded} in {middle - start:.1f} s, {checked} in {time.process_time() - middle:.1f} s"
    print(f"{name}, {steps:,} steps: {times}, {peak() - before:.0f} MB more memory than 2 steps, {size:.2f} MB stored")


def _parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name) for name in ("record", "check", "report", "scale")}
    for each in parsers.values():
        each.add_argument("folder", type=lambda text: Path(text).resolve())
    parsers["check"].add_argument("label", help="names the check in the report")
    parsers["check"].add_argument("--device", default="cpu", help="cpu or cuda")
    for each in (parsers["record"], parsers["check"]):
        each.add_argument("--only", default="*", help="globs of runs such as 04-transformer-adamw-100, with commas")
        each.add_argument("--workers", type=int, default=min(16, os.cpu_count()), help="processes, of one thread each")
        each.add_argument("--budget", type=float, default=math.inf, help="seconds after which no run starts")
        each.add_argument("--results", type=Path, help="a folder for the rows, in place of the baselines'")
    parsers["scale"].add_argument("--only", choices=("steps", "resnet18"))
    parser.set_defaults(device="cpu")
    return parser


def _sweep(options, start):
    import torch._dynamo  # noqa: F401  # optimizers import it, which takes seconds, and forked workers share this

    from .sweep import driver, pool
    from .training_runs import RECIPES

    names = [name for name in RECIPES if any(fnmatch.fnmatch(name, glob) for glob in options.only.split(","))]
    if not names:
        raise SystemExit(f"No run matches {options.only}. Their names are like {next(iter(RECIPES))}.")
    driver.set_up(options.folder)
    if options.command == "record":
        task, file = functools.partial(record, options.folder), "record.jsonl"
    else:
        task, file = functools.partial(check, options.folder, options.device), f"check-{options.label}.jsonl"
    path = (options.results or options.folder) / file
    path.parent.mkdir(parents=True, exist_ok=True)
    pool.run(task, names, path, device=options.device, workers=options.workers, deadline=start + options.budget)
    print(f"{path}, in {time.monotonic() - start:.0f} s")


def main():
    options, start = _parser().parse_args(), time.monotonic()
    # torch reads these as it is imported. The last lets libraries ask for a GPU without starting CUDA before the fork.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if options.command == "report":
        report(options.folder)
    elif options.command == "scale":
        runs = {"steps": [("62-perceptron-sgd-20", n) for n in (100, 1_000)], "resnet18": [("resnet18", 100)]}
        for run in (run for kind, own in runs.items() if options.only in (None, kind) for run in own):
            process = multiprocessing.get_context("spawn").Process(target=scale, args=(options.folder, *run))
            process.start()
            process.join()
    else:
        _sweep(options, start)


if __name__ == "__main__":
    main()

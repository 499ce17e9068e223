"""False alarms, missed faults and named modules, over many small architectures of timm and transformers.

    python -m benchmarks.sweep record DIR           CPU baselines, and the place and size of each change
    python -m benchmarks.sweep check DIR LABEL      healthy and changed models here, as DIR/check-LABEL.jsonl
    python -m benchmarks.sweep report DIR           tables, and every miss and false alarm
    python -m benchmarks.sweep compare DIR          what is better or worse than in saved/; exits with 1 if any is worse
    python -m benchmarks.sweep save DIR             makes this run the saved one, for each label that it has

Develop gm on one half of the architectures, and report on the other. To check on SSE kernels, set
ATEN_CPU_CAPABILITY=default ONEDNN_MAX_CPU_ISA=SSE41 MKL_ENABLE_INSTRUCTIONS=SSE4_2.

`record` and `check` take --settings and --kinds. So `--settings fp8` runs the FP8 models alone, and `--kinds branch`
the faults that exist only in a 16-bit branch. A recording keeps what DIR holds of the others.

Each architecture is checked healthy, refactored, with one of 17 kinds of fault, with a kernel that is wrong only at 16
bits, and with a fault in a 16-bit branch or in its float8 quantiser. A fault counts if it moves the float64 output by
over 1e-4 of its RMS. DeBERTa does not run under autocast. docs/reference/accuracy.md adds the branch and quantiser
faults to the others, and the refactors to the healthy checks. Its figures come from:

    python -m benchmarks.sweep record DIR --half report
    python -m benchmarks.sweep check DIR sse --half report --faults 2 --refactors 2 --kernels 2  # or: gpu --device cuda
"""

import argparse
import functools
import math
import os
import time
from collections import Counter
from pathlib import Path

from . import rows, saved
from .compare import compare
from .report import report
from .rows import KINDS, SETTINGS

_ROTATIONS = {
    "fault": ("--faults", 3),
    "refactor": ("--refactors", 2),
    "kernel": ("--kernels", 2),
    "branch": ("--branches", 2),
    "fp8": ("--fp8-faults", 2),
}


def _words(allowed=None):
    def parse(text):
        words = tuple(text.split(","))
        if allowed and not set(words) <= set(allowed):
            raise argparse.ArgumentTypeError(f"choose among {','.join(allowed)}")
        return words

    return parse


def _parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(dest="step", required=True)
    record, check, tables, comparison, save = (
        steps.add_parser(name, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        for name in ("record", "check", "report", "compare", "save")
    )
    for step in (record, check, tables, comparison, save):
        step.add_argument("folder", type=lambda text: Path(text).resolve())
    for step in (record, check):
        step.add_argument("--half", choices=("develop", "report", "all"), default="develop", help="of the catalogue")
        step.add_argument("--only", type=_words(), default="*", help="globs of architectures, with commas")
        step.add_argument("--workers", type=int, default=min(16, os.cpu_count()), help="processes, of one thread each")
        step.add_argument("--budget", type=float, default=math.inf, help="seconds after which no run starts")
        step.add_argument("--results", type=Path, help="a folder for the rows, in place of the baselines'")
        step.add_argument("--settings", type=_words(SETTINGS), default=",".join(SETTINGS), help="if the device can")
        step.add_argument("--kinds", type=_words(KINDS), default=",".join(KINDS), help="of runs")
    record.set_defaults(device="cpu")
    check.add_argument("label", help="names the sweep in the report; an earlier one of that name is replaced")
    check.add_argument("--device", default="cpu", help="cpu or cuda")
    check.add_argument("--changes", type=_words(), default="*", help="globs of the changes' names")
    for kind, (flag, count) in _ROTATIONS.items():
        check.add_argument(flag, dest=kind, type=int, default=count, help="how many for each architecture, in rotation")
    check.add_argument("--turn", type=int, default=0, help="another number gives each architecture other changes")
    for step in (tables, comparison):
        step.add_argument("--most", type=int, default=10**6, help="lines of each list")
    for step in (comparison, save):
        step.add_argument("--saved", type=Path, default=saved.FOLDER, help="the folder of the saved run")
    return parser


def _sweep(options):
    start = time.monotonic()
    # torch reads these as it is imported. The last lets libraries ask for a GPU without starting CUDA before the fork.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", HF_HUB_OFFLINE="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from . import catalogue, check, driver, pool, record

    if not (names := catalogue.select(options.half, options.only)):
        raise SystemExit(f"No architecture of the half `{options.half}` matches. Try --half all.")
    if options.step == "record":
        driver.set_up(options.folder)
        task, file = functools.partial(record.record, options.folder, options.kinds, options.settings), "record.jsonl"
    else:
        counts = {"healthy": 1} | {kind: getattr(options, kind) for kind in _ROTATIONS}
        counts = {kind: count if kind in options.kinds else 0 for kind, count in counts.items()}
        runs = check.Runs(options.device, options.settings, counts, options.changes, options.turn)
        task, file = functools.partial(check.check, options.folder, runs), f"check-{options.label}.jsonl"
    path = (options.results or options.folder) / file
    path.parent.mkdir(parents=True, exist_ok=True)
    pool.run(task, names, path, device=options.device, workers=options.workers, deadline=start + options.budget)
    _summarise(path, time.monotonic() - start)


def _summarise(path, seconds):
    found = rows.read(path)
    for row in found:
        if row.kind == "healthy" and row.status in ("skipped", "refused", "error"):
            print(row.architecture, row.setting, row.status, (row.message or "").strip().rpartition("\n")[2])
    counts = ", ".join(f"{count} {status}" for status, count in Counter(row.status for row in found).items())
    print(f"{path}: {counts}, in {seconds:.0f} s")


if __name__ == "__main__":
    options = _parser().parse_args()
    if options.step == "report":
        print(*report(options.folder, options.most), sep="\n")
    elif options.step == "compare":
        comparison = compare(options.folder, options.saved)
        print(*comparison.lines(options.most), sep="\n")
        raise SystemExit(comparison.exit_code)
    elif options.step == "save":
        if not saved.runs_in(options.folder):
            raise SystemExit(f"{options.folder} has no rows to save. Run the step `check` first.")
        saved.save(options.folder, options.saved)
    else:
        _sweep(options)

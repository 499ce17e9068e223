"""gm on the kernels of Liger-Kernel 0.8.7 and torchao 0.17.0, beside the tests that those projects have.

    python -m benchmarks.kernels --device cuda [--only 'rope-*,fp8'] [--budget SECONDS] [--out DIR]

Each trial is recorded and checked while healthy, also against a CPU's baseline, and then with a gain planted in its
kernel's forward or backward pass. A ladder of gains finds the smallest that gm refuses at a first recording, that gm
fails against a healthy golden, and that the criterion of the project's own test fails.

It needs transformers, Triton and those two packages, and for FP8 a GPU of compute capability 8.9. On a CPU, formulas
stand in for Liger's kernels, so their faults are `not reached`. DIR/kernels.jsonl gets each result as it comes.

The planted gain is 1%, and a catch has to name the kernel, the module and the phase. The ladder is 0.01%, 0.03%, 0.1%
and so on up to 30%. int4 has no CPU baseline, since its packing depends on the device. FP8 training is also checked as
a lossy form with a budget of 15%, which a gain of 30% has to fail.
"""

import argparse
import fnmatch
import functools
import math
import os
import time
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count()), help="processes, of one thread each")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="globs of trials, with commas")
    parser.add_argument("--budget", type=float, default=math.inf, help="seconds after which no check starts")
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="the folder for kernels.jsonl")
    parser.add_argument("--report", action="store_true", help="only print the tables of an earlier run")
    options, start = parser.parse_args(), time.monotonic()
    # torch reads these as it is imported. The last lets libraries ask for a GPU without starting CUDA before the fork.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    from benchmarks.sweep import pool

    from .checks import TRIALS, check_trial
    from .report import report

    path = options.out.resolve() / "kernels.jsonl"
    names = [name for name in TRIALS if any(fnmatch.fnmatch(name, glob) for glob in options.only.split(","))]
    if not names:
        parser.error(f"no trial matches {options.only}. Choose from {', '.join(TRIALS)}.")
    if not options.report:
        path.parent.mkdir(parents=True, exist_ok=True)
        task, deadline = functools.partial(check_trial, options.device), start + options.budget
        pool.run(task, names, path, device=options.device, workers=options.workers, deadline=deadline)
    report(path)
    print(f"\n{path}, in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()

"""False alarms of values-only checks, and the smallest gain that they fail, over the sweep's architectures.

    python benchmarks/values.py [--half report] [--only GLOBS] [--workers N]

Each model runs on every device here at every precision, and with bf16 weights. Each run is checked against every other
whose precision is no coarser, as the fallback allows. A gain is tried up and down, on top of the healthy drift.

The default limits were set on the sweep's `develop` half. The whole output is checked, and then parts and summaries of
it, such as 16 elements or its norm.
"""

import argparse
import bisect
import collections
import itertools
import math
import os
import statistics
import tempfile
import time
from pathlib import Path

# torch reads these as it is imported. The last lets libraries ask for a GPU without starting CUDA before the fork.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", HF_HUB_OFFLINE="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")

import torch
from sweep import catalogue, pool, rows
from sweep.rows import PRECISIONS, WEIGHTS_16, Row

from gm.compare.bounds import Calibration
from gm.compare.comparators.elementwise import Elementwise
from gm.compare.kernel import within
from gm.environment.detect import why_unsupported
from gm.environment.flags import Flags, autocast, float32_flags
from gm.key import is_coarser

GAINS = (0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5, math.inf)
DEVICES = ("cpu", *["cuda"] * torch.cuda.is_available())


def cut(values, count):
    flat = values.flatten()
    return flat[(len(flat) - count) // 2 :][:count] if len(flat) >= count else None


def loss(values):
    logits = values.reshape(-1, values.shape[-1])
    return torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)) % logits.shape[1])


# What a test might check of an output. The last three can cancel.
SETTINGS = (*PRECISIONS, WEIGHTS_16)
VIEWS = {
    "whole": lambda values: values,
    "1,000 elements": lambda values: cut(values, 1_000),
    "16 elements": lambda values: cut(values, 16),
    "4 elements": lambda values: cut(values, 4),
    "softmax": lambda values: values.softmax(-1),
    "norm": torch.linalg.vector_norm,
    "loss": loss,
    "1 element": lambda values: cut(values, 1),
    "mean": torch.mean,
    "sum": torch.sum,
}


def precision_of(setting):
    return "bf16" if setting == WEIGHTS_16 else setting


def first_output(result):
    return result if isinstance(result, torch.Tensor) else first_output(result[0])


@torch.no_grad()
def run(specimen, device, setting):
    own = specimen.with_16_bit_weights() if setting == WEIGHTS_16 else specimen.copy()
    flags = Flags.of("fp32" if setting == WEIGHTS_16 else setting)
    with float32_flags(flags), autocast(device, flags.autocast):
        return first_output(own.model.to(device)(**{name: x.to(device) for name, x in own.inputs.items()})).cpu()


def check(actual, expected, limit):
    """Which test fails the healthy values, or else the smallest gain that fails."""
    if not within(actual, expected, limit.bounds[""]):
        return {"status": "fail", "cause": "elements"}

    def fails(gain):
        return not Elementwise().agrees({"": (actual.float() * (1 + gain)).to(actual.dtype)}, {"": expected}, limit)

    if fails(0):
        return {"status": "fail", "cause": "overall"}
    least = bisect.bisect_left(GAINS, True, hi=len(GAINS) - 1, key=lambda gain: fails(gain) and fails(-gain))
    return {"status": "pass", "size": min(GAINS[least], 1.0)}


def checks(name, outputs):
    """`outputs` are by device and setting."""
    for view, of in VIEWS.items():
        seen = {key: part.to(x.dtype) for key, x in outputs.items() if (part := of(x.float())) is not None}
        for (recorded, expected), (checked, actual) in itertools.permutations(seen.items(), 2):
            precision = precision_of(checked[1])
            if precision != "fp32" and not is_coarser(precision_of(recorded[1]), precision):
                limit = Elementwise().measure({"": expected}, (), Calibration(precision, measured=False))
                pair = " against ".join(map(" ".join, (checked, recorded)))
                found = check(actual, expected, limit)
                yield Row(architecture=name, setting=precision, change=view, where=pair, **found)


def measure(name):
    specimen, outputs = catalogue.ARCHITECTURES[name].build(), {}
    for device, setting in itertools.product(map(torch.device, DEVICES), SETTINGS):
        if why_unsupported(device, precision_of(setting)):
            continue
        try:
            output = run(specimen, device, setting)
        except (RuntimeError, TypeError, ValueError) as error:
            yield Row(architecture=name, setting=setting, status="skipped", message=rows.brief(error))
            continue
        if output.isfinite().all():
            outputs[device.type, setting] = output
        else:
            yield Row(architecture=name, setting=setting, status="skipped", message="its output is not finite")
    yield from checks(name, outputs)


def report(found):
    groups = collections.defaultdict(list)
    for row in found:
        groups[row.setting, row.change].append(row)
    yield "| At | Of | Checks | False alarms: by an element | by gain or RMS | Gain that fails: median | 9 in 10 |"
    yield "|---|---|---|---|---|---|---|"
    for setting, view in itertools.product(SETTINGS, VIEWS):
        if gains := sorted(row.size for row in groups[setting, view] if row.status == "pass"):
            alarms = collections.Counter(row.cause for row in groups[setting, view])
            figures = (statistics.median_high(gains), gains[len(gains) * 9 // 10])
            shown = " | ".join(f"{100 * gain:g}%" if gain < 1 else "over 50%" for gain in figures)
            yield f"| {setting} | {view} | {alarms.total():,} | {alarms['elements']} | {alarms['overall']} | {shown} |"
    yield ""
    for row in found:
        if row.cause == "overall" or row.status not in ("pass", "fail"):
            words = (row.status, row.architecture, row.change, row.where or row.setting, row.message)
            yield ": ".join(filter(None, words))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--half", choices=("develop", "report", "all"), default="report", help="of the catalogue")
    parser.add_argument("--only", default="*", help="globs of architectures, with commas")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count()), help="processes, of one thread each")
    options, start = parser.parse_args(), time.monotonic()
    if not (names := catalogue.select(options.half, options.only.split(","))):
        raise SystemExit(f"No architecture of the half `{options.half}` matches. Try --half all.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        pool.run(measure, names, path, device=DEVICES[-1], workers=options.workers, deadline=math.inf)
        print(*report(rows.read(path)), sep="\n")
    print(f"{len(names)} architectures on {' and '.join(DEVICES)}, in {time.monotonic() - start:.0f} s")

"""What recording, a check and a deep check cost on real models, in plain runs of the model and without start-up.

    python -m benchmarks.cost [NAME ...] [--device cuda] [--random-weights] [--passes | --floors]

A name may end in a length, as in `decode:25` or `perceptron:500`. Each job gets a process of its own. On a CPU, it is
also checked against a golden that was recorded with SSE kernels, which round as another machine's would.

`--passes` prints the cost of each pass. A recording makes two to four in float64, and a deep check one or two.
`--floors` gives the cost of one pass without gm: in float64, under a `TorchDispatchMode` that only forwards each call,
and with both.
"""

import argparse
import contextlib
import dataclasses
import inspect
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from gm.cases.declare import Case
from gm.config import Project
from gm.environment.detect import CPU, resolve_device
from gm.environment.flags import Flags, autocast, float32_flags
from gm.run.model_parts import ModelParts
from gm.run.options import Options
from gm.run.runner import Runner
from gm.store.pending import Pending
from gm.store.store import Store
from gm.workflows.accept.apply import settle
from gm.workflows.check.case import check_case
from gm.workflows.request import Decision, Policy, Request

from . import cost_jobs

PLAIN_RUNS = 3  # after one to warm up
QUERIES = 1_024  # in one block of attention
SSE = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}


def timed(device, function, *args):
    start = time.perf_counter()
    result = function(*args)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def plain_run(job, device):
    flags = Flags.of(job.precision)
    with float32_flags(flags), autocast(device, flags.autocast), torch.set_grad_enabled(job.trains):
        value = job.model(**{name: each.to(device) for name, each in job.inputs.items()})
        return list(value) if inspect.isgenerator(value) else value


def plain_seconds(job, device):
    """Training changes the weights, so those are put back."""
    state = list(ModelParts.of(job.model).state().values())
    before = [each.detach().clone() for each in state] if job.trains else []
    seconds = [timed(device, plain_run, job, device)[0] for _ in range(1 + PLAIN_RUNS)]
    for tensor, values in zip(state, before, strict=False):
        tensor.data.copy_(values)
        tensor.grad = None
    return statistics.median(seconds[1:])


def record(folder, case, device):
    (folder / ".dvc").mkdir(parents=True)
    store, request = Store(Project.at(folder)), Request(Policy(mode="regenerate"))
    saved = [
        each.save(Pending(store.project.pending), request.policy) for each in check_case(store, case, device, request)
    ]
    return settle(store, saved, Decision())[0]


def check(folder, case, device, deep=None):
    request = Request(Policy(deep=deep, leaves_candidates=False))
    return check_case(Store(Project.at(folder)), case, device, request)[0].result


def deep_check(folder, case, device):
    return check(folder, case, device, deep=True)


def print_passes(device, plain):
    original = Runner._pass

    def printing(runner, flags, elsewhere=None, within=(), *args, **kwargs):
        seconds, result = timed(device, lambda: original(runner, flags, elsewhere, within, *args, **kwargs))
        names = [name for each in within if "ontext" not in (name := type(each).__name__)]
        print(f"    {seconds / plain:6.1f}  {' '.join(names)}", flush=True)
        return result

    Runner._pass = printing


class Forwarding(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def attention_in_blocks(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """A GPU has no fused attention in float64, and the scores of 32,768 tokens would take 137 GB."""
    if not is_causal or query.size(-2) <= QUERIES:
        return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    blocks = []
    for start in range(0, query.size(-2), QUERIES):
        end = min(start + QUERIES, query.size(-2))
        mask = query.new_ones(end - start, end, dtype=torch.bool).tril(start)
        seen = query[..., start:end, :], key[..., :end, :], value[..., :end, :]
        blocks.append(scaled_dot_product_attention(*seen, mask, dropout_p, **options))
    return torch.cat(blocks, -2)


def print_floors(name, job, device, plain):
    """What one pass costs with none of gm's own work. This leaves the model in float64."""

    def report(floor, job, mode=contextlib.nullcontext):
        with mode():
            seconds = plain_seconds(job, device)
        print(f"{name}: {floor} takes {seconds / plain:.1f} plain runs ({seconds:.3g} s)", flush=True)

    report("dispatch", job, Forwarding)
    for module in ModelParts.of(job.model).roots.values():
        module.double()
    torch.set_default_dtype(torch.float64)
    inputs = {path: each.double() if each.is_floating_point() else each for path, each in job.inputs.items()}
    job = job._replace(inputs=inputs, precision="fp32")  # no autocast
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", attention_in_blocks):
        report("float64", job)
        report("float64 with dispatch", job, Forwarding)


def peak_megabytes(device):
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (torch.cuda.max_memory_allocated() if device.type == "cuda" else on_host) / 1e6


def job_and_case(name, options, device):
    warnings.simplefilter("ignore")
    cost_jobs.quieten()
    kind, _, length = name.partition(":")
    job = cost_jobs.JOBS[kind](not options.random_weights, *map(int, filter(None, [length])))
    for module in ModelParts.of(job.model).roots.values():
        module.to(device)
    case = Case(kind, lambda: (job.model, job.inputs), (job.precision,), (), Options(), (__file__, 0))
    return job, dataclasses.replace(case, devices=() if device.type == "cpu" else (device.type,))


def record_elsewhere(name, options, folder):
    record(folder / "elsewhere", job_and_case(name, options, CPU)[1], CPU)


def measure(name, options, folder):
    device = resolve_device(options.device)
    job, case = job_and_case(name, options, device)
    plain = plain_seconds(job, device)
    if options.passes:
        print_passes(device, plain)
    print(f"{name}: a plain run takes {plain:.3g} s and {peak_megabytes(device):,.0f} MB", flush=True)
    if options.floors:
        print_floors(name, job, device, plain)
        return
    steps = [(record, "here"), (check, "here"), *[(check, "elsewhere")] * (device == CPU), (deep_check, "here")]
    for step, place in steps:
        seconds, result = timed(device, step, folder / place, case, device)
        outcome = result.status if not result.failed else f"{result.status}: {result.message or result.diagnosis}"
        cost = f"{seconds / plain:.1f} plain runs ({seconds:.3g} s, {peak_megabytes(device):,.0f} MB)"
        print(f"{name}: {step.__name__} {place} takes {cost}, {outcome}, sees {result.sees}", flush=True)


def in_a_process(function, *args):
    process = multiprocessing.get_context("spawn").Process(target=function, args=args)
    process.start()
    process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(cost_jobs.JOBS))
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--random-weights", action="store_true", help="the same architectures, with no download")
    parser.add_argument("--passes", action="store_true", help="also print the cost of each pass")
    parser.add_argument("--floors", action="store_true", help="instead, time float64 and dispatch without gm")
    options = parser.parse_args()
    for name in options.names or cost_jobs.ANYWHERE + cost_jobs.ON_A_GPU * (options.device != "cpu"):
        with tempfile.TemporaryDirectory() as folder:
            if options.device == "cpu" and not options.floors:
                with mock.patch.dict(os.environ, SSE):
                    in_a_process(record_elsewhere, name, options, Path(folder))
            in_a_process(measure, name, options, Path(folder))


if __name__ == "__main__":
    main()

"""Worker processes that take one architecture at a time, and write their rows as they come."""

import gc
import multiprocessing
import multiprocessing.connection
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
import transformers

from . import rows
from .rows import Row

Task = Callable[[str], Iterable[Row]]
_GRACE = 10  # seconds past the budget for a run that has started; most take under one


def run(task: Task, names: Sequence[str], path: Path, *, device: str, workers: int, deadline: float) -> None:
    """`deadline` is on the clock of `time.monotonic`. A worker that dies is replaced, and its architecture listed."""
    path.write_bytes(b"")
    context = _context(device)
    taken, finished = context.Value("i", 0), context.Array("b", len(names), lock=False)
    running = {}

    def start():
        current = context.Value("i", -1, lock=False)
        process = context.Process(target=_work, args=(task, names, path, device, deadline, taken, current, finished))
        process.start()
        running[process.sentinel] = process, current

    try:
        for _ in range(min(workers, len(names))):
            start()
        while running and (left := deadline + _GRACE - time.monotonic()) > 0:
            for sentinel in multiprocessing.connection.wait(running, min(left, 60)):
                process, current = running.pop(sentinel)
                process.join()
                if process.exitcode and current.value >= 0:
                    finished[current.value] = True
                    message = f"Its worker ended with exit code {process.exitcode}."
                    rows.append(path, [Row(architecture=names[current.value], status="error", message=message)])
                    start()
    finally:
        for process, _ in running.values():
            process.kill()
            process.join()
        unfinished = [name for name, is_done in zip(names, finished, strict=True) if not is_done]
        rows.append(path, [Row(architecture=name, status="cut off") for name in unfinished])


def _work(task, names, path, device, deadline, taken, current, finished) -> None:
    _quieten()
    while time.monotonic() < deadline:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(names):
            return
        current.value, start = number, time.monotonic()
        for row in task(names[number]):
            rows.append(path, [row])
            if time.monotonic() > deadline:
                return
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)  # raises after a failed kernel, which would spoil every later run here
        finished[number] = True
        print(f"{number + 1}/{len(names)} {names[number]} {time.monotonic() - start:.1f} s", file=sys.stderr)


def _context(device: str):
    """Forked workers share this process's imports. That fails on a GPU if one of those imports has started CUDA."""
    _quieten()
    transformers.LlamaForCausalLM  # noqa: B018  # imports what all of its models share
    gc.freeze()
    fork = multiprocessing.get_context("fork")
    probe = fork.Process(target=torch.zeros, args=(1,), kwargs={"device": device})
    probe.start()
    probe.join()
    if probe.exitcode:
        print(f"A forked process cannot use {device}, so each worker starts afresh.", file=sys.stderr)
    return multiprocessing.get_context("spawn") if probe.exitcode else fork


def _quieten() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

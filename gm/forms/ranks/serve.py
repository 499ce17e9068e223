"""The ranks' side: torch's launcher starts them, and each runs one job after another."""

from __future__ import annotations

import faulthandler
import importlib
import itertools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from gm.cases.discover import case_at, user_traceback
from gm.environment.detect import TORCH_RELEASE
from gm.forms.engine import Engine
from gm.forms.execute import execute
from gm.forms.ranks.protocol import POLL_SECONDS, Folder, Job, RankSetup, receive, send
from gm.forms.source import CaseSource


def main(path: str) -> None:
    """Forks share this process's imports. An import may start CUDA, so ranks on GPUs start afresh."""
    folder = Folder(Path(path))
    order: RankSetup = receive(folder.order)
    method = "fork" if sys.platform == "linux" and not order.on_gpus else "spawn"
    if method == "fork" and TORCH_RELEASE >= (2, 0):
        importlib.import_module("torch._dynamo")  # DDP, DTensor and optimizers load it, which takes seconds
    ranks = start_processes(_rank, (folder, order), order.processes, join=False, start_method=method)
    threading.Thread(target=_end_with_caller, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: [process.kill() for process in ranks.processes])
    try:
        while not ranks.join():
            continue
    except ProcessExitedException as error:
        send(folder.death, (error.error_index, error.exit_code))
    os._exit(1)


def _end_with_caller() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _rank(rank: int, folder: Folder, order: RankSetup) -> None:
    log, stack = (os.open(file, os.O_WRONLY | os.O_CREAT) for file in (folder.log(rank), folder.stack(rank)))
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=True)
    send(folder.pid(rank), os.getpid())
    try:
        _serve(rank, folder, order)
    except BaseException as error:
        send(folder.error(rank), (time.time(), user_traceback(error)))
    threading.Event().wait()  # if it ended, the other ranks would report a lost connection


def _serve(rank: int, folder: Folder, order: RankSetup) -> None:
    count = str(order.processes)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
    torch.set_num_threads(order.threads)
    device = torch.device("cuda", rank) if order.on_gpus else torch.device("cpu")
    if order.on_gpus:
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder.store), order.processes)
    dist.init_process_group("nccl" if order.on_gpus else "gloo", store=store, rank=rank, world_size=order.processes)
    case = case_at(order.root, order.case)
    for number in itertools.count():
        while not folder.job(number).exists():
            time.sleep(POLL_SECONDS)
        job: Job = receive(folder.job(number))
        engine, source = Engine.of(case.forms[job.form]), CaseSource(case, job.is_shared)
        send(folder.product(number, rank), execute(engine, source, job.conditions, device, job.mode))


if __name__ == "__main__":
    main(sys.argv[1])

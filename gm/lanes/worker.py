"""The process that runs a shard's cases, and hands each one back as soon as it is done."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec
import torch

from gm.activity import ProgressLog, observed_by
from gm.config import Project
from gm.environment.detect import describe_devices, detect_key, devices, find_device
from gm.errors import GmError, UsageError
from gm.lanes.protocol import (
    GROUP_HEADING,
    CaseGroup,
    Checkout,
    Order,
    Outcome,
    RunFolder,
    Text,
    WorkList,
    receive,
    send,
)
from gm.lanes.resume import environment_stamp, standing
from gm.result import Result
from gm.store.pending import CandidateFile, Pending
from gm.store.store import Store
from gm.workflows.check.diagnose import diagnose_work, require_fit_for_repro
from gm.workflows.check.suite import Work, check_work, find_work
from gm.workflows.pytest_child.run import check_owned_apart
from gm.workflows.request import Request, Shard


class _Reporter(ProgressLog):
    def __init__(self, run: RunFolder, shard: int) -> None:
        super().__init__(self.hears)
        self._run, self._shard = run, shard

    def hears(self, notice: str) -> None:
        send(self._run.notice(self._shard), Text(notice))


class _Loader(_Reporter):
    def runs(self, name: str | None) -> None:
        if name is None:
            self._run.loading(self._shard).unlink(missing_ok=True)
        else:
            send(self._run.loading(self._shard), Text(name))


def main(folder: str, shard: int) -> None:
    faulthandler.register(signal.SIGUSR1)
    _end_with_supervisor()
    run = RunFolder(Path(folder))
    order = receive(run.order, Order)
    assert order is not None
    try:
        store, device = Store(Project.at(Path(order.root))), _device(order, shard)
        with observed_by(_Loader(run, shard)):
            work = find_work(store, order.request.cases).having(order.request.forms).share(order.request.shard)
        require_fit_for_repro(work, order.request)
    except GmError as error:
        send(run.work_list(shard), WorkList(refusal=str(error)))
    else:
        with observed_by(_Reporter(run, shard)):
            if not _work(run, order, shard, store, device, work):
                os._exit(1)
    run.ended(shard).touch()
    os._exit(0)  # a thread that a case left behind must not keep the shard alive


def _work(run: RunFolder, order: Order, shard: int, store: Store, device: torch.device, work: Work) -> bool:
    """False if the rest needs a new process."""
    groups, key = work.groups(), detect_key(device, "fp32")
    listed = [CaseGroup(name, piece.names) for name, piece in groups.items()]
    shares = tuple(tuple(Shard(index + 1, order.shards).of(listed)) for index in range(order.shards))
    send(run.work_list(shard), WorkList(key=key, shares=shares, errors=tuple(work.errors)))
    request = msgspec.structs.replace(order.request, device=str(device), timeout=order.timeout)
    environment = environment_stamp(key)
    for group in shares[shard - 1]:
        kept = receive(run.outcome(group.name, kept=True), Outcome)
        if kept is not None and kept.environment == environment:
            send(run.outcome(group.name), kept)
        if run.outcome(group.name).exists():
            continue
        send(run.current(shard), group)
        print(f"\n{GROUP_HEADING}{group.name}", file=sys.stderr)
        results, damage = _check(store, groups[group.name], request, run), _damage(device)
        if damage and not any(result.status == "error" for result in results):
            results = [Result(case=case, precision=None, status="error", message=damage) for case in group.cases]
        if order.checkout:
            _stamp(results, order.checkout, Pending(run.pending))
        standings = tuple(standing(store, result) for result in results)
        send(
            run.outcome(group.name),
            Outcome(
                group=group.name, results=tuple(results), time=time.time(), environment=environment, standings=standings
            ),
        )
        if damage:
            return False
    return True


def _check(store: Store, piece: Work, request: Request, run: RunFolder) -> list[Result]:
    if request.evidence:
        results = diagnose_work(store, piece, request, None if request.repro is None else run.repro)
        return [_renamed(result, str(run.repro), request.repro or "") for result in results]
    if piece.owners:
        return check_owned_apart(store.project, request, piece.owners)
    return check_work(store, piece, request, lambda *_: None, lambda _: None)


def _stamp(results: list[Result], checkout: Checkout, pending: Pending) -> None:
    for path in {pending.folder / Path(name).name for result in results for name in result.candidates}:
        candidate = CandidateFile.open(path)
        provenance = msgspec.structs.replace(candidate.provenance, commit=checkout.commit, edits=checkout.edits)
        pending.add(candidate.load(), provenance, path)


def _renamed(result: Result, folder: str, callers: str) -> Result:
    """The caller moves the script, so what is said of it names the caller's folder."""
    return result.reworded(lambda text: text.replace(folder, callers))


def _device(order: Order, shard: int) -> torch.device:
    """Shards take turns among the GPUs that have the same key, unless one is named."""
    named = order.request.device
    first = find_device(order.selector, named)
    if first is None:
        raise UsageError(f"It should have {order.selector}, and it has {describe_devices()}.")
    if first.type != "cuda":
        return first
    alike = (
        [first]
        if ":" in (named or "")
        else [d for d in devices() if detect_key(d, "fp32") == detect_key(first, "fp32")]
    )
    device = alike[(shard - 1) % len(alike)]
    torch.cuda.set_device(device)
    return device


def _damage(device: torch.device) -> str | None:
    """After an illegal access or a failed assertion in a kernel, every later CUDA call in the process fails."""
    try:
        torch.ones(1, device=device).sum().item()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except Exception as error:
        return f"It left {device} unusable: {error}"
    return None


def _end_with_supervisor() -> None:
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()

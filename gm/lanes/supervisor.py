"""One shard, inside its lane. It runs no case itself, so it outlives a crash and starts a new worker after it."""

from __future__ import annotations

import collections
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from gm.lanes.portable.processes import describe_exit, signal_group
from gm.lanes.protocol import (
    GROUP_HEADING,
    LOG_LINES,
    CaseGroup,
    Order,
    Outcome,
    RunFolder,
    Text,
    WorkList,
    receive,
    send,
)
from gm.result import Result
from gm.workflows.crashes import is_plumbing

_POLL_SECONDS = 0.1  # small beside the two seconds that importing torch takes
_STARTUP_MINUTES = 10  # importing torch from a cold network disk can take minutes, whatever a case may take
_LAST_WORDS_SECONDS = 1  # for a stack dump, and for the rest of the output
_MEND_THE_FILE = "Mend the file, and run the same command again."


def main(folder: str, shard: int) -> None:
    run = RunFolder(Path(folder))
    order = receive(run.order, Order)
    if order is None or not Path(order.root).is_dir():
        sys.exit(f"This lane does not see the project's folder, or {folder}, under the same path as its caller.")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    while not run.ended(shard).exists():
        run.current(shard).unlink(missing_ok=True)
        ending, printed = _run_worker(run, order, shard)
        group = receive(run.current(shard), CaseGroup)
        if (file := receive(run.loading(shard), Text)) and not run.work_list(shard).exists():
            message = "\n".join([f"The worker {ending} while it imported this file, so it ran no case.", *printed])
            error = Result(case=file.text, precision=None, status="error", message=f"{message}\n{_MEND_THE_FILE}")
            send(run.work_list(shard), WorkList(errors=(error,)))
            sys.exit(f"The worker {ending} while it imported {file.text}.")
        if group is None and not run.ended(shard).exists():
            sys.exit(f"The worker {ending} while it was starting and loading the cases.")
        if group is not None and not run.outcome(group.name).exists():
            message = "\n".join([f"Its process {ending}.", *printed])
            results = tuple(Result(case=case, precision=None, status="error", message=message) for case in group.cases)
            send(run.outcome(group.name), Outcome(group=group.name, results=results, cut=True))


def _run_worker(run: RunFolder, order: Order, shard: int) -> tuple[str, list[str]]:
    """How the worker ended, and the last lines that it printed."""
    printed = collections.deque[str](maxlen=LOG_LINES)
    worker = subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", sys.argv[0], "worker", str(run.path), str(shard)],
        cwd=order.root,
        env=_environment(run, order),
        stdin=subprocess.PIPE,  # closes when this process dies, which ends the worker
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    relay = threading.Thread(target=_relay, args=(worker.stdout, printed), daemon=True)
    relay.start()
    try:
        ending = _watch(worker, run, order, shard)
    finally:
        signal_group(worker, signal.SIGKILL)
        worker.wait()
    relay.join(_LAST_WORDS_SECONDS)
    return ending, list(printed.copy())


def _environment(run: RunFolder, order: Order) -> dict[str, str]:
    """Workers keep the thread count of a plain run, on which the bytes depend, so idle threads must not spin."""
    sharing = {"OMP_WAIT_POLICY": "PASSIVE"} if order.shards > 1 else {}
    env = sharing | {name: value for name, value in os.environ.items() if name != "GM_DEVICE"} | order.env
    path = os.pathsep.join(filter(None, [sys.argv[0], env.get("PYTHONPATH")]))
    return env | {"PYTHONPATH": path, "GM_PENDING_DIR": str(run.pending)}


def _watch(worker: subprocess.Popen[bytes], run: RunFolder, order: Order, shard: int) -> str:
    group, since = None, time.monotonic()
    while worker.poll() is None:
        if run.stop.exists() or not run.order.exists():
            sys.exit("The caller stopped this shard.")
        if (now := receive(run.current(shard), CaseGroup)) != group:
            group, since = now, time.monotonic()
        limit = order.timeout and (order.timeout if group else max(order.timeout, _STARTUP_MINUTES))
        if limit and time.monotonic() - since > limit * 60:
            worker.send_signal(signal.SIGUSR1)  # it prints where it hangs
            time.sleep(_LAST_WORDS_SECONDS)
            return f"was stopped at the time limit of {limit:g} minutes"
        time.sleep(_POLL_SECONDS)
    return describe_exit(worker.returncode)


def _relay(lines: Iterable[bytes], printed: collections.deque[str]) -> None:
    for line in lines:
        text = line.decode(errors="replace").rstrip()
        if text.startswith(GROUP_HEADING):
            printed.clear()
        elif text and not is_plumbing(text, own_code=sys.argv[0]):
            printed.append(text)
        with contextlib.suppress(OSError):
            os.write(1, line)

"""The process of one pass. Its arguments are the folder of its files, and a descriptor that leads to gm."""

from __future__ import annotations

import importlib
import os
import runpy
import signal
import sys
import threading
import traceback
from pathlib import Path

import torch

from gm.errors import GmError
from gm.run.blame import GM, Unavailable, is_theirs, theirs
from gm.run.runner import Runner
from gm.run.scripts.found import FoundParts
from gm.run.scripts.script import Script
from gm.run.scripts.wire import JOB, REPLY, Job, Reply, receive, send
from gm.run.state.generators import seed_globals


class _Here(Runner):
    def __init__(self, job: Job, lifeline: int) -> None:
        self._found, self._job, self._lifeline = FoundParts(), job, lifeline
        super().__init__(_Program(job.script), (), job.options, job.device, parts=self._found)
        self._prepare_for_steps(job.step_end)
        self._devices: set[str] = set()
        self.draws, self._draws_in_attention = "portable", job.draws_in_attention

    def reply(self) -> Reply:
        within = self._job.within
        seed_globals()
        with self._found.watched():
            outputs = self._pass(self._job.flags, within=within)[1]
        draws = self.first_draw, self.unportable, self._draws_in_attention
        return Reply(outputs, within, self._found.outline(), self._devices, *draws, self.has_compiled_code)

    def _step(self) -> None:
        """Lightning moves its model back to the CPU in the end."""
        self._found.has_stepped = True
        self._devices |= {each.device.type for each in self._found.state().values()}
        os.write(self._lifeline, b".")


class _Program:
    """As Python would start it."""

    def __init__(self, script: Script) -> None:
        self._script = script

    def __call__(self) -> None:
        script = self._script
        sys.argv = list(script.words[script.is_module :])
        sys.path.insert(0, str(Path.cwd() if script.is_module else Path(script.name).resolve().parent))
        try:
            if script.is_module:
                theirs(runpy.run_module, script.name, run_name="__main__", alter_sys=True)
            else:
                theirs(runpy.run_path, script.name, run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise


def _end_with_gm(lifeline: int) -> None:
    """gm never writes, so this returns when its process is gone."""
    try:
        os.read(lifeline, 1)
    finally:
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    folder, lifeline = Path(sys.argv[1]), int(sys.argv[2])
    threading.Thread(target=_end_with_gm, args=(lifeline,), daemon=True).start()
    if hasattr(torch, "compile"):
        importlib.import_module("torch._dynamo")  # or gm could not tell it to run eagerly
    try:
        send(folder / REPLY, _Here(receive(folder / JOB), lifeline).reply())
    except Exception as error:
        if is_theirs(error):
            _show(error)
            sys.exit(1)
        is_for_people = isinstance(error, (GmError, Unavailable))
        send(folder / REPLY, error if is_for_people else RuntimeError(traceback.format_exc()))


def _show(error: Exception) -> None:
    """As if gm were not there."""
    report = traceback.TracebackException.from_exception(error)
    own = [frame for frame in report.stack if not frame.filename.startswith(GM) and "runpy" not in frame.filename]
    report.stack = traceback.StackSummary.from_list(own)
    print("".join(report.format()), file=sys.stderr)

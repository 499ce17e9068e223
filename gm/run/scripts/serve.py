"""One rank of one pass, in the process of the script."""

from __future__ import annotations

import runpy
import socket
import sys
import traceback
from pathlib import Path

from gm.errors import GmError
from gm.run.blame import GM, Unavailable, is_theirs, theirs
from gm.run.runner import Runner
from gm.run.scripts.found import FoundParts
from gm.run.scripts.script import Script
from gm.run.scripts.wire import STEP, Folder, Job, Reply, receive, send
from gm.run.state.generators import seed_globals
from gm.run.steps.updates import Updates
from gm.run.trace.prints import StepOutputs


class _Here(Runner):
    def __init__(self, job: Job, rank: int, control: socket.socket) -> None:
        self._found, self._job, self._rank, self._control = FoundParts(), job, rank, control
        super().__init__(_Program(job.script), (), job.options, job.device, parts=self._found)
        self._prepare_for_steps(job.step_end)
        self._devices: set[str] = set()
        self.draws, self._draws_in_attention = "portable", job.draws_in_attention

    def reply(self) -> Reply:
        within = [each.on_rank(self._rank) for each in self._job.within]
        seed_globals(self._rank)  # ranks that no seed or broadcast brings together differ, as under torchrun
        with self._found.watched():
            outputs = self._pass(self._job.flags, within=list(filter(None, within)))[1]
        assert isinstance(outputs, StepOutputs)
        draws = self.first_draw, self.unportable, self._draws_in_attention
        return Reply(outputs, within, self._found.outline(), self._devices, *draws, self.has_compiled_code)

    def _step(self) -> None:
        """Lightning moves its model back to the CPU in the end."""
        self._found.has_stepped = True
        self._devices |= {each.device.type for each in self._found.state().values()}
        if not self._rank:
            self._control.sendall(STEP)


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
                theirs(runpy.run_path, str(Path(script.name).absolute()), run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise


def serve(folder: Folder, rank: int, control: socket.socket) -> None:
    try:
        send(folder.reply(rank), _Here(receive(folder.job), rank, control).reply())
    except Updates as found:
        send(folder.reply(rank), found)
        sys.exit(1)
    except Exception as error:
        if is_theirs(error):
            _show(error)
            sys.exit(1)
        is_for_people = isinstance(error, (GmError, Unavailable))
        send(folder.reply(rank), error if is_for_people else RuntimeError(traceback.format_exc()))
        sys.exit(1)


def _show(error: Exception) -> None:
    """As if gm were not there."""
    report = traceback.TracebackException.from_exception(error)
    own = [frame for frame in report.stack if not frame.filename.startswith(GM) and "runpy" not in frame.filename]
    report.stack = traceback.StackSummary.from_list(own)
    print("".join(report.format()), file=sys.stderr)

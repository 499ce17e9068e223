"""Running a script again and again, as gm runs a model."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from gm.activity import advance
from gm.compare.outputs import Outputs
from gm.environment.detect import CPU
from gm.environment.flags import STRICT, Flags
from gm.errors import UsageError
from gm.run.blame import Unavailable
from gm.run.inputs import Change
from gm.run.options import Options
from gm.run.runner import Context, RealPass, Runner
from gm.run.scripts.process import ScriptError, ScriptHangs, in_a_process
from gm.run.scripts.script import TEMPORARY, Script
from gm.run.scripts.wire import Job, Reply
from gm.run.steps.drive import NoSteps
from gm.run.stream import Interceptor, Values
from gm.schema import Draws

_TO_REPORT = 0.1  # of the time that is left, so that the error has the script's output


class ScriptRunner(Runner):
    """Its `parts` have names and no tensors. All its passes have portable draws, since it makes its own weights."""

    unrewound = (
        "It may read files that an earlier pass has left, such as a checkpoint, or draw from a generator without a "
        f"seed. Give it `{TEMPORARY}` as its folder, which is new in each pass."
    )

    def __init__(self, script: Script, options: Options, device: torch.device, deadline: float | None) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        if not script.is_module and not Path(script.name).exists():
            raise UsageError(f"There is no {script.name} in {Path.cwd()}. Give a script's path from there.")
        if options.backward:
            raise UsageError("A script computes its own gradients. Remove `backward=True`.")
        super().__init__(print, (), options, device)
        self._script, self._deadline = script, deadline and deadline - _TO_REPORT * (deadline - time.monotonic())
        self._prepare_for_steps("update")

    def run(self, flags: Flags) -> RealPass:
        """The first pass shows what ends a step, and which device the script chooses."""
        was_plain = self._draws_in_attention
        try:
            reply = self._in_a_process(flags, self.device, ())
        except NoSteps:
            if self.step_end == "call":
                problem = "steps no optimizer and calls no module with weights, so gm has nothing to check"
                raise UsageError(f"{self._script.name} {problem}. Only its own process is followed.") from None
            self.step_end = "call"
            return self.run(flags)
        self.parts, self.draws, self.reach.is_compiled = reply.outline.parts(), "portable", reply.has_compiled_code
        self.device = CPU if reply.devices == {"cpu"} else self.device
        return self.run(flags) if self._draws_in_attention != was_plain else RealPass(flags, None, reply.outputs, None)

    def with_draws(self, ordinary: RealPass, kind: Draws) -> RealPass:
        return ordinary

    def again(
        self,
        flags: Flags = STRICT,
        *,
        device: torch.device | None = None,
        within: Sequence[Context] = (),
        change: Change | None = None,
        compiled: bool = False,
    ) -> Outputs:
        """A script has no inputs to `change`, and its compiled code runs eagerly."""
        interceptors = [each for each in within if isinstance(each, Interceptor)]
        if len(interceptors) < len(within):
            raise Unavailable("a script runs in a process of its own")
        try:
            return self._in_a_process(flags, device or self.device, interceptors).outputs
        except ScriptHangs:
            raise
        except ScriptError as error:
            lines = str(error).splitlines()
            raise Unavailable(lines[-1] if len(lines) > 1 else lines[0]) from error

    def _in_a_process(self, flags: Flags, device: torch.device, within: Sequence[Interceptor]) -> Reply:
        assert self.step_end is not None
        self.passes += 1
        self.clock.start("float64" if any(isinstance(each, Values) for each in within) else "real")
        advance(self.clock)
        job = Job(self._script, self.options, flags, device, self.step_end, within, self._draws_in_attention)
        try:
            reply = in_a_process(job, self._step, self._deadline)
        except NoSteps:
            if self.draws:  # an earlier pass has had some
                raise UsageError(f"{self._script.name} takes no step in a second pass. {self.unrewound}") from None
            raise
        self.clock.end()
        for own, returned in zip(within, reply.within, strict=True):
            vars(own).update(vars(returned))
        self.first_draw, self.unportable = self.first_draw or reply.first_draw, self.unportable or reply.unportable
        self._draws_in_attention = reply.draws_in_attention
        return reply

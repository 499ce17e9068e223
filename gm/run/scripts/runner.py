"""Running a script again and again, as gm runs a model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from gm.activity import advance
from gm.compare.outputs import Outputs
from gm.environment.detect import CPU
from gm.environment.flags import STRICT, Flags
from gm.errors import GmError, UsageError
from gm.run.blame import Unavailable
from gm.run.inputs import Change
from gm.run.options import Options
from gm.run.runner import Context, Examined, RealPass, Runner
from gm.run.scripts.process import Processes, ScriptError, ScriptHangs
from gm.run.scripts.ranks import joined
from gm.run.scripts.script import TEMPORARY, Script
from gm.run.scripts.wire import Job, Reply
from gm.run.steps.drive import NoSteps
from gm.run.steps.updates import Updates
from gm.run.stream import Interceptor, Values
from gm.schema import Draws


class ScriptRunner(Runner):
    """Its `parts` have names and no tensors. All its passes have portable draws, since it makes its own weights."""

    starts_slowly, lacks_gpus = True, False
    unrewound = (
        "It may read files that an earlier pass has left, such as a checkpoint, or draw from a generator without a "
        f"seed. Give it `{TEMPORARY}` as its folder, which is new in each pass."
    )

    def __init__(
        self, script: Script, options: Options, device: torch.device, processes: Processes, *, is_foreign: bool = False
    ) -> None:
        """`is_foreign` says that the golden is another script's."""
        if not hasattr(os, "fork"):
            raise UsageError("gm cannot start a script on this system. Use Linux, macOS or WSL.")
        if not script.is_module and not Path(script.name).exists():
            how = 'Give its path from there and then each argument, as in `gm.Script("train.py", "--steps", "8")`.'
            raise UsageError(f"There is no {script.name} in {Path.cwd()}. {how}")
        if options.backward:
            raise UsageError("A script computes its own gradients. Remove `backward=True`.")
        super().__init__(print, (), options, device)
        self.script, self._is_foreign = script, is_foreign
        self.processes = processes
        if device.type != "cpu" and script.processes > max(1, torch.cuda.device_count()):
            self.device, self.lacks_gpus = CPU, True  # NCCL gives each rank one of its own
        self._prepare_for_steps("either")

    @property
    def may_call_kernels(self) -> bool:
        """Those that this process has declared are not the script's."""
        return False

    def run(self, flags: Flags, within: Sequence[Interceptor] = ()) -> RealPass:
        """The first pass shows what ends a step, and which device the script chooses."""
        was_plain = self._draws_in_attention
        try:
            replies = self._pass_of(flags, self.device, within)
        except (NoSteps, Updates) as found:
            if self.step_end != "either":
                problem = "steps no optimizer and calls no module with weights, so gm has nothing to check"
                ranks = "If it starts other processes to do that, let gm start them with `processes`."
                raise UsageError(f"{self.script.name} {problem}. {ranks}") from None
            self.step_end = "call" if isinstance(found, NoSteps) else "update"
            return self.run(flags, within)
        except Unavailable as error:
            raise GmError(f"gm cannot follow {self.script.name}: {error}.") from error
        first = replies[0]
        self.parts, self.draws, self.reach.is_compiled = first.outline.parts(), "portable", first.has_compiled_code
        self.step_end = "update" if first.outputs.returns else "call"
        self.device = CPU if first.devices == {"cpu"} else self.device
        if self._draws_in_attention != was_plain:
            return self.run(flags, within)
        return RealPass(flags, None, self._taken(replies, within), None)

    def with_draws(self, ordinary: RealPass, kind: Draws, examined: Examined | None = None) -> RealPass:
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
            return self._taken(self._pass_of(flags, device or self.device, interceptors), interceptors)
        except ScriptHangs:
            raise
        except ScriptError as error:
            lines = str(error).splitlines()
            raise Unavailable(lines[-1] if len(lines) > 1 else lines[0]) from error

    def _pass_of(self, flags: Flags, device: torch.device, within: Sequence[Interceptor]) -> list[Reply]:
        assert self.step_end is not None
        self.passes += 1
        self.clock.start("float64" if any(isinstance(each, Values) for each in within) else "real")
        advance(self.clock)
        job = Job(self.script, self.options, flags, device, self.step_end, within, self._draws_in_attention)
        try:
            replies = self.processes.run(job, self._step)
        except (NoSteps, Updates):
            if self.draws:  # an earlier pass has had other steps
                raise UsageError(f"{self.script.name} takes other steps in a second pass. {self.unrewound}") from None
            raise
        self.clock.end()
        for reply in replies:
            self.first_draw, self.unportable = self.first_draw or reply.first_draw, self.unportable or reply.unportable
            self._draws_in_attention |= reply.draws_in_attention
        return replies

    def _taken(self, replies: Sequence[Reply], within: Sequence[Interceptor]) -> Outputs:
        for own, first, *others in zip(within, *(reply.within for reply in replies), strict=True):
            vars(own).update(vars(first))
            for other in filter(None, others):
                own.join(other)
        return dataclasses.replace(joined([reply.outputs for reply in replies]), is_foreign=self._is_foreign)

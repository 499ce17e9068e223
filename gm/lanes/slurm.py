"""Shards as one Slurm job array, submitted through submitit."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gm.errors import UsageError
from gm.lanes.protocol import RunFolder

_DEFAULT_MINUTES = 60  # submitit's own default, 5, is too short for a share of real models
_SLOWEST_POLL_SECONDS = 30  # squeue's manual asks programs to call it sparingly
_DISK_LAG_SECONDS = 60  # how long NFS may cache a folder's listing by default
_SILENT_SECONDS = 1_800  # of failed queries: a controller that restarts is back well before
_ENDINGS = {
    "COMPLETED": "ended",
    "FAILED": "failed",
    "CANCELLED": "was cancelled",
    "TIMEOUT": "ran past its time limit",
    "DEADLINE": "ran past its deadline",
    "OUT_OF_MEMORY": "ran out of memory",
    "NODE_FAIL": "lost its node",
    "BOOT_FAIL": "lost its node",
    "PREEMPTED": "was preempted",
    "GONE": "left the queue",
    "UNKNOWN": "could not be followed, since squeue keeps failing",
}


class SlurmArray:
    def __init__(
        self, commands: Sequence[Sequence[str]], run: RunFolder, root: Path, name: str, options: Mapping[str, object]
    ) -> None:
        try:
            import submitit
        except ImportError as error:
            raise UsageError("A lane on Slurm needs submitit. Install gm with its `slurm` extra.") from error
        if absent := [tool for tool in ("sbatch", "squeue", "scancel", "srun") if not shutil.which(tool)]:
            raise UsageError(f"It runs on Slurm, and there is no {absent[0]} here. Run gm on a login node.")
        options = {
            option.lstrip("-").replace("-", "_"): value for option, value in options.items() if value is not False
        }
        setup = options.pop("setup", ())
        if taken := sorted(options.keys() & {"array", "output", "error", "wrap"}):
            raise UsageError(f"gm sets sbatch's `{taken[0]}` itself. Remove it from the lane's `slurm`.")
        cluster = options.get("clusters") or os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS") or ""
        cluster = ",".join(cluster) if isinstance(cluster, tuple) else str(cluster)
        if "," in cluster or cluster == "all":
            raise UsageError("gm follows a job by its number, on one cluster. Name one as `clusters` in its `slurm`.")
        self._cluster = [f"--clusters={cluster}"] * bool(cluster)
        executor = submitit.SlurmExecutor(run.path / "slurm")
        executor.update_parameters(
            job_name=f"gm-{name}",
            time=_DEFAULT_MINUTES,
            wckey=None,
            stderr_to_stdout=True,
            use_srun=False,  # a job step would get submitit's warning signal, and die before its time is up
            setup=list(setup) if isinstance(setup, tuple) else [str(setup)],
            additional_parameters={"chdir": root}
            | {option: ",".join(value) if isinstance(value, tuple) else value for option, value in options.items()},
        )
        try:  # each task becomes its command, so a lane needs no submitit and can be another Python
            self._jobs = executor.map_array(os.execvp, [command[0] for command in commands], list(map(list, commands)))
        except submitit.core.utils.FailedJobError as error:
            raise UsageError(f"sbatch refused the job. Check the lane's `slurm`.\n{error}".strip()) from error
        self.id: str = self._jobs[0].job_id.partition("_")[0]
        self._run, self._started, self._asked = run, time.monotonic(), 0.0
        self._answered = self._started
        self._states: dict[str, str] = {}
        self._completed: dict[int, float] = {}

    def log(self, shard: int) -> Path:
        return Path(self._jobs[shard - 1].paths.stdout)

    def ending(self, shard: int) -> str | None:
        self._refresh()
        job = self._jobs[shard - 1].job_id
        state = self._states.get(job, "PENDING")
        if state in ("COMPLETED", "GONE") and not self._run.ended(shard).exists():
            since = self._completed.setdefault(shard, time.monotonic())
            if time.monotonic() - since < _DISK_LAG_SECONDS:
                return None
        return f"{_ENDINGS[state]} (Slurm job {job}, {state})" if state in _ENDINGS else None

    def cancel(self) -> None:
        if any(self._states.get(job.job_id) not in _ENDINGS.keys() - {"UNKNOWN"} for job in self._jobs):
            self._ask("scancel", self.id)

    def _ask(self, tool: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        """A user's own filters, such as SQUEUE_PARTITION, would hide the job."""
        env = {name: value for name, value in os.environ.items() if not name.startswith(f"{tool.upper()}_")}
        command = [tool, *self._cluster, *arguments]
        return subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True
        )

    def _refresh(self) -> None:
        """submitit asks sacct, which knows nothing on a cluster without accounting. A failed query is tried again."""
        now = time.monotonic()
        if now - self._asked < min(1 + (now - self._started) / 20, _SLOWEST_POLL_SECONDS):
            return
        self._asked = now
        done = self._ask(
            "squeue", "--noheader", "--array", "--all", "--states=all", "--format=%i %T", f"--jobs={self.id}"
        )
        is_answer = done.returncode == 0 or "Invalid job id" in done.stderr
        self._answered = now if is_answer else self._answered
        if is_answer or now - self._answered > _SILENT_SECONDS:
            listed = dict(line.strip().partition(" ")[::2] for line in done.stdout.splitlines())
            for job in (job.job_id for job in self._jobs if self._states.get(job.job_id) not in _ENDINGS):
                self._states[job] = listed.get(job, "GONE") if is_answer else "UNKNOWN"

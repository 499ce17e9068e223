"""Whether a case repeats under deterministic algorithms, in a process that cuBLAS was set up for from the start."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import torch

from gm.cases.build import built
from gm.cases.discover import case_at
from gm.compare.comparators.base import tensors_of
from gm.diagnosis.nondeterministic import deterministic_algorithms
from gm.environment.flags import Flags
from gm.key import Precision, parse_precision
from gm.tensors.kinds import bits_of

_REPEATS, _DIFFERS = 10, 11  # exit codes that neither Python nor a signal gives


def repeats_in_subprocess(root: Path, case: str, device: torch.device, precision: Precision) -> bool | None:
    """None if the process could not tell."""
    done = subprocess.run(
        [sys.executable, "-m", __name__, str(root), case, str(device), precision],
        env={**os.environ, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    return {_REPEATS: True, _DIFFERS: False}.get(done.returncode)


def _main(root: str, name: str, device: str, precision: str) -> int:
    case = case_at(Path(root), name)
    with built(case, torch.device(device)) as runner, deterministic_algorithms():
        first, second = (runner.run(Flags.of(parse_precision(precision))).outputs for _ in "12")
    pairs = (
        zip(*(tensors_of(o.fields).values() for o in pair), strict=True) for pair in zip(first, second, strict=True)
    )
    return _REPEATS if all(_is_same(a, b) for tensors in pairs for a, b in tensors) else _DIFFERS


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """By their bits, so that a NaN repeats too."""
    return torch.equal(bits_of(first), bits_of(second))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))

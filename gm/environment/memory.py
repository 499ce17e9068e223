"""Whether a copy of a model fits. On a CPU, asking for too much gets the process killed, with no error to catch."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import psutil
import torch

_HEADROOM = 1.5  # for the activations beside the weights


def fits(size: int, device: torch.device) -> bool:
    return size * _HEADROOM <= free_bytes(device)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit; the file says "max" if there is none
        group = Path("/sys/fs/cgroup")
        in_use = re.search(r"^anon (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
        free = min(free, int((group / "memory.max").read_text()) - (int(in_use[1]) if in_use else 0))
    return free

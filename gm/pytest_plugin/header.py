"""The key for pytest's header, found without importing torch. The summary gives the keys that were really probed."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import os
import subprocess
from pathlib import Path

from gm.key import cpu_architecture, public_version
from gm.workflows.orphans.source import nodes_in

_QUERY_SECONDS = 5  # nvidia-smi answers in well under that, or is hung


def header() -> str:
    build = _torch_build()
    if "__version__" not in build:
        return "gm: torch is not installed"
    torch = f"torch {public_version(build['__version__'])}"
    sm = _first_gpu() if "cuda" in build and os.environ.get("GM_DEVICE", "cuda").startswith("cuda") else None
    return f"gm: cuda {sm}, {torch}, CUDA {build['cuda']}" if sm else f"gm: cpu {cpu_architecture()}, {torch}"


def _torch_build() -> dict[str, str]:
    """The strings that torch's `version.py` sets."""
    spec, found = importlib.util.find_spec("torch"), {}
    for node in nodes_in(Path(spec.origin).with_name("version.py")) if spec and spec.origin else ():
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(str(text))):
                found[name] = text
            case ast.AnnAssign(ast.Name(name), _, ast.Constant(str(text))):
                found[name] = text
    return found


def _first_gpu() -> str | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    if visible in ("", "-1"):
        return None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", f"--id={visible}", "--query-gpu=compute_cap", "--format=csv,noheader"]
        printed = subprocess.check_output(query, text=True, timeout=_QUERY_SECONDS, stderr=subprocess.DEVNULL)
        return f"sm_{printed.strip().replace('.', '')}"
    return None

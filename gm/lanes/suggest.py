"""The lane to paste when none fits."""

from __future__ import annotations

import json
import re

from gm.key import version_order
from gm.requirement import Selector, is_release

_INDEX = "https://download.pytorch.org/whl/"
# CUDA: torch and torchvision of one release that PyTorch published for it. Each has wheels for Python 3.10.
_BUILDS = {
    "11.6": ("1.13.1", "0.14.1"),
    "11.7": ("1.13.1", "0.14.1"),
    "11.8": ("2.6.0", "0.21.0"),
    "12.1": ("2.5.1", "0.20.1"),
    "12.4": ("2.6.0", "0.21.0"),
    "12.6": ("2.9.1", "0.24.1"),
    "12.8": ("2.9.1", "0.24.1"),
    "12.9": ("2.8.0", "0.23.0"),
    "13.0": ("2.9.1", "0.24.1"),
}
_OLDEST_TORCH = "1.13"


def lane_to_paste(asked: Selector) -> str:
    if asked.torch and not is_release(_OLDEST_TORCH, asked.torch) and _is_older(asked.torch, _OLDEST_TORCH):
        return f"gm runs on torch {_OLDEST_TORCH} and later."
    settings, note = _settings(asked)
    name = (asked.cuda and f"cu{asked.cuda}") or asked.sm or (asked.torch and f"torch{asked.torch}") or "mine"
    lines = [f"{setting} = {json.dumps(value)}" for setting, value in settings.items() if value]
    if asked.needs_gpu:
        lines.append('# ssh = "user@host"           # if the GPU is in another machine')
        lines.append('# slurm = { gres = "gpu:1" }  # or in a cluster')
    title = f"[tool.gm.lanes.{re.sub(r'[._]', '', name)}]"
    return "\n".join([f"{note}Add a lane to pyproject.toml:", "", title, *lines])


def _settings(asked: Selector) -> tuple[dict[str, object], str]:
    claims: dict[str, object] = {"cuda": asked.cuda, "sm": asked.sm, "torch": asked.torch}
    own = claims | {"python": "/path/to/env/bin/python"}
    if not asked.cuda:
        pin = f"torch=={asked.torch}{'.*' * (asked.torch.count('.') < 2)}"
        python = "3.10" if _is_older(asked.torch, "2.10") else ""  # old releases have no wheels for new Pythons
        return (claims | {"requirements": [pin, "torchvision"], "python-version": python} if asked.torch else own), ""
    fitting = [c for c, (torch, _) in _BUILDS.items() if is_release(c, asked.cuda) and is_release(torch, asked.torch)]
    if not fitting:
        known = ", ".join(f"{cuda} (torch {torch})" for cuda, (torch, _) in _BUILDS.items())
        return own, f"gm knows of published builds for CUDA {known}. For another, name a Python that has it. "
    cuda = fitting[-1]
    tag, (torch, vision) = "cu" + cuda.replace(".", ""), _BUILDS[cuda]
    requirements = [f"torch=={torch}+{tag}", f"torchvision=={vision}+{tag}"]
    return claims | {"cuda": cuda, "requirements": requirements, "index": _INDEX + tag, "python-version": "3.10"}, ""


def _is_older(version: str, than: str) -> bool:
    return "." in version and version_order(version) < version_order(than)

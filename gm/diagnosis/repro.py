"""A script and its tensors that show a `backend` fault with torch and safetensors alone."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from gm.diagnosis.operators import worst_operator
from gm.diagnosis.switches import SWITCHES
from gm.environment.flags import Flags
from gm.errors import UsageError
from gm.key import Key
from gm.run.runner import Runner

_SCRIPT = '''\
"""{call} differs from float64 on {environment}.

Run it with `python repro.py`. It exits with 1 while the difference is there.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
{imports}
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_tf32 = False
saved = load_file(str(Path(__file__).with_name("tensors.safetensors")))


def run(device, dtype=None):
    t = {{name: x.to(device, dtype if x.is_floating_point() else None, copy=True) for name, x in saved.items()}}
    with torch.no_grad():
        result = {call}({arguments})
    results = [x for x in (result if isinstance(result, (tuple, list)) else [result]) if torch.is_tensor(x)]
    return results[{result}]


def error(name, result):
    relative = float((result.cpu() - exact).nan_to_num(0, 0, 0).norm() / exact.nan_to_num(0, 0, 0).norm())
    print(f"{{name}}: largest error {{float((result.cpu() - exact).abs().max()):.2g}}, relative {{relative:.2g}}")
    return relative > 32 * torch.finfo(result.dtype).eps


print("torch", torch.__version__)
exact = run("cpu", torch.float64)
{cpu}differs = error({device!r}, run({device!r}))
{cure}sys.exit(differs)
'''


def write_repro(folder: Path, runner: Runner, flags: Flags, key: Key, where: str | None) -> Path:
    suspect = worst_operator(runner, flags)
    if suspect is None:
        raise UsageError("No single operator differs from float64, so there is no short script that shows the fault.")
    tensors: dict[str, Tensor] = {}
    arguments = [_code(value, tensors) for value in suspect.args]
    arguments += [f"{name}={_code(value, tensors)}" for name, value in suspect.kwargs.items()]
    # The fused path is one operator of its own, which no switch changes.
    cures = [s for s in SWITCHES if (where or "").startswith(s.name) and "fused" not in s.name]
    device = runner.device.type
    library = suspect.call.split(".")[2] if suspect.call.startswith("torch.ops.") else "aten"
    script = _SCRIPT.format(
        call=suspect.call,
        environment=key.environment,
        imports="" if library == "aten" else f"import {library}\n",
        arguments=", ".join(arguments),
        result=suspect.result,
        device=device,
        cpu="" if device == "cpu" else 'error("cpu", run("cpu"))\n',
        cure="".join(f"{s.code}\nerror({f'without {s.name}'!r}, run({device!r}))\n" for s in cures),
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tensors.safetensors").write_bytes(safetensors.torch.save(tensors))
        (folder / "repro.py").write_text(script, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"The script could not be written to {folder}: {error.strerror}.") from error
    return folder / "repro.py"


def _code(value: Any, tensors: dict[str, Tensor]) -> str:
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.clone(memory_format=torch.contiguous_format)
        return f't["{name}"]'
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(_code(item, tensors) for item in value)}]"
    if isinstance(value, torch.device):
        return "device"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)

"""A script and its tensors that show a `backend` fault: one call of an operator, or of a module, against float64."""

from __future__ import annotations

import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from gm.diagnosis.kernel_repro import SHOWS, kernel_script
from gm.diagnosis.switches import SWITCHES
from gm.environment.flags import Flags
from gm.errors import UsageError
from gm.judge.faults import OperatorFault
from gm.judge.kernels.findings import Biases
from gm.judge.operators import unsound_operators
from gm.key import Key
from gm.limits import MODULE, TF32_UNIT
from gm.result import Diagnosis
from gm.run.runner import Runner
from gm.run.stream import Crossing, Interceptor
from gm.schema import RelativeError
from gm.tensors.kinds import SIXTEEN_BITS, unit_of
from gm.tensors.tree import items_of, mapped

_SCRIPT = '''\
"""{title} differs from float64 on {environment}.

Run it with `python repro.py`. It exits with 1 while the difference is there.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

torch.backends.cudnn.allow_tf32 = {flags.cudnn_tf32}
torch.set_float32_matmul_precision({flags.matmul!r})
saved = load_file(str(Path(__file__).with_name("tensors.safetensors")))
{setup}

def run(device, dtype=None):
    t = {{name: x.to(device, dtype if x.is_floating_point() else None, copy=True) for name, x in saved.items()}}
    with torch.no_grad(){autocast}:
        return floats({call}({arguments}))[{result}].cpu()


def floats(value):
    if isinstance(value, (tuple, list, dict)):
        return [x for item in (value.values() if isinstance(value, dict) else value) for x in floats(item)]
    return [value] if torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()) else []


def differs(name, result):
    error, size = (result - exact)[exact.isfinite()].abs(), exact[exact.isfinite()].abs()
    rms = float(error.norm() / size.norm())
    worst = float((error / (size + size.square().mean().sqrt())).max())
    is_off = not (rms <= {limit.rms:.2g} and worst <= {limit.worst:.2g})
    verdict = "{shows}" if is_off else "agrees"
    print(f"{{name}}: largest error {{float(error.max()):.2g}}, relative {{rms:.2g}}: {{verdict}}")
    return is_off


print("torch", torch.__version__)
try:
    exact = run("cpu", torch.float64)
except RuntimeError:  # there is no such kernel for the CPU
    exact = run({device!r}, torch.float64)
is_off = differs({device!r}, run({device!r}))
{cure}sys.exit(is_off)
'''
_CASE = """
from gm.cases.for_scripts import modules_of  # the fault is in the project's own code, which the case file loads

with torch.backends.__allow_nonbracketed_mutation():  # the flags stay free, whatever the case imports
    modules = modules_of({root!r}, {case!r})
"""


@dataclass(frozen=True)
class CaseAddress:
    """The case that builds a model again."""

    root: Path
    case: str


@dataclass(frozen=True)
class _Shown:
    title: str
    call: str  # as Python
    args: Any
    kwargs: dict[str, Any]
    result: int
    limit: RelativeError
    autocast: str = ""


def write_repro(
    folder: Path,
    runner: Runner,
    flags: Flags,
    key: Key,
    diagnosis: Diagnosis,
    source: CaseAddress | None = None,
    recorded: Biases | None = None,
) -> Path:
    """A script for the kernel or the operator at fault, or else for the module that the diagnosis names."""
    if shown := kernel_script(runner, flags, key, recorded or {}, (str(source.root), source.case) if source else None):
        return _write(folder, *shown)
    repro = _Repro(folder, runner, flags, key, source)
    for exact_on_cpu in dict.fromkeys([False, runner.device.type != "cpu"]):
        if faults := unsound_operators(runner, flags, exact_on_cpu=exact_on_cpu):
            named = (fault for fault in faults if fault.operator == diagnosis.operator)
            return repro.of_operator(next(named, faults[0]), diagnosis.switch)
    if diagnosis.module is None:
        raise UsageError("No script was written: no single operator or module differs from float64.")
    dtypes = [flags.autocast, *(tensor.dtype for tensor in runner.parts.state().values())]
    unit = max((unit_of(dtype) for dtype in dtypes if dtype in SIXTEEN_BITS), default=TF32_UNIT * flags.cudnn_tf32)
    return repro.of_module(diagnosis.module, MODULE.floor(unit), diagnosis.switch)


class _Repro:
    def __init__(self, folder: Path, runner: Runner, flags: Flags, key: Key, source: CaseAddress | None) -> None:
        self._folder, self._runner, self._flags, self._key, self._source = folder, runner, flags, key, source

    def of_operator(self, fault: OperatorFault, switch: str | None) -> Path:
        call = fault.call
        shown = _Shown(call.operator.code, call.operator.code, call.args, call.kwargs, fault.result, fault.limit)
        library = call.operator.label.partition(".")[0]
        is_package = library != "aten" and library in sys.modules
        return self._first_that_shows(shown, [f"import {library}\n" * is_package, *self._case_setup()], switch)

    def of_module(self, label: str, limit: RelativeError, switch: str | None) -> Path:
        name = label if label in self._runner.parts.modules() else ""
        inputs = _Inputs(name)
        self._runner.again(self._flags, within=[inputs])
        if self._source is None or inputs.value is None:
            raise UsageError("No script was written: no single operator is at fault, and a module's needs a case file.")
        dtype, kind = self._flags.autocast, self._runner.device.type
        autocast = f", torch.autocast({kind!r}, {dtype}, enabled=dtype is None)" if dtype else ""
        call = f"modules(device, dtype)[{name!r}]"
        shown = _Shown(f"The module {label}", call, *inputs.value, 0, limit, autocast)
        return self._first_that_shows(shown, self._case_setup(), switch)

    def _case_setup(self) -> list[str]:
        return [_CASE.format(root=str(self._source.root), case=self._source.case)] if self._source else []

    def _first_that_shows(self, shown: _Shown, setups: list[str], switch: str | None) -> Path:
        tensors = dict[str, Tensor]()
        arguments = [_code(value, tensors) for value in shown.args]
        arguments += [f"{name}={_code(value, tensors)}" for name, value in shown.kwargs.items()]
        device = self._runner.device.type
        cures = [s for s in SWITCHES if s.name == switch and not s.is_one_operator]
        texts = [
            _SCRIPT.format(
                **vars(shown),
                environment=self._key.environment,
                flags=self._flags,
                setup=setup,
                arguments=", ".join(arguments),
                shows=SHOWS,
                device=device,
                cure="".join(f"{s.code}\ndiffers({f'without {s.name}'!r}, run({device!r}))\n" for s in cures),
            )
            for setup in setups
        ]
        return _write(self._folder, texts, tensors)


def _write(folder: Path, texts: list[str], tensors: dict[str, Tensor]) -> Path:
    """Each script is run, and the first that shows the fault stays."""
    script = folder / "repro.py"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tensors.safetensors").write_bytes(safetensors.torch.save(tensors))
        for text in texts:
            script.write_text(text, encoding="utf-8")
            ran = subprocess.run([sys.executable, script], stdin=subprocess.DEVNULL, capture_output=True, text=True)
            if SHOWS in ran.stdout:
                return script
    except OSError as error:
        raise UsageError(f"The script could not be written to {folder}: {error.strerror}.") from error
    raise UsageError(f"{script} makes the call that is at fault, but on its own that does not show the difference.")


class _Inputs(Interceptor):
    """Keeps what a module's first call is given."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.value: tuple[Any, dict[str, Any]] | None = None

    def module(self, crossing: Crossing, value: Any) -> Any:
        if crossing.name == self._name and self.value is None:
            self.value = mapped(lambda x: x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x, value)
        return value


def _code(value: Any, tensors: dict[str, Tensor]) -> str:
    """Python for a value. An object that has none, such as a key-value cache, is left out as None."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.clone(memory_format=torch.contiguous_format)
        return f't["{name}"]'
    if isinstance(value, (list, tuple)):
        items = "".join(f"{_code(item, tensors)}, " for item in value)
        return f"[{items[:-2]}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_code(item, tensors)}" for key, item in items_of(value) or ()) + "}"
    if isinstance(value, torch.device):
        return "device"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    is_literal = isinstance(value, (bool, int, float, complex, str, torch.dtype, torch.layout, torch.memory_format))
    return repr(value) if is_literal else "None"

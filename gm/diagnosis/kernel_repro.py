"""The script of `--repro` for a kernel: one call of it, against what its formula gave for the same tensors."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from gm.environment.flags import Flags
from gm.errors import UsageError
from gm.judge.faults import Evidence, KernelFault
from gm.judge.kernels.check import check_kernels
from gm.judge.kernels.findings import Biases
from gm.key import Key
from gm.run.runner import Runner

SHOWS = "DIFFERS"
_SCRIPT = '''\
"""A kernel disagrees with its formula on {environment}.

Run it with `python repro.py`. It exits with 1 while the difference is there.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from gm.cases.for_scripts import kernel_of  # the kernel is the project's own code, which the case file loads

device = {device!r}
saved = load_file(str(Path(__file__).with_name("tensors.safetensors")))
with torch.backends.__allow_nonbracketed_mutation():
    kernel = kernel_of({root!r}, {case!r}, device, {precision!r}, {fault.operator!r}, {fault.number})
    torch.backends.cudnn.allow_tf32 = {flags.cudnn_tf32}
torch.set_float32_matmul_precision({flags.matmul!r})
torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new memory with NaN


def tensor(name, stride, device):
    """With the strides that it had."""
    values, held = saved[name], tuple(slice(None if step else 1) for step in stride)
    result = torch.empty_strided(values.shape, stride, dtype=values.dtype, device=device)
    result[held] = values[held].to(device)
    return result


start = {{{arguments}}}
upstream = {{{upstream}}}
arguments = start | {{name: start[name].requires_grad_().clone() for name in {wanted}}}  # it may write into them
with torch.set_grad_enabled({has_grad}), torch.autocast(device, {autocast}, enabled={has_autocast}):
    found = {{"result": kernel(arguments), "argument": arguments}}
{backward}
name, actual = {title!r}, {actual}
expected = {expected}
{line}\
actual, expected = actual.detach().cpu().double().flatten(), expected.double().flatten()
actual, expected = actual[expected.isfinite()], expected[expected.isfinite()]
error, size = actual - expected, expected.abs()
rms, gain = float(error.norm() / size.norm()), abs(float(error @ expected / size.norm() ** 2))
worst = float((error.abs() / (size + size.square().mean().sqrt())).max())
is_off = not ({agrees})
verdict = "{shows}" if is_off else "agrees"
print("torch", torch.__version__)
print(f"{{name}}: relative error {{rms:.2g}}, gain {{gain:.2g}}, worst element {{worst:.2g}}: {{verdict}}")
sys.exit(is_off)
'''
_LINE = "actual, expected = (x.reshape(-1, x.shape[-1])[{index}] for x in (actual, expected))\n"
_BACKWARD = """\
ends = {found[role][name]: gradient for (role, name), gradient in upstream.items() if found[role][name].requires_grad}
torch.autograd.backward(list(ends), list(ends.values()))
found["gradient"] = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in start.items()}
"""


def kernel_script(
    runner: Runner, flags: Flags, key: Key, recorded: Biases, case: tuple[str, str] | None
) -> tuple[list[str], dict[str, Tensor]] | None:
    """None if no kernel is at fault. `case` is a project's root, and the name of the case there."""

    def check(shows: KernelFault | None = None) -> tuple[KernelFault | None, list[Evidence]]:
        judge = check_kernels(lambda within: runner.again(flags, within=within), shows)
        return judge.findings.first_fault(recorded), judge.evidence

    fault = check()[0] if runner.may_call_kernels else None
    if fault is None:
        return None
    if case is None:
        raise UsageError("No script was written: that of a kernel needs a case file, which declares the kernel.")
    if not (found := check(fault)[1]):
        raise UsageError("No script was written: the fault did not show in a second pass.")
    evidence, tensors = found[-1], dict[str, Tensor]()
    code = functools.partial(_code, tensors)
    text = _SCRIPT.format(
        environment=key.environment,
        device=runner.device.type,
        flags=flags,
        root=case[0],
        case=case[1],
        precision=key.precision,
        fault=fault,
        arguments="".join(f"\n    {name!r}: {code(each)}," for name, each in evidence.arguments.items()) + "\n",
        wanted=sorted(evidence.wanted),
        upstream=", ".join(f"{tuple(part)!r}: {code(each)}" for part, each in evidence.upstream.items()),
        has_grad=bool(evidence.wanted),
        autocast=evidence.autocast,
        has_autocast=evidence.autocast is not None,
        backward=_BACKWARD * bool(evidence.upstream),
        title=f"{fault.operator}, {fault.part}",
        shows=SHOWS,
        line=_LINE.format(index=":, " * (fault.line.kind == "column") + str(fault.line.number)) if fault.line else "",
        **_comparison(fault, evidence, tensors),
    )
    return [text], tensors


def _comparison(fault: KernelFault, evidence: Evidence, tensors: dict[str, Tensor]) -> dict[str, str]:
    role, name = fault.part
    if evidence.expected is not None:
        tensors["expected"] = evidence.expected.cpu().contiguous()
        is_gain, limit = fault.kind in ("gain", "shift"), fault.limit
        agrees = f"gain <= {limit.rms:.2g}" if is_gain else f"rms <= {limit.rms:.2g} and worst <= {limit.worst:.2g}"
        expected = 'saved["expected"]  # from the formula, in float64'
        return {"actual": f"found[{role!r}][{name!r}]", "expected": expected, "agrees": agrees}
    if role == "argument":
        actual, names = f"arguments[{name!r}]", [list(evidence.arguments).index(name)]
    else:
        actual = "torch.cat([x.flatten() for x in upstream.values()])"
        names = [len(evidence.arguments) + at for at in range(len(evidence.upstream))]
    expected = f"torch.cat([saved[name].flatten() for name in {[*map(str, names)]}])  # as it was before"
    return {"actual": actual, "expected": expected, "agrees": "worst == 0"}


def _code(tensors: dict[str, Tensor], tensor: Tensor) -> str:
    name = str(len(tensors))
    tensors[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    return f'tensor("{name}", {tensor.stride()}, {tensor.device.type!r})'

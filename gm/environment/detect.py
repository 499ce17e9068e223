"""Probing this process: its devices, its key, and the context that is recorded beside the key."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

from gm.environment.arithmetic import has_autocast, has_tf32, require_float32
from gm.environment.flags import AUTOCAST_DTYPES
from gm.errors import UsageError
from gm.key import Key, Precision, cpu_architecture, public_version
from gm.requirement import Selector

CPU = torch.device("cpu")
TORCH_RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
_FIRST_BF16_SM = 8  # earlier GPUs emulate it, and only in some kernels
_NO_TF32 = "tf32 needs a GPU that has it, such as an NVIDIA GPU of SM 8.0 or later"
_DRIVER_QUERY_SECONDS = 10  # nvidia-smi takes a second or two where the driver is not kept loaded


def devices() -> list[torch.device]:
    """The accelerators of this process, then the CPU."""
    found = [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    if hasattr(torch, "xpu") and torch.xpu.is_available():
        found += [torch.device("xpu", index) for index in range(torch.xpu.device_count())]
    if torch.backends.mps.is_available():
        found.append(torch.device("mps", 0))
    return [*found, CPU]


def resolve_device(name: str | torch.device | None = None) -> torch.device:
    """The device that is named, else the one in `GM_DEVICE`, else the accelerator if there is one."""
    _require_numpy()
    name = name or os.environ.get("GM_DEVICE")
    if not name:
        return devices()[0]
    try:
        asked = torch.device(str(name).lower().replace("rocm", "cuda"))
    except RuntimeError:
        raise UsageError(f"{name!r} is not a device. Use cpu, cuda, cuda:1, mps or xpu.") from None
    if asked.type == "cpu":
        return CPU
    for device in devices():
        if device.type == asked.type and asked.index in (None, device.index):
            return device
    raise UsageError(f"There is no device {name} here. This process has {describe_devices()}.")


def find_device(selector: Selector, name: str | None = None) -> torch.device | None:
    """The device on which this process is what the selector asks for, if there is one."""
    if not selector.needs_gpu:
        return resolve_device(name) if selector.matches(detect_key(CPU, "fp32")) else None
    wanted = (name or os.environ.get("GM_DEVICE") or "cuda").lower()
    among = [device for device in devices() if wanted in (device.type, str(device))]
    return next((device for device in among if selector.matches(detect_key(device, "fp32"))), None)


def describe_devices() -> str:
    gpus = [f"{device} ({_platform(device)[1]}, {_device_name(device)})" for device in devices()[:-1]]
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm" if torch.version.hip else "no CUDA"
    return f"torch {public_version(torch.__version__)} built with {build}, and {', '.join(gpus) or 'no GPU'}"


def detect_key(device: torch.device, precision: Precision, libraries: dict[str, str] | None = None) -> Key:
    backend, arch, runtime, cudnn = _platform(device)
    version = public_version(str(torch.__version__))
    return Key(
        backend=backend,
        arch=arch,
        torch=version,
        runtime=runtime,
        cudnn=cudnn,
        libraries=libraries or {},
        precision=precision,
    )


def detect_context(device: torch.device) -> dict[str, str]:
    gpu = {} if device.type == "cpu" else {"gpu": _device_name(device), "driver": _driver(device.type)}
    capability = getattr(getattr(torch.backends, "cpu", None), "get_cpu_capability", str)()
    host = {"cpu": _cpu_model(), "vectors": capability, "threads": str(torch.get_num_threads())}
    return {name: value for name, value in (gpu | host | {"python": platform.python_version()}).items() if value}


def why_unsupported(device: torch.device, precision: Precision) -> str | None:
    """Why this device cannot run at a precision, or None if it can. Raises if it has no true float32."""
    for each in (device, CPU):  # which makes the baseline of any device
        require_float32(each)
    if precision == "fp32":
        return None
    if precision == "tf32":
        return None if has_tf32(device) else why_switched_off(device, precision) or _NO_TF32
    if device.type == "cpu" and precision == "fp16" and not _cpu_has_fp16():
        return "this CPU has no fp16 arithmetic that torch can use"
    if device.type == "cuda" and precision == "bf16" and not torch.version.hip and _capability(device) < _FIRST_BF16_SM:
        return "bf16 needs a GPU of SM 8.0 or later"
    if not has_autocast(device, AUTOCAST_DTYPES[precision]):
        return f"this torch has no autocast to {precision} on {device.type}"
    return None


def why_switched_off(device: torch.device, precision: Precision) -> str | None:
    """The setting that takes a precision away from this device, if there is one."""
    is_off = precision == "tf32" and device.type == "cuda" and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
    return "NVIDIA_TF32_OVERRIDE=0 switches tf32 off; unset it" if is_off and not has_tf32(device) else None


def cudnn_version(number: int | None) -> str:
    """cuDNN 9 counts 91900 for 9.19.0, and earlier ones 8500 for 8.5.0."""
    if not number:
        return ""
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1_000)
    return f"{major}.{rest // 100}.{rest % 100}"


@functools.cache
def _require_numpy() -> None:
    """torch before 2.3 imports beside NumPy 2 with a warning, and fails only when a tensor is converted."""
    try:
        torch.empty(0, dtype=torch.float32, device=CPU).numpy()
    except RuntimeError as error:
        raise UsageError(f'torch {torch.__version__} cannot use this NumPy. Run `pip install "numpy<2"`.') from error


@functools.cache
def _platform(device: torch.device) -> tuple[str, str, str, str]:
    """Backend, architecture, runtime and cuDNN."""
    if device.type == "cuda":
        properties: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            arch = getattr(properties, "gcnArchName", f"gfx{properties.major}{properties.minor}").partition(":")[0]
            return "rocm", arch, ".".join(torch.version.hip.split(".")[:2]), ""
        arch = f"sm_{properties.major}{properties.minor}"
        return "cuda", arch, torch.version.cuda or "", cudnn_version(torch.backends.cudnn.version())
    if device.type == "xpu":
        arch = re.sub(r"\W+", "_", _device_name(device).lower().replace("(r)", "").replace("(tm)", "")).strip("_")
        return "xpu", arch, str(getattr(torch.version, "xpu", None) or ""), ""
    if device.type not in ("cpu", "mps"):
        raise UsageError(f"gm has no key for {device.type} devices. It runs on cpu, cuda, rocm, mps and xpu.")
    return device.type, cpu_architecture(), "", ""


def _capability(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).major


def _device_name(device: torch.device) -> str:
    return _cpu_model() if device.type == "mps" else getattr(torch, device.type).get_device_name(device)


def _cpu_has_fp16() -> bool:
    """Without it torch falls back to kernels that are a hundred times slower."""
    try:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    except (AttributeError, RuntimeError):
        return False


@functools.cache
def _cpu_model() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


@functools.cache
def _driver(kind: str) -> str:
    if kind == "cuda" and not torch.version.hip:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            printed = subprocess.check_output(query, text=True, timeout=_DRIVER_QUERY_SECONDS)
            return printed.partition("\n")[0].strip()
    return ""

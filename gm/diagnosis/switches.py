"""The switches that take torch off one of its fast paths."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from gm.diagnosis.investigation import Investigation
from gm.run.runner import Context
from gm.run.settings import plain_attention, setting, without_fused_transformer

# What this torch has, so that each line that gm prints runs where it was printed.
_ATTENTION = [f"enable_{kernel}_sdp" for kernel in ("flash", "mem_efficient", "cudnn")]
_ATTENTION = [name for name in _ATTENTION if hasattr(torch.backends.cuda, name)]
_REDUCTIONS = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
_REDUCTIONS = [name for name in _REDUCTIONS if hasattr(torch._C, f"_get_cublas_{name}")]


@dataclass(frozen=True)
class Switch:
    name: str
    code: str  # the line that turns it off
    off: Callable[[], Context]
    applies: Callable[[Investigation], bool]
    is_one_operator: bool = False  # the path is an operator of its own, which the switch does not change


def _is_on(kind: str) -> Callable[[Investigation], bool]:
    return lambda investigation: investigation.runner.device.type == kind


def _has_attention_module(investigation: Investigation) -> bool:
    return any(isinstance(module, nn.MultiheadAttention) for module in investigation.runner.parts.modules().values())


def _sums_in_16_bits(investigation: Investigation) -> bool:
    return investigation.runner.device.type == "cuda" and (
        investigation.run.flags.autocast is not None or investigation.golden.record.rounds_itself
    )


@contextlib.contextmanager
def _full_reductions() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _REDUCTIONS:
            if getattr(torch.backends.cuda.matmul, name):  # writing False back would also allow split-K again
                stack.enter_context(setting(torch.backends.cuda.matmul, name, False))
        yield


SWITCHES = (
    Switch(
        "fused transformer path",
        "torch.backends.mha.set_fastpath_enabled(False)"
        if hasattr(torch.backends, "mha")
        else "torch.overrides.BaseTorchFunctionMode().__enter__()",
        without_fused_transformer,
        _has_attention_module,
        is_one_operator=True,
    ),
    Switch(
        "cuDNN",
        "torch.backends.cudnn.enabled = False",
        lambda: setting(torch.backends.cudnn, "enabled", False),
        _is_on("cuda"),
    ),
    Switch(
        "oneDNN",
        "torch.backends.mkldnn.enabled = False",
        lambda: setting(torch.backends.mkldnn, "enabled", False),
        _is_on("cpu"),
    ),
    Switch(
        "attention kernels",
        "; ".join(f"torch.backends.cuda.{name}(False)" for name in _ATTENTION),
        plain_attention,
        lambda _: hasattr(nn.functional, "scaled_dot_product_attention"),
    ),
    Switch(
        "reduced-precision reductions",
        "".join(f"torch.backends.cuda.matmul.{name} = " for name in _REDUCTIONS) + "False",
        _full_reductions,
        _sums_in_16_bits,
    ),
)

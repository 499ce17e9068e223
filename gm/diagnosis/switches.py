"""The switches that take torch off one of its fast paths."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from gm.diagnosis.investigation import Investigation
from gm.run.runner import Context
from gm.run.settings import setting, without_fused_transformer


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


def _plain_attention() -> Context:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return sdpa_kernel(SDPBackend.MATH)


@contextlib.contextmanager
def _full_reductions() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"):
            with contextlib.suppress(AttributeError, AssertionError):  # older torch has only the first
                stack.enter_context(setting(torch.backends.cuda.matmul, name, False))
        yield


SWITCHES = (
    Switch(
        "fused transformer path",
        "torch.backends.mha.set_fastpath_enabled(False)",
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
        "for k in ('flash', 'mem_efficient', 'cudnn'): getattr(torch.backends.cuda, f'enable_{k}_sdp')(False)",
        _plain_attention,
        lambda _: importlib.util.find_spec("torch.nn.attention") is not None,
    ),
    Switch(
        "reduced-precision reductions",
        "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = "
        "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
        _full_reductions,
        _sums_in_16_bits,
    ),
)

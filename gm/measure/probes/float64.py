"""A model's run in float64, as the same function with less rounding."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gm.compare.outputs import Outputs
from gm.environment.detect import CPU
from gm.environment.memory import fits
from gm.run.modes import Mode, mapped, operator_name, setting
from gm.run.runner import Context, Runner
from gm.tensors.kinds import SIXTEEN_BITS


class Unavailable(Exception):
    """A probe cannot run here."""


def in_float64(runner: Runner, device: torch.device, *, rounds_itself: bool, within: Sequence[Context] = ()) -> Outputs:
    """`rounds_itself` also overrides the model's own casts to 16 bits."""
    if "random" in runner.options.allow:
        raise Unavailable("float64 draws other random numbers")
    device, state = CPU if device.type == "mps" else device, runner.parts.state().values()
    if not fits(8 * sum(tensor.numel() for tensor in state), device):
        raise Unavailable("a float64 copy of the model does not fit in memory")
    own = next((t.dtype for t in (*state, *runner.inputs.tensors().values()) if t.is_floating_point()), torch.float32)
    contexts: list[Context] = [
        setting(torch.backends.mkldnn, "enabled", False),
        _constants_of(own),
        _Widening(rounds_itself),
        *within,
    ]
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return runner.again(device=device, dtype=torch.float64, within=contexts)
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def _constants_of(own: torch.dtype) -> Iterator[None]:
    """A mask of `finfo(x.dtype).min`, or RMSNorm's default `eps`, would otherwise change with the dtype."""
    finfo, rms_norm = torch.finfo, getattr(torch, "rms_norm", None)
    default = finfo(own if own == torch.float64 else torch.float32).eps

    def own_finfo(dtype: torch.dtype = torch.float64) -> torch.finfo:
        return finfo(own if dtype == torch.float64 else dtype)

    def own_rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
        assert rms_norm is not None
        return rms_norm(input, normalized_shape, weight, default if eps is None else eps)

    norm = setting(torch, "rms_norm", own_rms_norm) if rms_norm else contextlib.nullcontext()
    with setting(torch, "finfo", own_finfo), norm:
        yield


class _Widening(Mode):
    """Keeps a model in float64 although it casts, makes or closes over narrower tensors."""

    def __init__(self, rounds_itself: bool) -> None:
        super().__init__()
        self._wider = {torch.float32: torch.float64, torch.complex64: torch.complex128}
        self._wider |= dict.fromkeys(SIXTEEN_BITS, torch.float64) if rounds_itself else {}

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator_name(operator) in ("view", "detach", "alias"):  # `view` may reinterpret bits
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            return operator(*args, **kwargs)
        return operator(*mapped(self._widen, args), **mapped(self._widen, kwargs))

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in self._wider:
            return value.to(self._wider[value.dtype])
        return self._wider.get(value, value) if isinstance(value, torch.dtype) else value

"""The experiments of `alone` and `cached` with torch alone, in float64, so that they can judge gm.

    python -m benchmarks.itself.plain [NAME ...]

Prints the largest difference from one call on the whole batch, relative to the largest logit.
"""

import copy
import inspect
import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

FORMS = ("alone", "cached")
_CACHES = ("cache", "past_key_values", "cache_params", "state")
_TOKEN_BY_TOKEN, _CHUNKS = (2, *[1] * 10), (2, 3, 4, 3)
# Models that agree with themselves differ by under 1e-13, or by 4e-8 if they hold tables made in float32 (MiniMax).
_ROUNDING = 1e-6

Differences = dict[str, float]


class _Float64(TorchFunctionMode):
    """Widens the casts to float32 in norms, softmax and scans, whose rounding would hide a small difference."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{name: widen(value) for name, value in (kwargs or {}).items()})


def differences(form: str, model: nn.Module, inputs: dict[str, Tensor]) -> Differences:
    """The difference in each of the form's experiments. Chunks are left out if the model refuses them."""
    model = copy.deepcopy(model).double()
    model.config._experts_implementation = "eager"  # the grouped product has no float64 kernel
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), _Float64():
            return _alone(model, inputs) if form == "alone" else _cached(model, inputs["input_ids"])
    finally:
        torch.set_default_dtype(torch.float32)


def disagrees(found: Differences) -> bool:
    return not all(difference <= _ROUNDING for difference in found.values())


def describe(found: Differences) -> str:
    return ", ".join(f"{experiment} {difference:.0e}" for experiment, difference in found.items())


def _alone(model: nn.Module, inputs: dict[str, Tensor]) -> Differences:
    kept = inputs["attention_mask"].bool()
    rows = [
        model(**{name: x[row, keep][None] for name, x in inputs.items()}).logits[0] for row, keep in enumerate(kept)
    ]
    return {"alone": _relative(torch.cat(rows), model(**inputs).logits[kept])}


def _cached(model: nn.Module, tokens: Tensor) -> Differences:
    whole = model(input_ids=tokens).logits
    found = {"token by token": _relative(_in_steps(model, tokens, _TOKEN_BY_TOKEN), whole)}
    try:
        chunked = _in_steps(model, tokens, _CHUNKS)
    except Exception:
        return found
    return found | {"chunks": _relative(chunked, whole)}


def _in_steps(model: nn.Module, tokens: Tensor, sizes: Sequence[int]) -> Tensor:
    names_position = "cache_position" in inspect.signature(model.forward).parameters
    cache, logits = {}, []
    for positions in torch.arange(tokens.shape[1], device=tokens.device).split(sizes):
        position = {"cache_position": positions} if names_position else {}
        output = model(input_ids=tokens[:, positions], use_cache=True, **cache, **position)
        if not (name := next((name for name in _CACHES if name in output), None)):
            raise ValueError("The model returns no cache.")
        cache = {name: output[name]}
        logits.append(output.logits)
    return torch.cat(logits, 1)


def _relative(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    return float((actual - expected).abs().max() / expected.abs().max())


if __name__ == "__main__":
    from benchmarks.sweep.pool import _quieten

    from .models import ARCHITECTURES, build, inputs_of

    _quieten()
    for name in sys.argv[1:] or ARCHITECTURES:
        parts = []
        for form in FORMS:
            try:
                model = build(name)
                found = differences(form, model, inputs_of(form, model))
                parts.append(describe(found) + " DISAGREES" * disagrees(found))
            except Exception as error:
                parts.append(f"{form} raises {error!r:.200}")
        print(f"{name:18}", "; ".join(parts), flush=True)

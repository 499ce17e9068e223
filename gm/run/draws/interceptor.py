"""Replacing each of a pass's draws by its portable values, and naming the draws that have none."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gm.run.draws.positions import Positions, is_fresh
from gm.run.draws.recipes import RECIPES, RandomStream
from gm.run.operators import Call, Operator
from gm.run.stream import Interceptor, Proceed
from gm.tensors.kinds import is_dense

_UNSEEN = "a kernel that is no operator"
_OF_DRAWS = frozenset(("dropout_p", "dropout", "generator"))  # parameters
_CHOOSES_ONLY = ("_fused_sdp_choice", "_nested_tensor_softmax_with_shape", "_cudnn_init_dropout_state")


class PortableDraws(Interceptor):
    """It comes last, so that the other interceptors see a draw as one operator, with its portable result.

    The global generators of all devices count as one, the CPU's: a model on the CPU has no other.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._positions = device, Positions()
        self.first: str | None = None  # the operator that drew first, and its module
        self.unportable: str | None = None  # the first that drew torch's own numbers
        self.is_fused = False  # an attention kernel has drawn inside itself, so the pass needs torch's plain one

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """No portable draw moves a GPU's generator, so if that has moved, something else drew."""
        if self._device.type != "cuda":
            yield
            return
        index = torch.cuda.current_device() if self._device.index is None else self._device.index
        before = torch.cuda.get_rng_state(index)
        yield
        generator = torch.cuda.default_generators[index]
        if not torch.equal(before, generator.get_state()) and not is_fresh(generator):
            self.first, self.unportable = self.first or _UNSEEN, self.unportable or _UNSEEN

    def wants(self, operator: Operator) -> bool:
        return not operator.is_torchs or operator.kind == "random" or not _OF_DRAWS.isdisjoint(operator.parameters)

    def operator(self, call: Call, proceed: Proceed) -> Any:
        if not is_draw(call):
            return proceed(call) if call.operator.is_torchs else self._foreign(call, proceed)
        recipe = RECIPES.get(call.operator.name) if call.operator.is_torchs else None
        if call.operator.is_attention:
            self.first, self.is_fused = self.first or call.place, True
            return proceed(call)
        generator = _generator_of(call)
        count, self.first = self._positions.of(generator), self.first or call.place
        if recipe and all(type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor) for tensor in call.tensors()):
            with torch.no_grad():
                result = recipe(call, RandomStream(f"draw {count} of seed {generator.initial_seed()}"))
        else:
            result, self.unportable = proceed(call), self.unportable or call.place
        self._positions.advance(generator, count + 1)
        return result

    def _foreign(self, call: Call, proceed: Proceed) -> Any:
        """Another library's operator need not say that it draws."""
        generator = torch.default_generator
        before, count = generator.get_state(), self._positions.of(generator)
        result = proceed(call)
        if not torch.equal(before, generator.get_state()):
            self.first, self.unportable = self.first or call.place, self.unportable or call.place
            self._positions.advance(generator, count + 1)
        return result


def is_draw(call: Call) -> bool:
    operator = call.operator
    if operator.is_backward or operator.name in _CHOOSES_ONLY:
        return False
    if any(call.argument(flag) is False for flag in ("train", "training") if flag in operator.parameters):
        return False
    if share := next((name for name in ("dropout_p", "dropout") if name in operator.parameters), None):
        return bool(call.argument(share))
    if operator.kind != "random" and "generator" not in operator.parameters:
        return False
    return "meta" not in {str(call.kwargs.get("device")), *(tensor.device.type for tensor in call.tensors())}


def _generator_of(call: Call) -> torch.Generator:
    given = call.argument("generator")
    return given if isinstance(given, torch.Generator) else torch.default_generator

"""Weights and inputs that are bit for bit the same on every torch version and CPU.

Every value comes from integers by exactly rounded operations. The scales follow from the model's structure alone, since
scales measured by a forward pass would differ in their last bits.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from gm.cases import streams
from gm.errors import UsageError
from gm.tensors import portable_rng
from gm.tensors.kinds import is_inexact

Model = TypeVar("Model", bound=nn.Module)

# These figures keep every torchvision family that benchmarks/seeded.py tries sensitive to its input and its layers.
_RECTIFIER_GAIN = 2.0  # a ReLU and its kin halve the variance
_BRANCH_END = 0.4  # the scale of the last norm of a residual branch, so that depth does not blow up the sum
_OPEN_GATE = 2.0  # the bias ahead of a sigmoid gate, which then lets most of the signal through
_BIAS = 0.02  # small, so that biases do not outweigh the input
_SPREAD = 0.1  # around 1, of a norm's scale and variance
_TABLE = 0.5  # embeddings, class tokens and position biases
_LAYER_SCALE = 0.5  # a learned factor on a branch, which torch starts near 0 and so hides the branch
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_SCALE_NAMES = ("gamma", "layer_scale", "lambda1", "weight_g")
_NORM_STATE = ("weight", "bias", "running_mean", "running_var")


def rand(*shape: int | Sequence[int], seed: int | None = None) -> Tensor:
    """Uniform float32 values in [0, 1).

    Each call gives new values, and the sequence starts again with each case and each test. With `seed`, the values
    depend on it alone.
    """
    size = _size(shape)
    return torch.from_numpy(portable_rng.uniform(_stream(seed), math.prod(size))).view(size)


def randn(*shape: int | Sequence[int], seed: int | None = None) -> Tensor:
    """Nearly normal float32 values with mean 0 and variance 1. Calls follow each other as those of `rand` do."""
    size = _size(shape)
    return torch.from_numpy(portable_rng.normal(_stream(seed), math.prod(size))).view(size)


def seeded(model: Model, *, seed: int = 0) -> Model:
    """Give a module well-scaled weights and normalisation statistics, in place, and return it.

    A tensor's values depend on its name and the seed, so adding a layer leaves the others as they are.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"gm.seeded takes a torch.nn.Module, not a {type(model).__name__}.")
    filled: set[int] = set()
    for prefix, module, siblings in _with_siblings(model, "", _Siblings(None)):
        statistics = [(n, b) for n, b in module.named_buffers(recurse=False) if _is_norm(module) and n in _NORM_STATE]
        for name, tensor in (*module.named_parameters(recurse=False), *statistics):
            if nn.parameter.is_lazy(tensor):
                raise UsageError(f"{prefix}{name} has no shape yet. Run the lazy module once before gm.seeded.")
            if id(tensor) not in filled and is_inexact(tensor) and tensor.numel():
                filled.add(id(tensor))
                _fill(tensor, f"{seed}/{prefix}{name}", *_distribution(name, tensor, module, siblings))
    return model


def _fill(tensor: Tensor, stream: str, mean: float, deviation: float) -> None:
    target = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
    values = portable_rng.uniform(stream, target.numel())
    kind = values.dtype.type
    values -= kind(0.5)
    values *= kind(deviation * math.sqrt(12))
    values += kind(mean)
    target.copy_(torch.from_numpy(values).view(target.shape))


def _distribution(name: str, tensor: Tensor, module: nn.Module, siblings: _Siblings) -> tuple[float, float]:
    """The mean and the deviation of a tensor's values."""
    if "bias" in name and tensor.ndim == 1 or name == "running_mean":  # noqa: RUF021
        return (_OPEN_GATE if module is siblings.gate else 0.0), _BIAS
    if name == "running_var":
        return 1.0, _SPREAD
    if _is_norm(module):
        scale = _BRANCH_END if module is siblings.branch_end else 1.0
        return scale, scale * _SPREAD
    if any(word in name for word in _SCALE_NAMES) or (tensor.ndim < 2 and "token" not in name):
        return _LAYER_SCALE, _LAYER_SCALE * _SPREAD
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) or not ("weight" in name or "proj" in name):
        width = tensor.shape[-1] if tensor.ndim else 1
        return 0.0, min(_TABLE, 4 / math.sqrt(width))  # a table may be tied to the output layer
    return 0.0, math.sqrt(siblings.gain_of(module) / _fan_in(tensor, module))


def _fan_in(weight: Tensor, module: nn.Module) -> float:
    if isinstance(module, _CONVOLUTIONS) and module.transposed:
        return max(1.0, len(weight) / module.groups * math.prod(weight.shape[2:]) / math.prod(module.stride))
    return len(weight) if type(module).__name__ == "Conv1D" else max(1, math.prod(weight.shape[1:]))


class _Siblings:
    """What the children of one module show of each other. Each fact is found once for them all."""

    def __init__(self, parent: nn.Module | None) -> None:
        self._sequence = list(parent) if isinstance(parent, nn.Sequential) else []
        self._block = [] if parent is None or self._sequence else list(parent.children())

    def gain_of(self, module: nn.Module) -> float:
        """A `Sequential` shows what follows a layer. Elsewhere, convolutions are nearly always rectified."""
        is_rectified = self._rectified[id(module)] if self._sequence else isinstance(module, _CONVOLUTIONS)
        return _RECTIFIER_GAIN if is_rectified else 1.0

    @functools.cached_property
    def branch_end(self) -> nn.Module | None:
        """The last norm of a block that holds several layers, each followed by its norm, as ResNet's do."""
        own = [child for child in self._block if isinstance(child, _CONVOLUTIONS) or _is_norm(child)]
        return own[-1] if sum(map(_is_norm, own)) > 1 and isinstance(own[0], _CONVOLUTIONS) else None

    @functools.cached_property
    def gate(self) -> nn.Module | None:
        """The last of the two layers of a squeeze-and-excitation block."""
        layers = [child for child in self._block if _is_layer(child)]
        has_sigmoid = any("sigmoid" in type(child).__name__.lower() for child in self._block)
        return layers[1] if len(layers) == 2 and has_sigmoid else None

    @functools.cached_property
    def _rectified(self) -> dict[int, bool]:
        """By id, whether an activation comes before the next layer. Of a module's several places the first counts."""
        found, is_next = {}, False
        for module in reversed(self._sequence):
            found[id(module)] = is_next
            is_next = module is not None and (_is_activation(module) or (is_next and not _is_layer(module)))
        return found


def _is_activation(module: nn.Module) -> bool:
    """Any kind counts, a user's own too, so that exchanging one for another leaves the weights as they are."""
    home = type(module).__module__
    if home.startswith(("torch.", "torchvision.")):
        return home.endswith(".activation") and not isinstance(
            module, (nn.MultiheadAttention, nn.Softmax, nn.LogSoftmax)
        )
    return next(module.parameters(), None) is None


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, *_CONVOLUTIONS))


def _is_norm(module: nn.Module) -> bool:
    return next(module.children(), None) is None and any("Norm" in kind.__name__ for kind in type(module).__mro__)


def _with_siblings(module: nn.Module, prefix: str, siblings: _Siblings) -> Iterator[tuple[str, nn.Module, _Siblings]]:
    yield prefix, module, siblings
    children = _Siblings(module)
    for name, child in module.named_children():
        yield from _with_siblings(child, f"{prefix}{name}.", children)


def _stream(seed: int | None) -> str:
    return streams.next_stream() if seed is None else f"seed {seed}"


def _size(shape: tuple[int | Sequence[int], ...]) -> tuple[int, ...]:
    size = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
    whole = tuple(int(extent) for extent in size if isinstance(extent, numbers.Integral) and int(extent) >= 0)
    if len(whole) != len(size):
        raise UsageError(f"{shape} is not a shape. Give whole numbers from 0 up, as in gm.rand(2, 3).")
    return whole

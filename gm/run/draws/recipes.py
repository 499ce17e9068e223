"""The values of each of torch's draws, from one named stream. They are part of the format, and never change.

All are made on the CPU, in the order of the indices. Uniform and normal values are exact in float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gm.run.operators import Call
from gm.tensors import portable_rng
from gm.tensors.kinds import widened

_HALF_STEP = 2.0**-25  # of the uniform values: it keeps them off 0, where the inverse distributions are infinite
_WHOLE_BITS = {torch.float16: 11, torch.bfloat16: 8}  # of the whole numbers that they hold; float32's 24 serve the rest


@dataclass(frozen=True)
class RandomStream:
    """The numbers of one draw."""

    stream: str

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.from_numpy(portable_rng.uniform(self.stream, math.prod(shape))).double().view(tuple(shape))

    def inside(self, shape: Sequence[int]) -> Tensor:
        return self.uniform(shape) + _HALF_STEP

    def normal(self, shape: Sequence[int]) -> Tensor:
        return torch.from_numpy(portable_rng.normal(self.stream, math.prod(shape))).double().view(tuple(shape))

    def integers(self, shape: Sequence[int], low: int, high: int) -> Tensor:
        halves = portable_rng.words(self.stream, 2 * math.prod(shape)).astype(np.uint64)
        values = halves[::2] << np.uint64(32) | halves[1::2]
        values = values % np.uint64(high - low) if high - low < 2**64 else values
        return torch.from_numpy((values + np.uint64(low % 2**64)).view(np.int64)).view(tuple(shape))


Recipe = Callable[[Call, RandomStream], Any]


def _filling(values: Callable[[Call, RandomStream, Tensor], Tensor]) -> Recipe:
    """A draw whose values fill one tensor: a new one, its `out`, or its first argument."""

    def recipe(call: Call, source: RandomStream) -> Tensor:
        target = _target(call)
        target.detach().copy_(values(call, source, target))
        return target

    return recipe


def _target(call: Call) -> Tensor:
    name, first, out = call.operator.name, call.args[0], call.kwargs.get("out")
    if call.operator.writes and out is None:
        return first
    if name == "randperm":
        shape = (first,)
    elif name == "multinomial":
        shape = (*first.shape[:-1], call.argument("num_samples"))
    elif name.endswith("_like") or name == "bernoulli":
        shape = first.shape
    elif (shape := call.argument("size")) is None:
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in call.tensors() if tensor is not out))
    if out is not None:
        return out.resize_(shape)
    options = {
        key: call.kwargs[key] for key in ("dtype", "device", "memory_format") if call.kwargs.get(key) is not None
    }
    if name in ("randint", "randperm", "multinomial"):
        options.setdefault("dtype", torch.int64)
    if "size" in call.operator.parameters or name == "randperm":
        return torch.empty(shape, **options, pin_memory=bool(call.kwargs.get("pin_memory")))
    like = call.tensors()[0]
    return torch.empty_like(like, **options) if like.shape == shape else like.new_empty(shape, **options)


def _number(call: Call, name: str, default: float) -> Any:
    value = call.argument(name)
    return default if value is None else _on_cpu(value) if isinstance(value, Tensor) else value


def _on_cpu(tensor: Tensor) -> Tensor:
    return widened(tensor.detach().cpu())


def _uniform(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    low, high = _number(call, "from", 0.0), _number(call, "to", 1.0)
    if target.is_complex():
        return torch.view_as_complex(low + (high - low) * source.uniform((*target.shape, 2)))
    below_one = 1 - 2.0 ** -_WHOLE_BITS.get(target.dtype, 24)  # 16 bits would round the largest values up to 1
    return low + (high - low) * source.uniform(target.shape).clamp_(max=below_one)


def _normal(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    if target.is_complex():
        values = torch.view_as_complex(source.normal((*target.shape, 2)) * math.sqrt(0.5))
    else:
        values = source.normal(target.shape)
    return _number(call, "mean", 0.0) + _number(call, "std", 1.0) * values


def _integers(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    low, high = (call.argument(a) if a in call.operator.parameters else call.argument(b) for a, b in _RANGES)
    if high is None and target.is_floating_point():
        high = 2 ** _WHOLE_BITS.get(target.dtype, 24)
    elif high is None:
        high = 2 if target.dtype == torch.bool else torch.iinfo(target.dtype).max + 1
    return source.integers(target.shape, int(low or 0), int(high))


def _permutation(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    return source.integers(target.shape, 0, 2**63).sort(stable=True).indices


def _bernoulli(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    return source.uniform(target.shape) < _number(call, "p" if "p" in call.operator.parameters else "self", 0.5)


def _dropout(call: Call, source: RandomStream) -> tuple[Tensor, Tensor]:
    """A GPU's fused dropout, with the mask that the CPU's `bernoulli_` draws. The older takes the share to keep."""
    values, share = call.args[:2]
    kept = share if call.operator.name == "_fused_dropout" else 1 - share
    mask = torch.empty_like(values, dtype=torch.uint8 if call.operator.name == "_fused_dropout" else torch.bool)
    mask.copy_(source.uniform(values.shape) < kept)
    return values * mask * (1 / kept if kept else 0.0), mask


def _rrelu(call: Call, source: RandomStream) -> Tensor:
    values, noise, low, high = *call.args[:2], call.argument("lower"), call.argument("upper")
    noise.copy_(low + (high - low) * source.uniform(values.shape)).masked_fill_(values > 0, 1)
    return values.mul_(noise) if "self" in call.operator.writes else values * noise


def _multinomial(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    """A race between exponential clocks. Only several samples with replacement go by the cumulative sums."""
    weights, count = _on_cpu(call.args[0]), target.shape[-1]
    if count > 1 and call.argument("replacement"):
        sums = weights.cumsum(-1).contiguous()
        return torch.searchsorted(sums, source.inside(target.shape) * sums[..., -1:])
    speeds = weights / -source.inside(weights.shape).log()
    return speeds.sort(stable=True, descending=True).indices[..., :count] if count > 1 else speeds.argmax(-1, True)


def _gamma(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    """By the inverse distribution, so that it moves smoothly with its parameter, as rejection sampling does not."""
    from scipy.special import gammaincinv

    values = gammaincinv(_on_cpu(call.args[0]).numpy(), source.inside(target.shape).numpy())
    return torch.as_tensor(values, device="cpu").clamp(min=torch.finfo(torch.float32).tiny)


def _dirichlet(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    values, single = _gamma(call, source, target), torch.finfo(torch.float32)
    return (values / values.sum(-1, keepdim=True)).clamp(single.tiny, 1 - single.eps / 2)


def _count(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    from scipy import stats

    law = stats.poisson if call.operator.name == "poisson" else stats.binom
    parameters = (_on_cpu(each).numpy() for each in call.args if isinstance(each, Tensor))
    return torch.as_tensor(law.ppf(source.inside(target.shape).numpy(), *parameters), device="cpu")


def _exponential(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    return -source.inside(target.shape).log() / call.argument("lambd")


def _geometric(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    return (source.inside(target.shape).log() / math.log1p(-call.argument("p"))).ceil()


def _cauchy(call: Call, source: RandomStream, target: Tensor) -> Tensor:
    return call.argument("median") + call.argument("sigma") * (math.pi * (source.inside(target.shape) - 0.5)).tan()


_RANGES = ("low", "from"), ("high", "to")  # as `randint` and `random_` call their ends
RECIPES: dict[str, Recipe] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _filling(_uniform)),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_functional"), _filling(_normal)),
    **dict.fromkeys(("randint", "randint_like", "random"), _filling(_integers)),
    **dict.fromkeys(("native_dropout", "_fused_dropout"), _dropout),
    **dict.fromkeys(("poisson", "binomial"), _filling(_count)),
    "randperm": _filling(_permutation),
    "bernoulli": _filling(_bernoulli),
    "multinomial": _filling(_multinomial),
    "rrelu_with_noise": _rrelu,
    "_standard_gamma": _filling(_gamma),
    "_sample_dirichlet": _filling(_dirichlet),
    "exponential": _filling(_exponential),
    "geometric": _filling(_geometric),
    "cauchy": _filling(_cauchy),
    "log_normal": _filling(lambda call, source, target: _normal(call, source, target).exp()),
}

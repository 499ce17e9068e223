"""The noise of cuDNN's recurrent layers, whose fast `tanh` is far less exact than float32 rounding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from gm.run.stream import Crossing, Interceptor
from gm.tensors import portable_rng
from gm.tensors.tree import mapped

# On an H200 with cuDNN 9.19, the tanh of small recurrent layers is off by up to 1.1e-5 of its value: 180 times as much
# as the CPU's. With the factor for fine noise, this allows 3e-5.
_SHAKE = 2**-20


class FastRnn(Interceptor):
    """Moves each result of a recurrent layer, up or down, by a fixed share of itself."""

    def __init__(self, sample: int) -> None:
        self._sample, self._calls = sample, 0

    def module(self, crossing: Crossing, value: Any) -> Any:
        has_tanh = isinstance(crossing.module, nn.RNNBase) and crossing.module.mode != "RNN_RELU"
        return mapped(self._shaken, value) if crossing.leaving and has_tanh else value

    def _shaken(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype != torch.float32:
            return value
        self._calls += 1
        coins = torch.from_numpy(portable_rng.uniform(f"rnn {self._sample} {self._calls}", value.numel())) < 0.5
        return value * (1 + _SHAKE * (2 * coins.float() - 1)).view(value.shape).to(value.device)

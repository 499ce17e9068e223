import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import gm
from gm.cases import streams

# Stored goldens depend on these bytes, so they may never change. They hold on every torch version and CPU.
DIGEST = "c4c1d13d6974940dfc633f1d96059c495d6266b51c92181a5a432c2a07a8befb"


def digest():
    streams.restart()
    convolutions = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2, 2)]
    others = [
        nn.Embedding(9, 8),
        nn.LSTM(8, 8),
        nn.TransformerEncoderLayer(8, 2, 16),
        nn.PReLU(),
        nn.Linear(8, 8).half(),
    ]
    model = gm.seeded(nn.Sequential(*convolutions, *others))
    tensors = [*model.state_dict().values(), gm.rand(5, 7), gm.randn(300_001), gm.randn((3,), seed=4)]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def test_the_bytes_are_pinned():
    assert digest() == DIGEST


def test_the_bytes_are_the_same_with_plain_kernels():
    plain = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
    assert subprocess.check_output([sys.executable, __file__], env=plain, text=True).strip() == DIGEST


def test_draws_follow_each_other_and_leave_torchs_generator_alone():
    state = torch.get_rng_state()
    first, second = gm.randn(100_000), gm.randn(100_000)
    assert not torch.equal(first, second) and torch.equal(state, torch.get_rng_state())
    assert abs(first.mean()) < 0.02 and abs(first.std() - 1) < 0.02
    assert 0 <= gm.rand(100_000).min() <= gm.rand(100_000).max() < 1
    assert torch.equal(gm.rand(3, seed=1), gm.rand([3], seed=1))


def test_another_activation_or_one_more_layer_leaves_the_weights():
    first = gm.seeded(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    second = gm.seeded(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    assert torch.equal(first[0].weight, second[0].weight)
    assert not torch.equal(first[0].weight.clone(), gm.seeded(first, seed=1)[0].weight)


def test_bad_arguments():
    for call in (lambda: gm.seeded(torch.ones(1)), lambda: gm.rand(2.5), lambda: gm.seeded(nn.LazyLinear(2))):
        with pytest.raises(gm.GmError):
            call()


def test_scalar_empty_and_lazy_tensors():
    model = nn.Embedding(4, 0)
    model.token_gain = nn.Parameter(torch.tensor(0.0))
    assert 0 < gm.seeded(model).token_gain.abs() < 1
    with pytest.raises(gm.GmError, match="running_mean has no shape yet"):
        gm.seeded(nn.LazyBatchNorm1d(affine=False))


def test_a_shape_may_hold_numpys_integers():
    assert torch.equal(gm.randn(np.prod([2, 3]), 2, seed=0), gm.randn(6, 2, seed=0))


def test_each_module_is_looked_at_a_fixed_number_of_times(monkeypatch):
    def looks(count):
        seen, children = [], torch.nn.Module.children

        def counting(module):
            for child in children(module):
                seen.append(child)
                yield child

        layers = [kind(2, 2) for _ in range(count) for kind in (torch.nn.Linear, torch.nn.GroupNorm)]
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.Module, "children", counting)
            gm.seeded(torch.nn.ModuleList(layers))
        return len(seen)

    assert 0 < looks(40) <= 4 * looks(10)


if __name__ == "__main__":
    print(digest())

"""What a passing `gm.assert_same` costs: for a small kernel, and for distilgpt2 against a port.

python -m benchmarks.same [--device cuda] [--random-weights]
"""

import argparse
import statistics
import time

import torch
from torch.nn import functional as F

import gm

from .pair_models import distilgpt2, seeded_distilgpt2


def seconds(device, rounds, function, *args, **kwargs):
    found = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        function(*args, **kwargs)
        if device != "cpu":
            torch.cuda.synchronize()
        found.append(time.perf_counter() - start)
    return statistics.median(found[1:])


def kernel(device):
    sides = (lambda gate, up: gate * gate.sigmoid() * up), (lambda gate, up: F.silu(gate) * up)
    inputs = tuple(gm.randn(32, 64).to(device, torch.bfloat16) for _ in range(2))
    for backward in (False, True):
        taken = seconds(device, 21, gm.assert_same, *sides, inputs, backward=backward)
        print(f"SwiGLU on 32 x 64 in bf16{', with gradients' * backward}: {1e3 * taken:.0f} ms")


def language_model(device, build):
    pair = build().loaded(torch.float32, device)
    sides = pair.actual, lambda ids: pair.expected(ids).logits
    for length in (16, 128):
        ids = (gm.rand(2, length) * 5_000).long().to(device)
        with torch.no_grad():
            plain = sum(seconds(device, 3, side, ids) for side in sides)
        taken = seconds(device, 3, gm.assert_same, *sides, ids)
        print(f"distilgpt2 on 2 x {length} tokens: {taken:.2g} s, {taken / plain:.1f} plain runs of both sides")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    options = parser.parse_args()
    kernel(options.device)
    language_model(options.device, seeded_distilgpt2 if options.random_weights else distilgpt2)

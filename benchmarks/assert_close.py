"""gm.assert_close beside torch.testing.assert_close and torch.equal: python benchmarks/assert_close.py [DEVICE]

The float32 tensors are close, and unequal in every element. `torch.equal` gets an equal pair.
"""

import resource
import sys

import torch
from timing import medians, show

import gm


def pair(size, device):
    """Close, and unequal in every element. Most errors are above `atol`, so they need `rtol` to pass."""
    expected = torch.rand(size // 4, device=device).mul_(100).add_(1)
    return expected.clone().mul_(1 + 1e-6), expected


def peak(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main(device="cpu"):
    small = pair(4_096, device)
    gm.assert_close(*small)
    actual, expected = pair(256 << 20, device)
    twin = expected.clone()
    for name, check in (("gm", gm.assert_close), ("torch.testing", torch.testing.assert_close)):  # the peak only rises
        before = peak(device)
        check(actual, expected)
        print(f"256 MB, extra memory: {name} {(peak(device) - before) / 1e6:.0f} MB")
    large = {
        "gm": lambda: gm.assert_close(actual, expected),
        "torch.testing": lambda: torch.testing.assert_close(actual, expected),
        "torch.equal on an equal pair": lambda: torch.equal(twin, expected),
    }
    show("256 MB", medians(large, 7), "ms")
    checks = {"gm": lambda: gm.assert_close(*small), "torch.testing": lambda: torch.testing.assert_close(*small)}
    show("4 KB", medians(checks, 2_000), "us")


if __name__ == "__main__":
    main(*sys.argv[1:])

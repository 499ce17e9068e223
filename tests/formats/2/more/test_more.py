"""Owns the goldens that have a `test`."""

import torch

import gm


def test_values(golden):
    golden.check((gm.randn(4, 8) * 2).bfloat16())


def test_declared(golden):
    golden.check(gm.randn(4, 8) * 3, precision="bf16", device="cpu")


def test_run(golden):
    golden.run(gm.seeded(torch.nn.Linear(8, 4)), gm.randn(3, 8))

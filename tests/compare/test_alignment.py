"""Gradients are known by value when their parameters have been renamed, transposed, fused or split."""

import pytest
import torch

import gm
from gm.compare.differences import failures
from gm.compare.outputs import split
from gm.compare.rules import Rules
from gm.environment.detect import CPU, detect_key
from gm.measure.assemble import values_golden

Q, K, V, O = (gm.randn(8, 8, seed=seed) for seed in range(4))  # noqa: E741
BIAS, NOISE = gm.randn(8, seed=4), gm.randn(8, seed=5) * 1e-12
APART = {"q": Q, "k": K, "v": V, "o": O, "q_bias": BIAS, "k_bias": 0 * NOISE}
FUSED = {"qkv": torch.cat([Q, K, V]), "out": O, "bias": torch.cat([BIAS, 0 * NOISE])}


def failing(now, then):
    def outputs(gradients):
        return split(BIAS, Rules(), gradients)

    golden = values_golden(detect_key(CPU, "fp32"), outputs(then), ())[0]
    return {(each.site.name, each.kind) for each in failures(outputs(now), golden, "fp32")}


@pytest.mark.parametrize(
    ("now", "then"),
    [
        ({f"body.{name}": tensor for name, tensor in reversed(APART.items())}, APART),
        (FUSED, APART),
        (APART, FUSED),
        ({"kvq": torch.cat([K, V, Q], 1), "o": O}, {"q": Q, "k": K, "v": V, "o": O}),
        ({"conv": Q.view(8, 8, 1, 1), "turned": K.T}, {"q": Q, "k": K}),
        ({"1": Q, "2": K}, {"0": Q, "1": K}),
    ],
    ids=["wrapped", "fused", "split", "fused in another order", "reshaped", "renumbered"],
)
def test_the_same_gradients_pass(now, then):
    assert failing(now, then) == set()


def test_a_fault_in_one_part_fails_under_the_name_that_the_part_had():
    assert failing(FUSED | {"qkv": torch.cat([Q, K * 1.001, V])}, APART) == {("k", "values")}


def test_a_renamed_gradient_that_is_wholly_wrong_fails():
    assert failing({"a": Q, "b": V}, {"q": Q, "k": K}) == {("k", "values")}


@pytest.mark.parametrize(
    ("now", "then", "name"),
    [
        ({"a": Q}, {"q": Q, "k": K}, "k"),
        ({"0": Q, "1": V, "2": K}, {"0": Q, "1": K}, "1"),
        ({"qkv": torch.cat([Q, K, V])}, {"q": Q, "k": K}, "qkv"),
    ],
    ids=["gone", "new under an old name", "new inside a fused one"],
)
def test_no_gradient_goes_unaccounted(now, then, name):
    assert (name, "structure") in failing(now, then)

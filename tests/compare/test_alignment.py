"""Gradients follow their parameters when those are renamed, transposed, fused or split."""

import pytest
import torch

import gm
from gm.compare.differences import failures
from gm.compare.outputs import split
from gm.compare.parameters import Weight
from gm.compare.rules import Rules
from gm.environment.detect import CPU, detect_key
from gm.measure.assemble import values_golden


class Trained:
    """A weight with its gradient, which go through the same changes."""

    def __init__(self, *shape, seed=0, pair=None):
        self.weight, self.gradient = pair or (gm.randn(*shape, seed=seed), gm.randn(*shape, seed=seed + 100))

    def changed(self, change):
        return Trained(pair=(change(self.weight), change(self.gradient)))

    def with_gradient(self, gradient):
        return Trained(pair=(self.weight, gradient))


def joined(*parts, axis=0, heads=1):
    def join(tensors):
        return torch.cat([each.unflatten(axis, (heads, -1)) for each in tensors], axis + 1).flatten(axis, axis + 1)

    return Trained(pair=(join([each.weight for each in parts]), join([each.gradient for each in parts])))


Q, K, V, OUT = (Trained(8, 8, seed=seed) for seed in range(4))
Q_BIAS, K_BIAS, OUT_BIAS = (Trained(pair=(torch.zeros(8), gm.randn(8, seed=seed))) for seed in range(3))
APART = {"q": Q, "k": K, "v": V, "out": OUT, "q_bias": Q_BIAS, "k_bias": K_BIAS, "out_bias": OUT_BIAS}


def fused(heads=1):
    return {
        "o_bias": OUT_BIAS,
        "qkv": joined(Q, K, V, heads=heads),
        "o": OUT,
        "bias": joined(Q_BIAS, K_BIAS, heads=heads),
    }


def failing(now, then):
    def outputs(trained):
        found = split(Q.weight, Rules(), {name: each.gradient for name, each in trained.items()})
        return found.with_weights({name: Weight(each.weight) for name, each in trained.items()})

    golden = values_golden(detect_key(CPU, "fp32"), outputs(then), ())[0]
    return {(each.site.name, each.kind) for each in failures(outputs(now), golden, "fp32")}


@pytest.mark.parametrize(
    ("now", "then"),
    [
        ({f"body.{name}": each for name, each in reversed(APART.items())}, APART),
        (fused(), APART),
        (APART, fused()),
        (fused(heads=2), APART),
        (APART, fused(heads=4)),
        ({"kvq": joined(K, V, Q, axis=1)}, {"q": Q, "k": K, "v": V}),
        ({"q": Q.changed(lambda x: x.view(8, 8, 1, 1)), "k": K.changed(torch.t)}, {"q": Q, "k": K}),
        ({"q": Q.changed(torch.t)}, {"q": Q}),
        ({"1": Q, "2": K}, {"0": Q, "1": K}),
    ],
    ids=["wrapped", "fused", "split", "by head", "from heads", "reordered", "reshaped", "transposed", "renumbered"],
)
def test_the_same_gradients_pass(now, then):
    assert failing(now, then) == set()


@pytest.mark.parametrize(
    ("now", "names"),
    [
        ({"qk": joined(Q, K.with_gradient(K.gradient * 1.001))}, {"qk"}),
        ({"qk": joined(Q.with_gradient(K.gradient), K.with_gradient(Q.gradient))}, {"qk"}),
        ({"a": Q.with_gradient(Q.gradient.T), "b": K}, {"a"}),
        ({"a": Q.with_gradient(K.gradient), "b": K.with_gradient(Q.gradient)}, {"a", "b"}),
    ],
    ids=["one part", "halves swapped", "transposed alone", "swapped"],
)
def test_a_gradient_that_has_not_gone_the_way_of_its_weight_fails(now, names):
    assert failing(now, {"q": Q, "k": K}) == {(name, "values") for name in names}


@pytest.mark.parametrize(
    ("now", "then", "name"),
    [
        ({"a": Q}, {"q": Q, "k": K}, "k"),
        ({"0": Q, "1": V, "2": K}, {"0": Q, "1": K}, "1"),
        ({"qkv": joined(Q, K, V)}, {"q": Q, "k": K}, "qkv"),
    ],
    ids=["gone", "new under an old name", "new inside a fused one"],
)
def test_no_gradient_goes_unaccounted(now, then, name):
    assert (name, "structure") in failing(now, then)

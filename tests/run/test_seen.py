"""What a pass computes or changes in unusual places is checked too."""

import collections.abc
import types

import numpy as np
import pytest
import torch
from torch import nn

import gm
from gm.environment.detect import CPU
from gm.environment.flags import STRICT
from gm.run.float64 import Float64
from gm.run.options import Options
from gm.run.runner import Runner
from gm.tensors.tree import mapped

X = gm.randn(4, 8, seed=0)


def runner(model, inputs, **options):
    return Runner(model, inputs, Options.parse(**options), CPU)


def in_float64(model, inputs):
    own = runner(model, inputs)
    own.run(STRICT)
    return Float64(own, CPU).run().outputs.by_path["output"].fields[""]


class Layer(nn.Linear):
    def forward(self, x):
        return super().forward(x) + self.slope * (self.bias - self.bias.detach())


@pytest.mark.parametrize("place", ["input", "module"])
def test_gradients_of_a_module_that_the_model_does_not_hold(changed, place):
    def build(is_changed):
        zoo = types.ModuleType("zoo")
        zoo.net = gm.seeded(Layer(8, 8))
        zoo.net.slope = 0.01 * is_changed
        return (lambda net, x: net(x), (zoo.net, X)) if place == "input" else (lambda x: zoo.net(x), X)

    case = changed(build, backward=True)
    assert [case.result(each)["status"] for each in (False, True)] == ["pass", "fail"]


def test_a_write_into_an_array(changed):
    def build(is_changed):
        def model(x, out):
            out[:] = x.sin().numpy() * (1.01 if is_changed else 1)
            return x.cos()

        return model, (X, np.zeros((4, 8), np.float32))

    case = changed(build)
    assert [case.result(each)["status"] for each in (False, True)] == ["pass", "fail"]


def test_a_write_into_the_wrong_input(changed):
    def build(is_changed):
        def store(keys, values, x):
            (values if is_changed else keys)[0] = x
            return x.sin()

        return store, (torch.zeros(4, 8), torch.zeros(4, 8), X[0])

    assert changed(build).result()["status"] == "fail"


@pytest.mark.parametrize(("shift", "word"), [(0, None), (1, "stateful")])
def test_a_buffer_that_is_rolled(shift, word):
    class Ring(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("ring", X.clone())

        def forward(self, x):
            return x * self.ring.copy_(self.ring.roll(shift, 0))

    assert getattr(runner(Ring(), X).run(STRICT).impurity, "word", None) == word


def test_a_write_before_the_first_update_is_made_once():
    net = gm.seeded(nn.Linear(8, 2))
    start = net.weight.detach().clone()

    def train(x):
        net(x).sum().backward()
        net.weight.data.mul_(0.5)
        torch.optim.SGD(net.parameters(), 0.0).step()

    runner(train, X).run(STRICT)
    assert torch.equal(net.weight, start / 2)


def test_a_hook_that_a_pass_installs_is_rewound_with_its_flag():
    class Capturing(nn.Linear):
        is_hooked = False

        def forward(self, x):
            if not self.is_hooked:
                self.is_hooked = True
                self.register_forward_hook(lambda *_: None)
            return super().forward(x) * len(self._forward_hooks)

    own = runner(Capturing(8, 2), X)
    first, second = (own.run(STRICT).value for _ in "12")
    assert torch.equal(first, second)


def test_float64_keys_are_sorted_with_all_their_bits():
    times = 1.7e9 + torch.arange(4, dtype=torch.float64)
    assert torch.equal(in_float64(lambda x, t: x[t.topk(2).indices], (X, times)), X[[3, 2]].double())


def test_another_librarys_operator_is_not_known_by_its_name():
    library = torch.library.Library("namesakes", "DEF")
    for name in ("fill_empty", "topk"):
        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, torch.sin, "CPU")
    found = in_float64(lambda x: torch.ops.namesakes.topk(torch.ops.namesakes.fill_empty(x)), X)
    torch.testing.assert_close(found, X.double().sin().sin(), rtol=1e-12, atol=0)


def test_a_copied_container_keeps_its_attributes_and_shares_no_items():
    class Batch(list):
        scale = 1

    class Log(collections.abc.Mapping):
        def __init__(self):
            self.held = {"n": 1}

        def __getitem__(self, key):
            return self.held[key]

        def __setitem__(self, key, value):
            self.held[key] = value

        def __iter__(self):
            return iter(self.held)

        def __len__(self):
            return len(self.held)

    batch = Batch([log := Log()])
    batch.scale = 5
    twin = mapped(lambda number: number + 1, batch)
    assert (twin.scale, twin[0]["n"], log["n"]) == (5, 2, 1)

"""Every pass starts from the same state, wherever the model keeps it."""

import collections
import dataclasses
import importlib
import itertools
import os
import random

import numpy as np
import pytest
import torch
from measured import Recorded
from torch import nn

import gm
from gm.environment.detect import CPU
from gm.environment.flags import STRICT
from gm.errors import Refusal
from gm.measure.golden import inputs_of
from gm.run.float64 import Float64
from gm.run.options import Options
from gm.run.reach import Reach
from gm.run.runner import Runner

CALLS = 0


class Counter:
    def __init__(self):
        self.count = 0

    def __call__(self):
        self.count += 1
        return self.count


class Slotted:
    __slots__ = ("count",)

    def __call__(self):
        self.count = getattr(self, "count", 0) + 1
        return self.count


class Shared:
    count = 0

    def __call__(self):
        Shared.count += 1
        return Shared.count


@dataclasses.dataclass
class Schedule:
    sigmas: torch.Tensor
    index: int = 0


def in_a_global():
    global CALLS
    CALLS += 1
    return CALLS


def in_a_closure():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def deep_in_a_module():
    module = nn.Module()
    module.held = {"a": [{"b": [{"c": [torch.zeros(())]}]}]}
    return lambda: module.held["a"][0]["b"][0]["c"][0].add_(1)


def by(make, step):
    return lambda: (lambda held: lambda: step(held))(make())


SOURCES = {
    "object": Counter,
    "slots": Slotted,
    "class": Shared,
    "global": lambda: in_a_global,
    "closure": in_a_closure,
    "tensor in a module's attribute": deep_in_a_module,
    "list": by(list, lambda held: held.append(0) or len(held)),
    "set": by(set, lambda held: held.add(len(held)) or len(held)),
    "queue": by(lambda: collections.deque([1, 2, 3]), lambda held: held.rotate() or held[0]),
    "array": by(lambda: np.zeros(1), lambda held: float(np.add(held, 1, out=held)[0])),
    "rolled tensor": by(lambda: torch.arange(1.0, 8), lambda held: held.copy_(held.roll(1))[0]),
    "NumPy": by(lambda: np.random.default_rng(0), lambda held: held.random()),
    "old NumPy": by(lambda: np.random.RandomState(0), lambda held: held.randn()),
    "Python": lambda: random.Random(0).random,
    "torch": by(lambda: torch.Generator().manual_seed(0), lambda held: torch.rand((), generator=held)),
}


def runner_of(model, inputs, **options):
    return Runner(model, inputs, Options.parse(**options), CPU)


def only(outputs):
    return outputs.by_path["output"].fields[""]


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_state_is_rewound_and_needs_no_waiver(make):
    source = make()
    runner = runner_of(lambda x: x * source(), gm.randn(4))
    run = runner.run(STRICT)
    assert run.impurity is None
    assert all(torch.equal(only(runner.again()), run.value) for _ in range(2))


def test_an_optimizers_momentum_is_rewound_and_follows_into_float64():
    model, x = gm.seeded(nn.Linear(8, 1)), gm.randn(32, 8)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train(x):
        with torch.enable_grad():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            schedule.step()
        return model(x)

    train(x)
    recorded = Recorded(train, x, allow="stateful")
    assert recorded.golden.reference and not recorded.record.unavailable
    assert not recorded.passes(recorded.value * 1.001)


def test_gradients_that_a_pass_leaves_are_rewound():
    model = gm.seeded(nn.Linear(8, 1))

    def saliency(x):
        with torch.enable_grad():
            model(x).sum().backward()
        return model.weight.grad

    runner = runner_of(saliency, gm.randn(4, 8))
    first = runner.run(STRICT).value.clone()
    assert torch.equal(only(runner.again()), first)


def test_state_among_the_inputs_stands_where_one_pass_leaves_it():
    def step(x, counter, schedule, log, generator):
        schedule.index += 1
        log.append(counter())
        return x * schedule.sigmas[schedule.index] * len(log) + torch.rand(4, generator=generator)

    def fresh():
        return gm.randn(4, seed=0), Counter(), Schedule(gm.rand(9, seed=1)), [], torch.Generator().manual_seed(3)

    inputs, plain = fresh(), fresh()
    sigmas, runner = inputs[2].sigmas, runner_of(step, inputs)
    assert torch.equal(runner.run(STRICT).value, expected := step(*plain))
    with runner.undisturbed():
        assert torch.equal(only(runner.again()), expected)
        Float64(runner, CPU).run()
    assert (inputs[1].count, inputs[2].index, inputs[3]) == (1, 1, [1]) and inputs[2].sigmas is sigmas
    assert torch.equal(inputs[4].get_state(), plain[4].get_state())
    assert inputs_of(runner)["seed of input.4"] == "3" and runner.inputs.unknown() == ["1"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (lambda: 1 + 1e-3 * np.random.default_rng().random(), "a generator without a seed"),
        (by(lambda: itertools.count(1), next)(), "the iterator `held`"),
        (by(lambda: iter([1]), next)(), "raised StopIteration"),
        (by(lambda: itertools.chain([2], itertools.repeat(1)), next)(), "the iterator `held`"),
    ],
)
def test_passes_that_still_differ_are_refused(source, reason):
    with pytest.raises(Refusal, match=reason.replace("`held", "`.*held")):
        Recorded(lambda x: x * source(), gm.randn(4, 8))


def test_what_an_import_registers_lasts_and_the_rest_is_restored(tmp_path, monkeypatch):
    (tmp_path / "lazy_backend.py").write_text("import lazy_front\nlazy_front.KERNELS['twice'] = lambda x: 2 * x\n")
    (tmp_path / "lazy_front.py").write_text(
        "KERNELS, CALLS = {}, []\n"
        "def run(x):\n"
        "    CALLS.append(1)\n"
        "    import lazy_backend\n"
        "    return KERNELS['twice'](x) * len(CALLS)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    x = gm.randn(4, 8)
    recorded = Recorded(importlib.import_module("lazy_front").run, x)
    assert recorded.passes(2 * x)


def test_a_sum_in_another_order_each_time_is_noise():
    def cancelling(x):
        order = np.random.default_rng(list(os.urandom(4))).permutation(len(x))
        return sum(x[at] for at in order)

    x = gm.randn(20, 64)
    recorded = Recorded(cancelling, torch.cat([100 * x, -100 * x, x]))
    assert recorded.passes(recorded.value)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_data_of_a_loader_with_workers_stays_on_the_cpu(workers):
    rows = [{"x": torch.ones(2)}]
    reach = Reach.of({"": torch.utils.data.DataLoader(rows, num_workers=workers)})
    assert (id(rows[0]["x"]) in reach.on_host) == bool(workers)

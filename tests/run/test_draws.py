"""Portable draws: their values, and what they do and do not depend on."""

import hashlib

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import gm
from gm.environment.detect import CPU
from gm.environment.flags import STRICT
from gm.run.decisions import Decisions, Replay
from gm.run.float64 import Float64
from gm.run.options import Options
from gm.run.runner import Runner

P = gm.rand(6, 5, seed=0)
DRAWS = {
    "rand": lambda p: torch.rand(6, 5),
    "randn": lambda p: torch.randn(6, 5),
    "randint": lambda p: torch.randint(-3, 1000, (30,)),
    "random_": lambda p: torch.empty(3, dtype=torch.int64).random_(),
    "randperm": lambda p: torch.randperm(30),
    "dropout": lambda p: F.dropout(torch.ones_like(p), 0.5),
    "bernoulli": torch.bernoulli,
    "multinomial": lambda p: torch.multinomial(p, 1),
    "without replacement": lambda p: torch.multinomial(p, 3),
    "with replacement": lambda p: torch.multinomial(p, 9, True),
    "normal": lambda p: torch.normal(p, p[0]),
    "exponential": lambda p: torch.empty_like(p).exponential_(2),
    "geometric": lambda p: torch.empty_like(p).geometric_(0.3),
    "cauchy": lambda p: torch.empty_like(p).cauchy_(),
    "log_normal": lambda p: torch.empty_like(p).log_normal_(0, 1),
    "poisson": lambda p: torch.poisson(9 * p),
    "binomial": lambda p: distributions.Binomial(9, p).sample(),
    "gamma": lambda p: distributions.Gamma(p + 1, 1).sample(),
    "dirichlet": lambda p: distributions.Dirichlet(p + 1).sample(),
    "rrelu": lambda p: F.rrelu(p - 0.5, training=True),
    "loader": lambda p: torch.cat([batch for _ in "12" for batch in DataLoader(range(9), 4, shuffle=True)]),
}
ROUNDED = ("exponential", "cauchy", "log_normal", "gamma", "dirichlet", "rrelu")  # made with `log` and the like
PINNED = {
    "rand": "66a44f334832",
    "randn": "932ed62a4a84",
    "randint": "667289fd5296",
    "random_": "4e4db7a38859",
    "randperm": "332c3760fc61",
    "dropout": "b324233327bd",
    "bernoulli": "b3b5b46002dd",
    "multinomial": "bd3535f7e23e",
    "without replacement": "5abd705965f7",
    "with replacement": "6b1b6c51c7b9",
    "normal": "62bf6e4e4682",
    "exponential": "aa220ab04714",
    "geometric": "7076a055a402",
    "cauchy": "bafd35f897a9",
    "log_normal": "d18b5788d1fd",
    "poisson": "bfc6ddbe1a90",
    "binomial": "3f14d240f6e8",
    "gamma": "818998dd494b",
    "dirichlet": "edaf7951721c",
    "rrelu": "a530e3cfea4b",
    "loader": "e46f19a678bd",
}


def portable(model, inputs=P, seed=0, **options):
    torch.manual_seed(seed)
    runner = Runner(model, inputs, Options.parse(allow="random", **options), CPU)
    run = runner.with_draws(runner.run(STRICT), "portable")
    return runner, run.outputs.value()


def drawn(model, inputs=P, seed=0):
    return portable(model, inputs, seed)[1]


def digest(name, values):
    whole = (values.double() * 64).round() if name in ROUNDED else values
    return hashlib.sha256(repr(whole.tolist()).encode()).hexdigest()[:12]


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_pinned_and_the_same_in_float64(name):
    runner, values = portable(DRAWS[name])
    assert (runner.draws, runner.unportable, digest(name, values)) == ("portable", None, PINNED[name])
    gm.assert_close(Float64(runner, CPU).run().outputs.value().to(values.dtype), values)
    assert not torch.equal(drawn(DRAWS[name], seed=1), values)


@pytest.mark.parametrize(
    "law",
    [
        distributions.Normal(1.0, 2.0),
        distributions.Uniform(-1.0, 3.0),
        distributions.Exponential(2.0),
        distributions.Gamma(0.5, 2.0),
        distributions.Beta(2.0, 5.0),
        distributions.Poisson(3.0),
        distributions.Binomial(9, torch.tensor(0.3)),
        distributions.Bernoulli(0.2),
        distributions.Geometric(0.3),
        distributions.OneHotCategorical(torch.tensor([0.1, 0.0, 0.9])),
    ],
    ids=lambda law: type(law).__name__,
)
def test_the_draws_have_their_distribution(law):
    values = drawn(lambda _: law.sample((10_000,)))
    assert ((values.mean(0) - law.mean).abs() <= 0.04 * law.stddev).all()  # four standard errors
    gm.assert_close(values.std(0), law.stddev, rtol=0.08, atol=0)


def own(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("rand", lambda p: torch.empty(5, 6).t().uniform_()),
        ("rand", lambda p: torch.rand_like(p.t().contiguous().t())),
        ("rand", lambda p: torch.rand(6, 5, out=torch.empty(0))),
        ("rand", lambda p: torch.rand(6, 5, generator=own())),
        ("rand", lambda p: [torch.randn(99), torch.manual_seed(0), torch.rand(6, 5)][2]),
        ("randn", lambda p: torch.empty(6, 5, dtype=torch.float64).normal_().float()),
        ("randn", lambda p: torch.normal(0, 1, (6, 5))),
        ("dropout", lambda p: torch.native_dropout(torch.ones_like(p), 0.5, True)[0]),
        ("dropout", torch.inference_mode()(lambda p: F.dropout(torch.ones_like(p), 0.5))),
        ("bernoulli", lambda p: torch.empty_like(p).bernoulli_(p)),
        ("randint", lambda p: torch.empty(30, dtype=torch.int64).random_(-3, 1000)),
    ],
)
def test_other_ways_to_make_the_same_draw(name, other):
    assert torch.equal(drawn(other), drawn(DRAWS[name]))


def test_a_draw_depends_on_how_many_came_before_and_not_on_their_size():
    first, second = drawn(lambda _: (torch.rand(4), torch.rand(4)))
    assert not torch.equal(first, second)
    assert torch.equal(drawn(lambda _: (torch.randperm(99), torch.rand(4, generator=own(5)), torch.rand(4)))[2], second)


def test_16_bits_stay_below_one():
    assert drawn(lambda _: torch.rand(10_000, dtype=torch.bfloat16)).max() < 1


def test_a_checkpoint_draws_its_mask_again():
    def gradient(x):
        with torch.enable_grad():
            y = checkpoint(F.dropout, x.requires_grad_(), use_reentrant=False)
            return y / x, torch.autograd.grad(y.sum(), x)[0]

    gm.assert_close(*drawn(gradient))


def test_dropout_inside_attention_is_portable():
    layer = gm.seeded(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3))
    runner, values = portable(layer, gm.randn(5, 2, 8, seed=1))
    gm.assert_close(Float64(runner, CPU).run().outputs.value().float(), values)
    assert runner.unportable is None and float(values[0, 0, 0]) == pytest.approx(0.39504, abs=1e-4)


def test_a_sampled_token_is_a_decision():
    runner, values = portable(DRAWS["multinomial"])
    runner.again(within=[decisions := Decisions()])
    moved = runner.again(within=[replay := Replay(decisions.taken)], change=lambda _, p: p.flip(1))
    assert torch.equal(moved.value(), values) and replay.tipped == "aten.multinomial"


def test_a_model_that_draws_nothing_keeps_its_ordinary_pass():
    runner = Runner(nn.Dropout().eval(), P, Options(), CPU)
    assert runner.with_draws(run := runner.run(STRICT), "portable") is run and runner.draws is None

"""Runs of other shapes: samplers, epochs, chaos, ties, and mistakes."""

import itertools

import pytest
import torch
from measured import Recorded
from runs import place
from torch import nn

import gm
from gm.run.steps import drive


def test_a_sampler_is_placed_at_its_step_and_can_be_looked_up(changed):
    def build(change):
        net = gm.seeded(nn.Linear(8, 8))

        @torch.no_grad()
        def sample(x):
            for step in range(4):
                yield x.sub_((0.5005 if change and step == 2 else 0.5) * net(x))

        return sample, gm.randn(4, 8)

    case = changed(build)
    assert place(case.quickly(True)) == ("fail", "model", 2, "forward")
    with case.project.entered():
        found = gm.lookup("case")
        assert len(found.expected) == 4 and not torch.equal(*found.expected[:2])
        found.assert_close(found.expected)


def epochs(change):
    """The optimizer is outside, and each step makes three updates."""
    net = gm.seeded(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.91 if change == "momentum" else 0.9)

    def train(x):
        for epoch in range(2):
            for batch in x.split(4):
                optimizer.zero_grad()
                for part in batch.split(2 if change == "in parts" else 4):
                    (net(part).square().sum() / 40).backward()
                optimizer.step()
            if change == "overflow" and epoch and x.dtype == torch.float32:
                net[0].bias.data[0] = torch.nan
            yield

    return train, gm.randn(12, 4)


@pytest.mark.slow
def test_a_step_may_be_an_epoch(changed):
    case = changed(epochs)
    assert case.quickly("in parts", deep=True)["status"] == "pass"
    assert place(case.quickly("momentum")) == ("fail", "model", 0, "update")
    assert case.quickly("overflow")["status"] == "fail"


def logistic(change, kept=lambda x: x, fetch=lambda x: x):
    def iterate(x):
        state = kept(x)
        for step in range(60):
            x = fetch(state)
            x = 3.9 * (1 - x) * x if change == "reordered" else 3.9 * (x * (1 - x))
            state = kept(x := x * (0.999 if change == step else 1))
            yield x.clone()

    return iterate, gm.rand(4) * 0.8 + 0.1


@pytest.mark.slow
def test_a_chaotic_run_is_checked_to_its_end(changed):
    case = changed(lambda change: logistic(change or None))
    healthy = case.quickly("reordered")
    assert (healthy["status"], healthy["warnings"]) == ("pass", ())
    assert [place(case.quickly(step)) for step in (3, 59)] == [("fail", "model", step, "forward") for step in (3, 59)]


@pytest.mark.slow
def test_chaos_that_cannot_be_held_is_refused_unless_it_may_be_blunt(project, changed):
    def build(_):
        return logistic(None, lambda x: [[[x * 1]]], lambda state: state[0][0][0])

    with pytest.raises(AssertionError, match='"cause": ?"blunt"'):
        changed(build)
    assert "steps are not checked" in changed(build, allow="blunt").recorded[0]["warnings"][0]


def test_freezing_one_of_two_models_for_a_while_changes_nothing(changed):
    def build(change):
        first, second = (gm.seeded(nn.Linear(4, 4), seed=seed) for seed in range(2))

        def train(x):
            optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (second, first)]
            for _ in range(2):
                for optimizer, sign in zip(optimizers, (1, -1.001 if change == "fault" else -1), strict=True):
                    second.requires_grad_(sign == 1 or not change)
                    optimizer.zero_grad()
                    (sign * second(first(x)).sin().mean()).backward()
                    optimizer.step()
                yield

        return train, gm.randn(8, 4)

    case = changed(build)
    assert case.quickly("frozen", deep=True)["status"] == "pass"
    assert place(case.quickly("fault")) == ("fail", "model", 0, "backward")


def test_a_tipped_relu_is_a_tie_and_hides_no_later_fault(changed):
    def build(change):
        net = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
        net[0].weight.data.fill_(0.7)
        net[0].bias.data.fill_(-0.7).nextafter_(torch.tensor(-1.0 if change else 0.0))
        net[0].bias.data.add_(2**-24 if change else 0)

        def train(x):
            optimizer = torch.optim.SGD(net.parameters(), 1e-3)
            for step in range(3):
                optimizer.zero_grad()
                net(x).sum().mul(1.01 if change == "fault" and step == 2 else 1).backward()
                optimizer.step()
                yield

        return train, torch.tensor([[1.0], [3.3], [4.1]])

    case = changed(build)
    tied = case.quickly("last bit")
    assert tied["status"] == "pass" and "threshold_backward" in tied["warnings"][0]
    assert place(case.quickly("fault")) == ("fail", "model", 2, "backward")


def test_the_value_of_a_run_is_the_list_of_its_steps():
    assert Recorded(lambda x: (x * n for n in (1, 2)), torch.ones(1)).value == [torch.ones(1), torch.full((1,), 2.0)]


@pytest.mark.parametrize(
    ("steps", "options", "words"),
    [
        ((), {}, "before its first `yield`"),
        (itertools.count(), {}, "has not ended"),
        ((1,), {"backward": True}, "Remove"),
    ],
)
def test_mistakes_are_named(monkeypatch, steps, options, words):
    monkeypatch.setattr(drive, "MAX_STEPS", 5)
    with pytest.raises(gm.GmError, match=words):
        Recorded(lambda x: (x for _ in steps), torch.ones(1), **options)


def test_an_update_after_the_last_yield_belongs_to_the_last_step(changed):
    def build(change):
        net = gm.seeded(nn.Linear(4, 1))

        def train(x):
            for step in range(2):
                yield (loss := net(x).square().mean())
                loss.backward()
                torch.optim.SGD(net.parameters(), 0.11 if change == "rate" and step else 0.1).step()
            return loss if change == "returns" else None

        return train, gm.randn(8, 4)

    case = changed(build)
    assert place(case.quickly("rate")) == ("fail", "model", 1, "update")
    assert "Yield that too" in case.use("returns").gm("verify").text


def test_a_decoder_that_yields_tokens_is_checked_by_their_odds(changed):
    def build(change):
        logits = gm.randn(3, 2, 12)

        def decode(generator):
            for step, row in enumerate(logits):
                yield torch.multinomial((row / (1.001 if change and step else 1)).softmax(-1), 1, generator=generator)

        return decode, torch.Generator().manual_seed(0)

    result = changed(build).quickly(True)
    assert (*place(result), result["where"]) == ("fail", "model", 1, "forward", "1.(odds)")


def test_a_generator_that_has_drawn_before_is_another_input(changed):
    def build(change):
        generator = torch.Generator().manual_seed(0)
        torch.randn(3 if change else 0, generator=generator)
        return lambda own: torch.randn(4, generator=own), generator

    assert changed(build).quickly(True)["cause"] == "inputs"


@pytest.mark.skipif(not hasattr(torch.optim, "Adafactor"), reason="this torch lacks it")
def test_an_optimizer_that_torch_exports_under_another_module_is_rewound(changed):
    def build(change):
        net = gm.seeded(nn.Linear(4, 2))
        optimizer = torch.optim.Adafactor(net.parameters())

        def train(x):
            net(x).square().mean().backward()
            yield optimizer.step()

        return train, gm.randn(8, 4)

    assert changed(build).quickly(False, deep=True)["status"] == "pass"


def test_a_run_that_draws_is_not_taken_for_its_own_repeat(project):
    project.cases(
        """
        import itertools

        @gm.case
        def case():
            calls = itertools.count(1)

            def sample(x):
                yield (x + torch.randn(8, 8)) * (1 + 1e-3 * next(calls))

            return sample, gm.randn(8, 8)
        """
    )
    result = project.gm("regenerate", "--json").expect(1).result
    assert (result["status"], "cannot rewind" in result["message"]) == ("refused", True)


def test_a_gradient_that_its_own_step_leaves_unused_does_not_count(changed):
    def build(freezes):
        maker, judge = (gm.seeded(nn.Linear(4, 4), seed=seed) for seed in (0, 1))

        def train(x):
            optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (judge, maker)]
            for turn in range(4):
                judge.requires_grad_(not (freezes and turn % 2))
                optimizers[turn % 2].zero_grad()
                judge(maker(x)).square().mean().backward()
                optimizers[turn % 2].step()
            judge.requires_grad_(True)

        return train, gm.randn(8, 4)

    assert changed(build).quickly(True)["status"] == "pass"

"""Runs that misuse autocast or a GradScaler."""

import contextlib

import pytest
import torch
from runs import place
from torch import nn

import gm

pytestmark = pytest.mark.skipif(torch.__version__ < (2, 4), reason="it has no GradScaler for the CPU")


def mixed(change):
    net = gm.seeded(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)))

    def train(x, y):
        optimizer, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu")
        with torch.autocast("cpu") if change == "stale cache" else contextlib.nullcontext():
            for step in range(5):
                with torch.autocast("cpu"):
                    output = net(x)
                loss = (output.float() - y).square().mean()
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                if change != "clipped while scaled":
                    scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(net.parameters(), 10)
                scaler.step(optimizer)
                scaler.update()
                yield loss * (1.05 if change == "16-bit branch" and step > 2 and output.dtype == torch.bfloat16 else 1)

    return train, (gm.randn(16, 8), gm.randn(16, 4, seed=1))


@pytest.mark.slow
def test_drift_excuses_no_run_that_leaves_its_course(changed):
    case = changed(mixed)
    assert place(case.quickly("clipped while scaled")) == ("fail", "model", 0, "update")
    assert place(case.quickly("stale cache")) == ("fail", "model", 1, "forward")
    assert place(case.quickly("16-bit branch")) == ("fail", "model", 3, "forward")


@pytest.mark.slow
def test_a_run_that_yields_nothing_that_moves_must_keep_its_course_too(changed):
    def counting(change):
        train, inputs = mixed(change)
        return lambda x, y: (x.mean() + step for step, _ in enumerate(train(x, y))), inputs

    assert place(changed(counting).quickly("stale cache")) == ("fail", "model", 1, "forward")

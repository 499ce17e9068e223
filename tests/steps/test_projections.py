"""A tensor's projections do not depend on what is projected beside it."""

import pytest
import torch
from torch import nn

import gm
from gm.environment.flags import STRICT
from gm.run.options import Options
from gm.run.runner import Runner
from gm.run.trace.steps import projected

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def test_together_they_are_what_each_is_alone(device):
    shapes = (), (0, 3), (5, 7), (300, 300), (7, 5), (5, 7), (), (300, 300), (0, 3)
    tensors = [gm.randn(*shape, seed=seed).to(device) for seed, shape in enumerate(shapes)]
    tensors += [tensors[2].T, tensors[3].T, tensors[2].bfloat16(), tensors[2] > 0, tensors[2] * 1j, tensors[2] / 0]
    for tensor, row in zip(tensors, projected(tensors), strict=True):
        assert torch.allclose(row, *projected([tensor]), rtol=1e-11, atol=0)
    assert len({tuple(row.tolist()) for row in projected(tensors)}) == len(tensors) - 1, "the two empty ones are alike"


def test_a_frozen_weight_has_no_update_when_its_neighbours_change(device):
    model = gm.seeded(nn.Sequential(*(nn.Linear(200, 200) for _ in range(4)))).to(device)
    model[1].requires_grad_(False)

    def train(x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.add_param_group({"params": [nn.Parameter(x.new_ones(200, 200)) for _ in range(9)]})
            for part in x.split(4):
                (loss := model(part).square().mean()).backward()
            optimizer.step()
            yield loss

    x = gm.randn(8, 200).to(device)
    columns = Runner(train, x, Options(), x.device).run(STRICT).outputs.prints.columns
    updates = {(each.name, each.round) for each in columns if each.kind == "update"}
    assert {(name.partition(".")[0], round) for name, round in updates} == {("0", 0), ("2", 0), ("3", 0)}

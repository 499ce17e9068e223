"""The run behind the file of format 3 whose steps end at an optimizer's."""

import torch
from torch import nn

import gm


@gm.case
def updates():
    model = gm.seeded(nn.Linear(4, 2))

    def fit(x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in x:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return [model(x[0])]

    return fit, gm.randn(3, 8, 4)

"""The run behind the files of format 3 that hold steps."""

import torch
from torch import nn

import gm


@gm.case
def held():
    """It is chaotic, and its average is kept in 16 bits."""
    model = gm.seeded(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
    model.register_buffer("average", torch.zeros(8, 4, dtype=torch.bfloat16))

    def train(x):
        optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.9)
        for _ in range(24):
            loss = (model(3 * x).sin() - x[:, :1].sin()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            model.average.lerp_(model[0].weight.detach().bfloat16(), 0.1)
            yield loss

    return train, gm.randn(16, 4)

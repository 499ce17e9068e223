"""The script behind the file of format 3 that has an evaluation, settings and two processes."""

import torch
from torch import distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for batch in torch.randn(2, 2, 8, 4):
    optimizer.zero_grad()
    model(batch[dist.get_rank()]).square().mean().backward()
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
    optimizer.step()
    with torch.no_grad():
        model(batch[0])

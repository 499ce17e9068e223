"""The cases behind the files of format 3: one for each thing that it adds."""

import torch
from torch import nn
from torch.nn import functional as F

import gm


class FastAt16Bits(nn.Module):
    def forward(self, x):
        return F.hardswish(x) if x.dtype == torch.bfloat16 else F.silu(x)


def net(middle):
    return gm.seeded(nn.Sequential(nn.Linear(8, 16), middle, nn.Linear(16, 4))).eval()


@gm.case(precisions=("fp32", "bf16"))
def under_autocast():
    return net(FastAt16Bits()), gm.randn(6, 8)


@gm.case
def scores():
    model = net(nn.Tanh())
    return lambda x: model(x).argmax(1), gm.randn(6, 8)


@gm.case
def written():
    model = net(nn.Tanh())
    return lambda x: model(x.tanh_()), gm.randn(6, 8)


@gm.case
def float8():
    model = net(nn.Tanh())
    return lambda x: model(x.to(torch.float8_e4m3fn).float()), gm.randn(6, 8)


@gm.case(devices="cpu")
def waiting():
    return net(nn.ReLU()), gm.randn(2, 8)

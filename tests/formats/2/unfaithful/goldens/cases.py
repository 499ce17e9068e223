"""Healthy models whose goldens of format 2 have no float64 reference, or one that was never the model's function."""

import torch
from torch import nn
from torch.nn import functional as F

import gm


class Fp8Linear(nn.Linear):
    def forward(self, x):
        return F.linear(self.quantised(x), self.quantised(self.weight), self.bias)

    @staticmethod
    def quantised(x):
        scale = x.abs().max() / torch.finfo(torch.float8_e4m3fn).max
        return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale


class ExponentField(nn.Module):
    def forward(self, x):
        exponents = (x.float().view(torch.int32) >> 23) & 0xFF
        return x + (exponents.amax(-1, keepdim=True) - 127).to(x.dtype) / 1024


class FastAt16Bits(nn.Module):
    def forward(self, x):
        return F.hardswish(x) if x.dtype in (torch.float16, torch.bfloat16) else F.silu(x)


class OnlyBf16(nn.Module):
    def forward(self, x):
        assert x.dtype == torch.bfloat16, "this layer takes bf16 only"
        return x.tanh()


def net(middle):
    return gm.seeded(nn.Sequential(nn.Linear(8, 16), middle, nn.Linear(16, 4))).eval()


@gm.case()
def fake_fp8():
    return net(Fp8Linear(16, 16)), gm.randn(6, 8)


@gm.case()
def float_bits():
    return net(ExponentField()).bfloat16(), gm.randn(6, 8).bfloat16()


@gm.case()
def short_branch():
    return net(FastAt16Bits()).bfloat16(), gm.randn(6, 8).bfloat16()


@gm.case()
def asserts_dtype():
    return net(OnlyBf16()).bfloat16(), gm.randn(6, 8).bfloat16()


@gm.case(precisions=("fp32", "bf16"))
def closure():
    """Release 2 ran the closure outside autocast, so the golden at bf16 holds the result at fp32."""
    model = net(nn.Tanh()).train()

    def train(x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in x.split(4):

            def evaluate(batch=batch):
                optimizer.zero_grad()
                loss = model(batch).float().square().mean()
                loss.backward()
                return loss

            yield optimizer.step(evaluate)

    return train, gm.randn(12, 8)

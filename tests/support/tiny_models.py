"""A language model and a mixture of experts in plain torch, with switches for faults and for equal refactors."""

import torch
from torch import nn
from torch.nn import functional as F

import gm


class Rotary(nn.Module):
    def __init__(self, size, short):
        super().__init__()
        self.size, self.short = size, short

    def forward(self, x):
        frequencies = 1e4 ** -(torch.arange(0, self.size, 2, device=x.device).float() / self.size)
        angle = torch.arange(x.shape[1], device=x.device).float()[:, None] * frequencies
        angle = angle.bfloat16() if self.short else angle
        return angle.cos().to(x.dtype), angle.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self, eager):
        super().__init__()
        self.eager = eager
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))

    def project(self, x):
        return self.qkv(x).chunk(3, -1) if hasattr(self, "qkv") else (self.q(x), self.k(x), self.v(x))

    def fuse(self):
        self.qkv = nn.Linear(32, 96)
        for name in ("weight", "bias"):
            getattr(self.qkv, name).data = torch.cat([getattr(layer, name).data for layer in (self.q, self.k, self.v)])
        del self.q, self.k, self.v

    def forward(self, x, cos, sin):
        q, k, v = (t.reshape(*x.shape[:2], 2, 16).transpose(1, 2) for t in self.project(x))
        q, k = (
            torch.cat([t[..., :8] * cos - t[..., 8:] * sin, t[..., 8:] * cos + t[..., :8] * sin], -1) for t in (q, k)
        )
        q, k = q.to(v.dtype) * 2, k.to(v.dtype) * 2  # scores as peaked as those of a trained model
        if self.eager or not hasattr(F, "scaled_dot_product_attention"):
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
            scores = (q @ k.transpose(2, 3) / 4).masked_fill(future, torch.finfo(v.dtype).min)
            y = scores.float().softmax(-1).to(v.dtype) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 8)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(8))

    def forward(self, x):
        best = self.router(x).float().topk(2)
        every = torch.stack([expert(x) for expert in self.experts], -2)
        chosen = every.gather(-2, best.indices[..., None].expand(*best.indices.shape, 32))
        return (chosen * best.values.softmax(-1).to(x.dtype)[..., None]).sum(-2)


class LanguageModel(nn.Module):
    def __init__(self, eager=False, short_angle=False, experts=False):
        super().__init__()
        self.embed, self.rotary, self.attention = nn.Embedding(64, 32), Rotary(16, short_angle), Attention(eager)
        self.mlp = Experts() if experts else nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
        self.head = nn.Linear(32, 64)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.attention(x, *self.rotary(x))
        return self.head(x + self.mlp(x))


def language_model(dtype=torch.float32, length=24, **switches):
    return gm.seeded(LanguageModel(**switches)).eval().to(dtype), (gm.rand(2, length, seed=1) * 64).long()


def after(module, change):
    module.register_forward_hook(lambda _, inputs, output: change(output))


def summed_in_16_bits(x, weight):
    total = x.new_zeros(*x.shape[:-1], len(weight))
    for column in range(x.shape[-1]):
        total = total + x[..., column, None] * weight[:, column]
    return total


def with_a_bad_tile(y):
    y = y.clone()
    y.view(-1)[y.view(-1).float().abs().topk(8).indices] *= 1.25
    return y

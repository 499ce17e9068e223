"""Language models with bf16 weights, as they are shipped. Rounding moves their logits by several percent."""

import torch
from torch import nn
from torch.nn import functional as F

import gm

WIDTH, HEADS, VOCABULARY = 64, 4, 256


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        q, k = rotated(q), rotated(k)
        if hasattr(F, "scaled_dot_product_attention"):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
            scores = (q @ k.transpose(2, 3)).float() / q.shape[-1] ** 0.5
            y = scores.masked_fill(future, -torch.inf).softmax(-1).to(v.dtype) @ v
        return self.out(y.transpose(1, 2).flatten(2))


def rotated(x):
    half = x.shape[-1] // 2
    steps = torch.arange(x.shape[-2], device=x.device).float()[:, None]
    angle = steps * 1e4 ** -(torch.arange(half, device=x.device).float() / half)
    cos, sin, first, second = angle.cos().to(x.dtype), angle.sin().to(x.dtype), x[..., :half], x[..., half:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """Each token goes to two of eight. Where two are nearly tied for it, rounding decides."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 8, bias=False), nn.ModuleList(Mlp() for _ in range(8))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        best = self.router(tokens).float().topk(2)
        shares, y = best.values.softmax(-1).to(x.dtype), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = (best.indices == number).nonzero(as_tuple=True)
            y[rows] += expert(tokens[rows]) * shares[rows, places, None]
        return y.view_as(x)


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.first_norm, self.attention, self.second_norm, self.mlp = RMSNorm(), Attention(), RMSNorm(), mlp()

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


def decoder(mlp):
    head = nn.Linear(WIDTH, VOCABULARY, bias=False)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(mlp), Block(mlp), RMSNorm(), head)
    return gm.seeded(model).eval().bfloat16(), (gm.rand(1, 32) * VOCABULARY).long()


@gm.case
def language_model():
    return decoder(Mlp)


@gm.case
def mixture_of_experts():
    return decoder(Experts)

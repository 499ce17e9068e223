"""One small language model, written twice with no shared name or layout."""

import torch
from torch import nn
from torch.nn import functional as F

import gm

WIDTH, HEADS, WORDS = 32, 2, 50


def failure(*args, **options):
    try:
        gm.assert_same(*args, **options)
    except gm.Mismatch as error:
        return error.report
    raise AssertionError("The sides were found to agree.")


def line_at(source):
    file, _, number = source.rpartition(":")
    with open(file) as lines:  # noqa: PTH123
        return list(lines)[int(number) - 1].strip()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (each(self.norm(x)).unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        scores = q @ k.mT / 4
        x = x + self.o((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(x)))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head.weight = self.embed.weight
        self.register_buffer("speeds", 1e3 ** -torch.arange(WIDTH).div(WIDTH))

    def forward(self, ids):
        angles = torch.arange(ids.shape[1])[:, None] * self.speeds
        return self.head(self.blocks(self.embed(ids) + angles.sin()))


def copied(tensor):
    return nn.Parameter(tensor.detach().clone())


class Cell(nn.Module):
    """Its projections are fused and transposed, and the channels of each head's query and key are reversed."""

    def __init__(self, old, bug):
        super().__init__()
        self.bug, self.gain, self.shift = bug, copied(old.norm.weight), copied(old.norm.bias)

        def fused(name):
            q, k, v = (getattr(each, name) for each in (old.q, old.k, old.v))
            return torch.cat([*(each.unflatten(0, (HEADS, -1)).flip(1).flatten(0, 1) for each in (q, k)), v])

        self.qkv, self.qkv_bias = copied(fused("weight").T), copied(fused("bias"))
        self.weights = nn.ParameterList(copied(each.weight.T) for each in (old.o, old.up, old.down))
        self.biases = nn.ParameterList(copied(each.bias) for each in (old.o, old.up, old.down))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        spread = centred.square().mean(-1, keepdim=True) + (1e-3 if self.bug == "eps" else 1e-5)
        normed = centred * spread.rsqrt() * self.gain + self.shift
        q, k, v = (normed @ self.qkv + self.qkv_bias).unflatten(-1, (3, HEADS, -1)).unbind(2)
        scores = torch.einsum("bthd,bshd->bhts", q, k) * (0.251 if self.bug == "scale" else 0.25)
        x = x + torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v).flatten(2) @ self.weights[0] + self.biases[0]
        wide = x @ self.weights[1] + self.biases[1]
        active = F.gelu(wide, approximate="tanh" if self.bug == "gelu" else "none")
        if self.bug == "gradient":
            active = active * 1.01 - active.detach() * 0.01
        if self.bug == "cast":
            active = active.bfloat16().float()
        return x + active @ self.weights[2] + self.biases[2]


class Port(nn.Module):
    """Its head is not tied, and it computes the speeds of the positions in each call."""

    def __init__(self, old, bug=None):
        super().__init__()
        self.table, self.out = copied(old.embed.weight), copied(old.head.weight)
        self.cells = nn.ModuleList(Cell(block, bug if at == 1 else None) for at, block in enumerate(old.blocks))

    def forward(self, ids):
        speeds = (1e3 ** -torch.arange(WIDTH).div(WIDTH)).to(self.table.dtype)
        x = self.table[ids] + (torch.arange(ids.shape[1])[:, None] * speeds).sin()
        for cell in self.cells:
            x = cell(x)
        return x @ self.out.T


def ported(bug=None, dtype=torch.float32):
    """The port, the original and their input."""
    original = gm.seeded(Original())
    return Port(original, bug).to(dtype), original.to(dtype), (gm.rand(3, 10) * WORDS).long()

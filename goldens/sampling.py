"""A diffusion sampler, which draws at every step from a generator of its own."""

import torch
from torch import nn

import gm


class Denoiser(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.time = nn.Linear(1, width)
        self.first = nn.Conv2d(3, width, 3, padding=1)
        self.middle = nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
        self.last = nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, 3, 3, padding=1))

    def forward(self, x, level):
        hidden = self.first(x) + self.time(level.view(1))[:, None, None]
        hidden = hidden.float()  # under autocast on a CPU, the GroupNorm of older torch takes nothing else
        return self.last(hidden + self.middle(hidden))


class Sampler(nn.Module):
    """DDPM's ancestral sampling."""

    def __init__(self, steps=10):
        super().__init__()
        self.denoiser = Denoiser()
        self.betas = [0.02 * (step + 1) for step in range(steps)]

    def forward(self, x, generator):
        betas = torch.tensor(self.betas, device=x.device)
        levels = (1 - (1 - betas).cumprod(0)).sqrt()
        for step in reversed(range(len(betas))):
            x = (x - betas[step] / levels[step] * self.denoiser(x, levels[step])) / (1 - betas[step]).sqrt()
            if step:
                x = x + betas[step].sqrt() * torch.randn(x.shape, generator=generator).to(x.device)
        return x


@gm.case(precisions=("fp32", "tf32", "bf16"))
def diffusion_sampler():
    return gm.seeded(Sampler()).eval(), (gm.randn(2, 3, 16, 16), torch.Generator().manual_seed(0))

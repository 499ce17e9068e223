"""The cases behind the files of format 2: one for each kind of thing that it adds to format 1."""

import torch
from PIL import Image
from torch import nn

import gm


def net():
    return gm.seeded(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 4))).eval()


@gm.case(precisions=("fp32", "tf32", "fp16", "bf16"), backward=True)
def reference():
    return net(), gm.randn(3, 8)


@gm.case()
def short_weights():
    return net().bfloat16(), gm.randn(3, 8).bfloat16()


@gm.case(compare={"scores": gm.Masked("kept")})
def masked():
    model = net()
    return lambda x: {"scores": model(x), "kept": x[:, 0] > 0}, gm.randn(6, 8)


@gm.case()
def draws():
    model = net()

    def sample(x, generator):
        odds = model(x + torch.randn(x.shape, generator=generator)).softmax(-1)
        return torch.multinomial(odds, 2, generator=generator)

    return sample, (gm.randn(5, 8), torch.Generator().manual_seed(3))


@gm.case()
def image():
    model = net()
    return lambda x: Image.fromarray((model(x).sigmoid() * 255).round().byte().numpy()), gm.randn(6, 8)


@gm.case(precisions=("fp32", "bf16"))
def steps():
    model = net().train()

    def train(x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for batch in torch.randperm(len(x)).split(4):
            loss = model(x[batch]).float().square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield {"loss": loss}

    return train, gm.randn(12, 8)


@gm.case()
def waiting():
    return net(), gm.randn(2, 8)

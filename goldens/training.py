"""A training run with dropout, shuffling and BatchNorm, whose CPU baseline checks it on any device."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import gm

EPOCHS, BATCH = 3, 16


def block(before, after):
    return [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]


@gm.case(precisions=("fp32", "tf32", "bf16"))
def training():
    model = nn.Sequential(*block(3, 16), *block(16, 16), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 4))
    model = gm.seeded(model).train()

    def train(images, labels):
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        batches = DataLoader(TensorDataset(images, labels), BATCH, shuffle=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(batches))
        for _ in range(EPOCHS):
            for x, y in batches:
                loss = F.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                yield {"loss": loss}

    return train, (gm.randn(64, 3, 8, 8), (gm.rand(64) * 4).long())

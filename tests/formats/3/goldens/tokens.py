"""The case behind the file of format 3 that has fingerprints of what its scores were taken from."""

from torch import nn

import gm


@gm.case
def tokens():
    model = gm.seeded(nn.Linear(8, 16)).eval()
    return lambda x: model(x).argmax(1), gm.randn(32, 8)

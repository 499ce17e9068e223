"""The case behind the file of format 3 that has folded scores of both kinds."""

from torch import nn

import gm


@gm.case
def picks():
    head, gate = gm.seeded(nn.ModuleList([nn.Linear(8, 64), nn.Linear(8, 8)])).eval()
    return lambda x: (head(x).argmax(1), x * (gate(x) > 0)), gm.randn(32, 8)

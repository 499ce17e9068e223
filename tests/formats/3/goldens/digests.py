"""The case behind the file of format 3 that has a digest."""

from torch import nn

import gm


@gm.case
def digest():
    return gm.seeded(nn.Linear(8, 4)).bfloat16().eval(), gm.randn(6, 8).bfloat16()

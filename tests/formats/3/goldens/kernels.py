"""The case behind the file of format 3 that has measured a kernel."""

from torch import nn

import gm

silu = gm.reference(lambda x: (x.float() * x.float().sigmoid() * 1.002).to(x.dtype), nn.functional.silu)


@gm.case
def kernel():
    model = gm.seeded(nn.Linear(8, 32)).bfloat16().eval()
    return lambda x: silu(model(x)), gm.randn(32, 8).bfloat16()

"""`gm.seeded` on more and more modules in one list: python benchmarks/many_modules.py [COUNT...]"""

import sys
import time

from torch import nn

import gm

if __name__ == "__main__":
    gm.seeded(nn.Linear(4, 4))
    for count in map(int, sys.argv[1:] or (500, 5_000)):
        for kind in (nn.ModuleList, nn.Sequential):
            model = kind().extend(nn.Linear(4, 4) if at % 2 else nn.LayerNorm(4) for at in range(count))
            start = time.process_time()
            gm.seeded(model)
            print(f"{count:6} modules in a {kind.__name__}: {time.process_time() - start:.2f} s of CPU", flush=True)

"""How often gm catches a kernel that is wrong in one call of many, since the operator check leaves repeated calls out.

    python -m benchmarks.one_call [--device cuda] [--calls N]

The kernel is a layer's product in a loop. Each call in turn is the wrong one.

It is 2% too large, or 25% in 8 elements, in float32 and bf16, also where a residual connection dilutes the error.
"""

import argparse
import itertools
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import gm

from .sweep import driver
from .sweep.architecture import Specimen

FAULTS = {
    "2% too large": lambda y: y * 1.02,
    "8 elements 25% off": lambda y: torch.cat([y[:, :8] * 1.25, y[:, 8:]], 1),
}
planted = {}


def product(x, weight, number):
    result = F.linear(x, weight)
    return planted.get(int(number), torch.clone)(result) if x.dtype != torch.float64 else result


LIBRARY = torch.library.Library("one_call", "DEF")
LIBRARY.define("product(Tensor x, Tensor weight, Tensor number) -> Tensor")
LIBRARY.impl("product", product, "CompositeExplicitAutograd")


class Layer(nn.Linear):
    def forward(self, x, number):
        return torch.ops.one_call.product(x, self.weight, number)


class Residual(Layer):
    """What leaves the module holds only a share of the kernel's error."""

    def forward(self, x, number):
        return x + super().forward(x, number) / 4


class Loop(nn.Sequential):
    def forward(self, rows):
        return torch.stack([self[0](row, torch.tensor(number)).argmax(-1) for number, row in enumerate(rows)])


def specimen(kind, dtype, calls):
    model = gm.seeded(Loop(kind(256, 256, bias=False))).to(dtype)
    return Specimen(model, {"rows": gm.randn(calls, 1, 256).to(dtype)})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--calls", type=int, default=32)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for kind, dtype in itertools.product((Layer, Residual), (torch.float32, torch.bfloat16)):
        with tempfile.TemporaryDirectory() as name:
            folder, case = Path(name), specimen(kind, dtype, options.calls)
            driver.set_up(folder)
            driver.record(folder, "case", case, ["fp32"], options.device)
            for fault, change in FAULTS.items():
                results = []
                for number in range(options.calls):
                    planted[number] = change
                    results.append(driver.check(folder, "case", case, ["fp32"], options.device, ["fp32"])["fp32"])
                    planted.clear()
                caught, named = (
                    sum(each["status"] == "fail" for each in results),
                    sum(each["operator"] == "one_call.product" for each in results),
                )
                print(f"{kind.__name__}, {dtype}, {fault}: {caught} of {options.calls} caught, {named} named")


if __name__ == "__main__":
    main()

"""A `gm verify` of the shipped cases in which most fail, beside one that passes.

python benchmarks/failing.py [--device DEVICE] [--precision PRECISION] [--rounds N]

The fault makes the output of every BatchNorm and LayerNorm 1% larger. The failing run is timed with and without
candidates. Afterwards those are accepted, and the cases verified once more.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

from timing import cost_of

ROOT = Path(__file__).resolve().parent.parent
FAULT = """
from torch import nn

for norm in (nn.BatchNorm2d, nn.LayerNorm):
    norm.forward = lambda self, x, forward=norm.forward: forward(self, x) * 1.01
"""
GM = (sys.executable, "-m", "gm")


def copy_of_the_cases(folder):
    shutil.copytree(ROOT / "goldens", folder / "goldens", ignore=shutil.ignore_patterns(".pending"))
    shutil.copytree(ROOT / ".dvc", folder / ".dvc", ignore=shutil.ignore_patterns("tmp"))
    cost_of("git", "init", folder=folder)
    return folder


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    verify = (*GM, "verify", "--device", options.device, "--precision", options.precision, "--json")
    with tempfile.TemporaryDirectory() as temporary:
        sound, faulty = (copy_of_the_cases(Path(temporary, name)) for name in ("sound", "faulty"))
        (faulty / "goldens/fault.py").write_text(FAULT)
        rounds = [
            (
                cost_of(*verify, folder=sound),
                cost_of(*verify, "--no-candidates", folder=faulty, code=1),
                cost_of(*verify, folder=faulty, code=1),
            )
            for _ in range(options.rounds)
        ]
        for clock in ("wall", "cpu"):
            passing, *failing = (
                statistics.median(getattr(cost, clock) for cost in side) for side in zip(*rounds, strict=True)
            )
            bare, whole = (f"{each:.1f} s ({each / passing:.2f} times)" for each in failing)
            print(f"{clock} time: passing {passing:.1f} s, failing {whole}, and without candidates {bare}")
        results = json.loads(rounds[-1][-1].output)["results"]
        print(dict(Counter(" ".join(filter(None, [each["status"], each["cause"]])) for each in results)))
        for each in results:
            if each["status"] == "fail":
                print(f"  {each['case']}: {each['where']}, {len(each['candidates'])} candidates")
        if shutil.which("dvc"):
            cost_of(*GM, "accept", "--supersede", "-m", "Larger norms", folder=faulty)
            cost_of(*verify, folder=faulty)
            print("The candidates were accepted, and every case passes.")


if __name__ == "__main__":
    main()

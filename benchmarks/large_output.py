"""The memory that one large output takes: python benchmarks/large_output.py [MEGABYTES [gm|golden]]

Each figure is a process's peak resident memory, less that of the same command on a tiny output, as a multiple of the
output's size. It includes the output itself.
"""

import sys
import tempfile
from pathlib import Path

from timing import cost_of

SOURCE = """
import torch

import gm


class Head(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x * {gain})


def parts():
    return gm.seeded(Head(16, 1_000)), gm.randn({rows}, 16)
"""
CASE = """
case = gm.case(name="large")(parts)
"""
TEST = """
@torch.no_grad()
def test_large(golden):
    model, x = parts()
    golden.check(model(x))
"""
GM, PYTEST = (sys.executable, "-m", "gm"), (sys.executable, "-m", "pytest", "test_large.py")
COMMANDS = {  # each with its exit code. Those that fail get a gain of 1%
    "gm regenerate": ((*GM, "regenerate", "large", "--device", "cpu"), 0),
    "gm verify, passing": ((*GM, "verify", "large", "--device", "cpu"), 0),
    "gm verify, failing": ((*GM, "verify", "large", "--device", "cpu"), 1),
    "golden.check, recording": ((*PYTEST, "--gm-regenerate"), 0),
    "golden.check, passing": (PYTEST, 0),
    "golden.check, failing": (PYTEST, 1),
}


def costs(megabytes, names):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "project")
        cost_of("git", "init", folder, folder=temporary)
        cost_of(*GM, "init", "--remote", Path(temporary, "remote"), folder=folder)
        for words, code in map(COMMANDS.get, names):
            source = SOURCE.format(rows=round(250 * megabytes), gain=1 + code / 100)
            (folder / "goldens/large.py").write_text(source + CASE)
            (folder / "test_large.py").write_text(source + TEST)
            yield cost_of(*words, folder=folder, code=code)


def main(size="500", which=""):
    megabytes, names = float(size), [name for name in COMMANDS if name.startswith(which)]
    for name, tiny, large in zip(names, costs(0.1, names), costs(megabytes, names), strict=True):
        times = (large.peak - tiny.peak) / (megabytes * 1e6)
        print(f"{name:24} {times:5.1f} times, {large.peak / 1e6:6.0f} MB in all, {large.cpu:4.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

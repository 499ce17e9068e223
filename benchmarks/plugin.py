"""What 500 checks add to a pytest run: python benchmarks/plugin.py (needs pytest-regressions and pandas)

Each test checks 1,000 floats, and the time of a run without checks is subtracted. As differences of whole runs, the
figures vary by a fifth.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from timing import command, medians, show

TESTS = """
import pytest
import torch

@pytest.mark.parametrize("seed", range(500))
def test_it(seed{fixture}):
    # As on another machine: close to what was recorded, and not equal to it.
    output = torch.randn(10, 100, generator=torch.Generator().manual_seed(seed)) * {scale}
    {check}
"""
CHECKS = {
    "no check": ("", "pass"),
    "gm": (", golden", "golden.check(output)"),
    "torch.load": ("", "torch.testing.assert_close(output, torch.load(f'expect/{seed}.pt'))"),
    "pytest-regressions": (", ndarrays_regression", "ndarrays_regression.check({'output': output.numpy()})"),
}


def write_tests(folder, scale):
    for index, (fixture, check) in enumerate(CHECKS.values()):
        (folder / f"test_{index}.py").write_text(TESTS.format(fixture=fixture, check=check, scale=scale))


def main(folder):
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:randomly"]
    command(sys.executable, "-m", "gm", "init", folder=folder)()
    write_tests(folder, "1")
    command(*pytest, "test_1.py", "--gm-regenerate", folder=folder)()
    subprocess.run([*pytest, "test_3.py", "--regen-all"], cwd=folder, capture_output=True, check=True)
    (folder / "expect").mkdir()
    for seed in range(500):
        torch.save(torch.randn(10, 100, generator=torch.Generator().manual_seed(seed)), folder / f"expect/{seed}.pt")
    write_tests(folder, "(1 + 2e-7)")
    found = medians({name: command(*pytest, f"test_{i}.py", folder=folder) for i, name in enumerate(CHECKS)}, 15)
    bare = found.pop("no check")
    show(f"Added to {bare:.2f} s", {name: seconds - bare for name, seconds in found.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

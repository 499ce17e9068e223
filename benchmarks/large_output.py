"""The memory that one large output takes: python benchmarks/large_output.py [MEGABYTES [gm|golden|all [library]]]

Each figure is a process's peak resident memory, less that of the same command on a tiny output, as a multiple of the
output's size. It includes the output itself. With `library`, the safetensors library writes and reads the tensors, in
place of `gm/store/layout.py`.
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
LIBRARY = """
import tempfile

import safetensors.torch

from gm.store import layout


def body_of(tensors):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # `save` would hold two more copies than `save_file`
        safetensors.torch.save_file({name: t.contiguous() for name, t in tensors.items()}, folder + "/file")
        with open(folder + "/file", "rb") as file:
            file.seek(8 + int.from_bytes(file.read(8), "little"))
            yield from iter(lambda: file.read(1 << 20), b"")


layout.body_of, layout.tensors_from = body_of, lambda header, body: safetensors.torch.load(body.obj)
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


def costs(megabytes, names, extra):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "project")
        cost_of("git", "init", folder, folder=temporary)
        cost_of(*GM, "init", "--remote", Path(temporary, "remote"), folder=folder)
        for words, code in map(COMMANDS.get, names):
            source = SOURCE.format(rows=round(250 * megabytes), gain=1 + code / 100) + extra
            (folder / "goldens/large.py").write_text(source + CASE)
            (folder / "test_large.py").write_text(source + TEST)
            yield cost_of(*words, folder=folder, code=code)


def main(size="500", which="all", library=""):
    megabytes, names = float(size), [name for name in COMMANDS if which == "all" or name.startswith(which)]
    extra = LIBRARY if library else ""
    for name, tiny, large in zip(names, costs(0.1, names, extra), costs(megabytes, names, extra), strict=True):
        times = (large.peak - tiny.peak) / (megabytes * 1e6)
        print(f"{name:24} {times:5.1f} times, {large.peak / 1e6:6.0f} MB in all, {large.cpu:4.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

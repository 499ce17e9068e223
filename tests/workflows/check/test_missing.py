"""A check that has no golden says so before the slow work on its candidate."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

WAITS = """
import pathlib, time

@gm.case
def slow():
    deadline = time.monotonic() + 60
    while not pathlib.Path("heard").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return gm.seeded(nn.Linear(4, 4)), gm.randn(8, 4)
"""


@pytest.mark.parametrize("options", [(), ("--jobs", "1")])
def test_it_is_said_before_the_case_is_built(project, options):
    project.cases(WAITS)
    command = [sys.executable, "-m", "gm", "verify", *options]
    with subprocess.Popen(command, cwd=project.root, stderr=subprocess.PIPE, text=True) as gm:
        assert any("slow has no golden for fp32" in line for line in gm.stderr)
        (project.root / "heard").touch()
        gm.communicate()
    assert gm.returncode == 1 and len(project.pending()) == 1


def test_it_names_only_what_is_missing_and_spares_the_json(recorded):
    recorded.net(options='precisions=("fp32", "bf16")')
    done = recorded.gm("verify", "--json").expect(1)
    assert [result["status"] for result in done.results] == ["pass", "missing"]
    assert "net has no golden for bf16," in done.err
    assert "no golden for" not in recorded.gm("regenerate", "--precision", "fp32").expect(0).err
    assert "no golden for" not in recorded.gm("verify").expect(0).err

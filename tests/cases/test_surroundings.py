"""What a case finds around it: its folder, its files, and the size above which it is sketched."""

import math
from unittest import mock

import pytest
from sandbox import Sandbox

from gm.config import Project
from gm.store.store import Store

READS = """
from pathlib import Path

def model(x):
    return x * float(Path("data/scale.txt").read_text())

@gm.case
def reads():
    return model, {load}
"""
BLOCK = """
@gm.case(backward=True, precisions=("fp32", "bf16"))
def {name}():
    model = gm.seeded(nn.Sequential(nn.Linear(256, 256), nn.GELU(approximate="{kind}")))
    return model, gm.randn({rows}, 256)
"""
LOCK = "stages:\n  make:\n    outs:\n    - path: data\n"


def block(project, name, rows=128, kind="none"):
    project.cases(BLOCK.format(name=name, rows=rows, kind=kind), f"goldens/{name}.py")


def size_of(project, case):
    return max(entry.size for entry in Store(Project.at(project.root)).entries(case))


def test_cases_run_from_the_root_wherever_gm_starts(project):
    project.write("data/scale.txt", "2")
    project.cases(
        "open('data/scale.txt').close()\n" + READS.format(load="gm.randn(len(Path('data/scale.txt').read_text()))")
    )
    below = Sandbox(project.root / "data")
    project.record()
    below.gm("verify", "--junit", "junit.xml").expect(0)
    assert (below.root / "junit.xml").exists()


@pytest.mark.parametrize("pointer", ["data/x.bin.dvc", "data.dvc", "dvc.lock", None])
@pytest.mark.parametrize(
    "load", ["torch.load('data/x.bin')", "__import__('safetensors').safe_open('data/x.bin', 'pt')"]
)
def test_a_missing_file_that_dvc_tracks_says_to_pull_it(project, pointer, load):
    project.cases(READS.format(load=load))
    if pointer:
        project.write(pointer, LOCK)
    message = Sandbox(project.root / "goldens").gm("verify", "--json").expect(1).result["message"]
    wanted = {"data/x.bin.dvc": "data/x.bin", None: ""}.get(pointer, "data")
    assert message.partition("run: dvc pull ")[2] == wanted


@pytest.mark.slow
def test_a_test_that_misses_such_a_file_says_so_too(project):
    project.cases("def test_it(golden):\n    torch.load('x.pt')\n", "test_it.py")
    project.write("x.pt.dvc", "")
    assert "run: dvc pull x.pt" in project.pytest().expect(1).out


@pytest.mark.slow
@pytest.mark.extras
def test_the_setting_sketches_new_goldens_and_leaves_recorded_ones_alone(project):
    block(project, "old")
    project.record()
    whole = size_of(project, "old")
    project.write("pyproject.toml", "[tool.gm]\nsketch-above-kb = 64\n")
    block(project, "new")
    project.record()
    assert size_of(project, "old") == whole > 8 * size_of(project, "new")
    assert {result["match"] for result in project.gm("verify", "--json").expect(0).results} == {"exact"}
    project.record("old", decision=("--supersede", "-m", "smaller"))
    assert size_of(project, "old") < whole / 8
    project.write("pyproject.toml", "[tool.gm]\nsketch-above-kb = 6400\n")
    project.gm("verify").expect(0)
    block(project, "new", kind="tanh")
    assert project.gm("verify", "new", "--precision", "fp32", "--json").expect(1).result["where"] == "1"


@pytest.mark.slow
@pytest.mark.extras
def test_large_goldens_in_git_get_a_hint_that_works_for_tests_too(project):
    project.cases("def test_it(golden):\n    golden.check(gm.randn(600, 1000))\n", "test_it.py")
    assert "sketch-above-kb = 64" in project.pytest("--gm-regenerate").expect(0).out
    project.write("pyproject.toml", "[tool.gm]\nsketch-above-kb = 64\n")
    assert "hint" not in project.gm("regenerate", "--supersede", "-m", "smaller").expect(0).text
    assert size_of(project, "test_it.py::test_it") < 20_000


SCORES = """
def scores(x):
    found = x @ x.T
    found = torch.cat([found[:, :5], found[:, 5:6] * {gain}, found[:, 6:]], 1)
    return found.masked_fill(torch.ones(256, 256, dtype=torch.bool).triu(1), {fill})

@gm.case({options})
def masked():
    return scores, gm.randn(256, 8)
"""


@pytest.mark.slow
@pytest.mark.parametrize("fill", ["-1e9", "torch.finfo(found.dtype).min", "torch.finfo(torch.float32).min"])
def test_a_mask_does_not_drown_a_sketch(project, fill):
    project.write("pyproject.toml", "[tool.gm]\nsketch-above-kb = 64\n")
    project.cases(SCORES.format(gain=1, fill=fill, options=""))
    project.record()
    assert size_of(project, "masked") < 64_000
    project.gm("verify", "--deep").expect(0)
    project.cases(SCORES.format(gain=1.01, fill=fill, options=""))
    assert "unmasked" in project.gm("verify").expect(1).out


@pytest.mark.slow
def test_a_sketch_without_the_sums_of_its_unmasked_values_still_passes(project):
    project.cases(SCORES.format(gain=1, fill="-1e9", options="compare=gm.Sketch()"))
    with mock.patch("gm.compare.comparators.sketch.mask_threshold", lambda _: math.inf):
        project.record()
    project.gm("verify", "--deep").expect(0)


def test_an_output_with_a_tolerance_stays_whole(project):
    project.write("pyproject.toml", "[tool.gm]\nsketch-above-kb = 64\n")
    project.cases(SCORES.format(gain=1, fill=0, options="tolerance=0"))
    project.record()
    assert size_of(project, "masked") > 256 * 256 * 4

"""Lanes that uv builds. The one with the oldest torch is a download of 2 GB, so it runs only when asked for."""

import os
import subprocess
import zipfile
from pathlib import Path
from urllib.parse import quote

import pytest
from troubles import add_lanes

from gm.config import Lane
from gm.errors import UsageError
from gm.lanes import build
from gm.lanes.portable.environment import Builder, EnvironmentSpec

pytestmark = pytest.mark.extras
OLDEST = """
[tool.gm.lanes.oldest]
requirements = ["torch==1.13.1", "torchvision==0.14.1"]
python-version = "{python}"
"""


@pytest.mark.skipif("OLDEST_PYTHON" not in os.environ, reason="set OLDEST_PYTHON to a Python 3.10 to download torch")
def test_the_oldest_torch_records_in_a_lane_that_is_built_once(recorded, tmp_path, monkeypatch):
    from uv import find_uv_bin

    monkeypatch.setenv("UV_CACHE_DIR", subprocess.check_output([find_uv_bin(), "cache", "dir"], text=True).strip())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE")  # or each process of the lane compiles torch again
    recorded.cases("def test_owned(golden):\n    golden.check(gm.randn(8))", "test_owned.py")
    recorded.pytest("--gm-regenerate").expect(0)
    add_lanes(recorded, OLDEST.format(python=os.environ["OLDEST_PYTHON"]))

    first = recorded.gm("regenerate", "--torch", "1.13.1", "--json").expect(0)
    assert [(result["status"], result["key"]["torch"]) for result in first.results] == [("written", "1.13.1")] * 2
    assert "python: 3.10" in (recorded.root / f"{first.results[0]['golden']}.dvc").read_text()
    (packages,) = Path(tmp_path).glob("cache/gm/lanes/*/lib/*/site-packages")
    assert (packages / "gm").is_dir() and not (packages / "dvc").exists() and list(packages.glob("numpy-1.*"))

    second = recorded.gm("verify", "--all-lanes", "--json").expect(0)
    assert [result["match"] for result in second.results] == ["exact"] * 2
    assert "building" in first.err and "building" not in second.err


def test_a_build_that_fails_says_why_and_is_not_kept(recorded, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    add_lanes(recorded, '[tool.gm.lanes.broken]\nrequirements = ["-r absent.txt"]')
    for _ in range(2):
        printed = recorded.gm("verify", "--lane", "broken").expect(2).err
        assert "building" in printed and "uv could not build it" in printed and "absent.txt" in printed


def test_options_among_the_requirements_are_split_into_words():
    lane = Lane(requirements=("--requirement='my own.txt'", "torch >= 2"))
    assert build.recipe_of(lane, "python").requirements[:3] == ["--requirement", "my own.txt", "torch >= 2"]
    with pytest.raises(UsageError, match="cannot be split"):
        build.recipe_of(Lane(requirements=("-r bob's.txt",)), "python")


def publish(index, name, version):
    wheel = index / name / f"{name}-{version}-py3-none-any.whl"
    wheel.parent.mkdir(parents=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        info = f"{name}-{version}.dist-info"
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    (wheel.parent / "index.html").write_text(f'<a href="{quote(wheel.name)}">{wheel.name}</a>')


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "wanted", "installed"),
    [
        ("2.5.0+cu121", "torch", "2.5.0+cu121"),
        (None, "torch", "2.6.0"),
        ("2.5.0+cu121", "torch==2.6.0", None),
        ("2.6.0+cu121", "torch===2.6.0", None),
    ],
)
def test_a_stale_package_comes_from_the_default_index_and_torch_does_not(tmp_path, monkeypatch, own, wanted, installed):
    publish(tmp_path / "default", "torch", "2.6.0")
    publish(tmp_path / "default", "helper", "2.0")
    publish(tmp_path / "own", "helper", "1.0")
    if own:
        publish(tmp_path / "own", "torch", own)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "default").as_uri())
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setattr(build, "_own_requirements", lambda: ["helper>=2"])
    lane = Lane(requirements=(wanted,), index=(tmp_path / "own").as_uri())
    if installed is None:
        with pytest.raises(UsageError, match="torch 2.6.0 from another index would be another build"):
            build.built_python(lane, tmp_path, print)
        assert not list(tmp_path.glob("cache/gm/lanes/*/gm-requirements.txt"))
    else:
        found = build.built_python(lane, tmp_path, print).parent.parent.glob("lib/*/site-packages/[ht]*.dist-info")
        assert sorted(path.stem for path in found) == ["helper-2.0", f"torch-{installed}"]


def test_an_edit_to_an_included_file_makes_another_environment(tmp_path):
    (tmp_path / "requirements.txt").write_text("-r base.txt\n")
    builder, recipe = Builder(tmp_path, tmp_path, str, print, print), EnvironmentSpec("3", "", ["requirements.txt"], "")
    names = set()
    for pin in ("torch==2.1", "torch==2.2"):
        (tmp_path / "base.txt").write_text(f"--requirement=requirements.txt\n{pin}\n")
        names.add(builder._name(recipe))
    assert len(names) == 2

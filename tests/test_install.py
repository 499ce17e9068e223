"""gm as a user gets it: built, and installed into a new environment outside the checkout."""

import filecmp
import importlib.metadata
import os
import shutil
import site
import sys
from pathlib import Path

import pytest
from sandbox import Sandbox
from tutorial import FIRST_STEPS, TUTORIAL, follow, sections

pytestmark = pytest.mark.extras
CHECKOUT = Path(__file__).parent.parent
OWNED = "def test_head(golden):\n    golden.run(gm.seeded(nn.Linear(8, 4)), gm.randn(16, 8))"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own, so that edits count before they are committed."""
    box = Sandbox(tmp_path_factory.mktemp("source"))
    shutil.copytree(CHECKOUT / "gm", box.root / "gm")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, box.root)
    box.git("init")
    box.commit("Release")
    return box


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """A new environment that has all the packages of this one but gm, so that torch is not downloaded again."""
    root = tmp_path / "new env"
    Sandbox(tmp_path).run(sys.executable, "-m", "venv", "--without-pip", root).expect(0)
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    entries = {path.name: path for folder in reversed(site.getsitepackages()) for path in Path(folder).glob("*")}
    for name, path in entries.items():
        if name != "gm" and "gm_goldens" not in name:
            (borrowed / name).symlink_to(path)
    (packages,) = root.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(f"{borrowed}\n")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PATH", f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return packages


def install(package, box, source, environment):
    box.root.mkdir()
    assert "No module named 'gm'" in box.run("python", "-c", "import gm").expect(1).err
    box.run("python", "-m", "pip", "install", package).expect(0)

    version = importlib.metadata.version("gm-goldens")
    assert {path.name for path in environment.iterdir()} == {"borrowed.pth", "gm", f"gm_goldens-{version}.dist-info"}
    assert box.run("python", "-c", "import gm; print(*gm.__path__)").expect(0).out.strip() == str(environment / "gm")
    shipped = source.git("ls-files", "gm").splitlines()
    assert "gm/py.typed" in shipped and filecmp.cmpfiles(source.root, environment, shipped, shallow=False)[0] == shipped
    (installed,) = importlib.metadata.distributions(name="gm-goldens", path=[str(environment)])
    assert "torch" in installed.requires  # with no bound, so that pip keeps whichever is there

    assert Path(shutil.which("gm")).parent == environment.parents[2] / "bin"
    assert box.run("gm", "--version").expect(0).out.strip() == version


def test_a_git_url_installs_and_records(source, environment, tmp_path):
    """It installs the same bytes as the wheel, with which the rest of the tutorial is followed."""
    box = Sandbox(tmp_path / "project")
    install(f"git+{source.root.as_uri()}", box, source, environment)
    follow(sections(TUTORIAL, "Record"), box.root)


def test_a_wheel_installs_and_runs_the_tutorial_the_plugin_and_a_report(source, environment, tmp_path):
    source.run("python", "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", ".").expect(0)
    (wheel,) = (tmp_path / "dist").iterdir()
    box = Sandbox(tmp_path / "project")
    install(wheel, box, source, environment)
    follow(FIRST_STEPS, box.root)

    box.cases(OWNED, "tests/test_head.py")
    assert "1 written" in box.run("python", "-m", "pytest", "--gm-regenerate").expect(0).out
    box.commit("Add goldens")

    clone = box.clone()
    results = clone.run("gm", "verify", "--json", "--html", "report.html").expect(0).results
    assert {result["case"] for result in results if result["status"] == "pass"} == {
        "classifier",
        "tests/test_head.py::test_head",
    }
    assert "classifier" in (clone.root / "report.html").read_text(encoding="utf-8")

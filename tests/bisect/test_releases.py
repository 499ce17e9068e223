"""`gm bisect --package`, over small wheels in a folder. uv is offline."""

import dataclasses
import importlib.metadata
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version
from sandbox import Sandbox

from gm.bisect.index import releases_between
from gm.bisect.overlay import Base, Overlay
from gm.bisect.probe import probe
from gm.config import Lane
from gm.errors import UsageError

pytestmark = [pytest.mark.extras, pytest.mark.slow]
SCALE = "import torch\n\nclass Scale(torch.nn.Module):\n    def forward(self, x):\n        return x * {}\n"
CASE = """
from gm_test_scale import Scale

@gm.case()
def net():
    return nn.Sequential(nn.Identity(), Scale()), gm.randn(4, 8)
"""


class Index(Sandbox):
    def add(self, name, version, code="", requires=(), tag="py3-none-any", yanked=False):
        module = name.replace("-", "_")
        info, wheel = f"{module}-{version}.dist-info", self.root / name / f"{module}-{version}-{tag}.whl"
        wheel.parent.mkdir(parents=True, exist_ok=True)
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(f"{module}.py", code)
            archive.writestr(f"{info}/METADATA", "\n".join(fields + [f"Requires-Dist: {r}" for r in requires]) + "\n")
            archive.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
            archive.writestr(f"{info}/RECORD", "")
        with (wheel.parent / "index.html").open("a") as page:
            print(f'<a href="{wheel.name}"{" data-yanked=no" * yanked}>{wheel.name}</a>', file=page)
        return wheel


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "index").as_uri())
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    return Index(tmp_path / "index")


@pytest.fixture(autouse=True)
def _forks(monkeypatch):
    """An overlay's own Python cannot be a fork, so this one gets its packages. The last test starts the real one."""

    def probe_in_a_fork(root, pinned, target, *rest, **options):
        (packages,) = Path(target.lane.python).parents[1].glob("lib/*/site-packages")
        forked = dataclasses.replace(target, lane=Lane(env={"PYTHONPATH": str(packages)}))
        return probe(root, pinned, forked, *rest, **options)

    monkeypatch.setattr("gm.bisect.releases.probe", probe_in_a_fork)


def record_with(box, wheel, monkeypatch, *decision):
    """Record in this process, as if the wheel were installed."""
    from gm.environment import libraries

    folder = wheel.with_suffix("") / "site-packages"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(folder)
        libraries._version.cache_clear()
        box.record(decision=decision)
    del sys.modules["gm_test_scale"]


def test_it_finds_the_release_although_later_ones_have_a_divergent_golden(project, index, monkeypatch, scratch):
    needs = {"1.2": ["gm-test-absent"]}
    wheels = {
        version: index.add("gm-test-scale", version, SCALE.format(factor), needs.get(version, ["torch"]))
        for version, factor in {"1.0": 2, "1.1": 2, "1.2": 2, "1.3": 2, "1.4": 3}.items()
    }
    project.cases(CASE)
    record_with(project, wheels["1.0"], monkeypatch)
    record_with(project, wheels["1.4"], monkeypatch, "--diverge", "-m", "upgraded")
    project.commit("Record")
    done = project.gm("bisect", "net", "--package", "gm_test_scale", "--good", "1.0", "--bad", "1.4", "--json")
    found = done.expect(0).json
    assert (found["first_bad"], found["last_good"], found["skipped"]) == ("1.4", "1.3", ["1.2"])
    assert "gm-test-absent" in found["reasons"]["1.2"]
    assert done.result["golden"] == "goldens/net/baseline.safetensors" and done.result["cause"]
    assert done.result["key"]["libraries"] == {"gm-test-scale": "1.4"}
    assert str(scratch) in done.err and project.is_clean() and not project.pending()


def test_backwards_from_a_divergent_golden_that_one_is_pinned(project, index, monkeypatch):
    old, new = (index.add("gm-test-scale", version, SCALE.format(version)) for version in ("1.0", "2.0"))
    project.cases(CASE)
    record_with(project, old, monkeypatch)
    record_with(project, new, monkeypatch, "--diverge", "-m", "upgraded")
    done = project.gm("bisect", "net", "--package", "gm-test-scale", "--good", "2.0", "--bad", "1.0", "--json").expect(
        0
    )
    assert done.json["first_bad"] == "1.0" and "gm-test-scale2.0" in done.result["golden"]


def test_releases_without_a_wheel_for_this_python_count_and_yanked_or_early_ones_do_not(index, tmp_path):
    for version in ("1.0", "1.1rc1", "1.2", "1.9", "1.10", "2.0", "2.1"):
        index.add("gm-test-scale", version, yanked=version == "1.2")
    index.add("gm-test-scale", "1.5", tag="cp310-cp310-win_amd64")
    found = releases_between("gm-test-scale", Version("1.0"), Version("2.0"), tmp_path, [])
    assert list(map(str, found)) == ["1.5", "1.9", "1.10"]


def test_a_companion_follows_the_release_and_all_else_stays(index, tmp_path, monkeypatch):
    for version in ("1.0", "2.0", "3.0"):
        index.add("gm-test-core", version, f"V = {version}", ["gm-test-helper"])
        index.add("gm-test-vision", version, f"V = {version}", [f"gm-test-core=={version}"])
        index.add("gm-test-helper", version, f"V = {version}")
    index.add("gm-test-audio", "2.0", "V = 2.0", ["gm-test-core==2.0"])
    for wheel in index.root.glob("*/*-2.0-*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(tmp_path / "base")
    installed = {found.name: found for found in importlib.metadata.distributions(path=[str(tmp_path / "base")])}
    base = Base(sys.executable, sys.version.split()[0], [str(tmp_path / "base")], installed)
    overlay = Overlay(tmp_path / "overlay", base, tmp_path, [])
    assert overlay.build("gm-test-core", "1.0") == {"gm-test-core": "1.0", "gm-test-vision": "1.0"}
    program = "print([__import__('gm_test_' + name).V for name in ('core', 'vision', 'helper', 'audio')])"
    assert Sandbox(tmp_path).run(overlay.python, "-c", program).out == "[1.0, 1.0, 2.0, 2.0]\n"


@pytest.fixture
def three(index, monkeypatch):
    monkeypatch.delenv("UV_NO_CONFIG")
    for version in ("1.0", "1.5", "2.0"):
        index.add("gm-test-scale", version)


def test_listing_releases_leaves_the_file_that_uv_compiles_to_alone(three, tmp_path):
    (tmp_path / "uv.toml").write_text('[pip]\noutput-file = "requirements.txt"\ngenerate-hashes = true')
    (tmp_path / "requirements.txt").write_text("mine==1")
    assert releases_between("gm-test-scale", Version("1.0"), Version("2.0"), tmp_path, []) == [Version("1.5")]
    assert (tmp_path / "requirements.txt").read_text() == "mine==1"


def test_every_release_is_listed_in_a_project_that_resolves_to_the_lowest(three, tmp_path):
    (tmp_path / "uv.toml").write_text('resolution = "lowest"\n[pip]\nemit-index-url = true')
    assert len(releases_between("gm-test-scale", Version("1.0"), Version("3.0"), tmp_path, [])) == 2


def test_a_package_that_uvs_settings_override_is_refused(three, tmp_path):
    (tmp_path / "uv.toml").write_text('override-dependencies = ["gm-test-scale==1.5"]')
    with pytest.raises(UsageError, match="override"):
        releases_between("gm-test-scale", Version("1.0"), Version("2.0"), tmp_path, [])

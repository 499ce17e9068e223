"""The examples of docs/guides/migrating.md, each run on the files that the old tool leaves."""

import re
import shlex
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.extras
GUIDE = (Path(__file__).parents[3] / "docs/guides/migrating.md").read_text(encoding="utf-8")


def example(title):
    """A section's file name, that file's text, and its commands."""
    section = GUIDE.partition(f"\n## From {title}")[2].partition("\n## ")[0]
    name, code = re.search(r"```python\n# (\S+)\n(.*?)```", section, re.DOTALL).groups()
    return name, code, re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].splitlines()


def follow(project, title):
    name, code, commands = example(title)
    project.write(name, code)
    return [getattr(project, tool)(*words).expect(0).out for tool, *words in map(shlex.split, commands)]


def test_from_torchvision(project):
    models = pytest.importorskip("torchvision.models")
    (project.root / "test/expect").mkdir(parents=True)
    for name in ("resnet18", "squeezenet1_1"):
        torch.manual_seed(0)
        output = getattr(models, name)(num_classes=50).eval()(torch.rand(1, 3, 224, 224))
        torch.save(output, project.root / f"test/expect/ModelTester.test_{name}_expect.pkl")
    tallies = [out.splitlines()[-1] for out in follow(project, "torchvision")]
    assert tallies == ["2 written", "2 passed (2 against goldens of other environments)", "2 written"]


def test_from_transformers(project, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "gm: 1 passed, on" in follow(project, "transformers")[-1]


def test_from_pytest_regressions(project):
    pytest.importorskip("pytest_regressions")
    name, code, _ = example("pytest-regressions")
    project.write(name, code.replace("golden", "ndarrays_regression"))
    project.pytest("--regen-all").expect(0)
    assert "2 passed (2 against goldens of other environments)" in follow(project, "pytest-regressions")[-1]

"""Healthy runs pass on other kernels, and one that loses accuracy fails at its step, whichever that is."""

import runpy
import shutil
from pathlib import Path

import pytest
from sandbox import SSE, Sandbox

CASES = Path(__file__).parents[1] / "support/run_cases.py"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def runs(_template, tmp_path_factory):
    project = Sandbox(shutil.copytree(_template, tmp_path_factory.mktemp("runs") / "project"))
    shutil.copy(CASES, project.root / "goldens")
    project.record("--device", "cpu")
    return project


def require_passes(results):
    checked = [each for each in results if each["status"] != "unsupported"]
    assert [(each["case"], each["message"] or each["diagnosis"]) for each in checked if each["status"] != "pass"] == []


def faults_found(runs, monkeypatch):
    """None stands for any step or place."""
    monkeypatch.setenv("FAULT", "1")
    expected = runpy.run_path(str(CASES))["EXPECTED"]
    results = runs.gm("verify", *expected, "--json").expect(1).results
    for case, facts in expected.items():
        result = [each for each in results if each["case"] == case][-1]
        if result["status"] != "unsupported":
            found = [result[field] for field in ("cause", "step", "phase", "where")]
            assert found == [own if fact is None else fact for own, fact in zip(found, facts, strict=True)], result


@pytest.mark.fresh_processes
def test_they_pass_on_other_kernels(runs):
    require_passes(runs.gm_process("verify", "--json", **SSE).results)


def test_each_fault_is_found_and_placed(runs, monkeypatch):
    faults_found(runs, monkeypatch)


@pytest.mark.gpu
def test_the_same_on_a_gpu(runs, monkeypatch):
    require_passes(runs.gm("verify", "--json").results)
    faults_found(runs, monkeypatch)

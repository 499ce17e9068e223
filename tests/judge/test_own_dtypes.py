"""The reference is the model's real function, whatever that does with dtypes, bits and discrete values."""

import runpy
import shutil
from pathlib import Path

import pytest
from deep_cases import verdict
from sandbox import SSE, Sandbox

CASES = Path(__file__).parents[1] / "support/own_dtype_cases.py"
BLUNT = {"has_an_unseen_kernel", "is_miscompiled", "is_miscompiled_at_16_bits"}
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def models(_template, tmp_path_factory):
    project = Sandbox(shutil.copytree(_template, tmp_path_factory.mktemp("own_dtypes") / "project"))
    shutil.copy(CASES, project.root / "goldens")
    project.record("--device", "cpu")
    return project


def require_sharp_passes(results):
    assert [(each["case"], each["message"] or each["diagnosis"]) for each in results if each["status"] != "pass"] == []
    assert {each["case"] for each in results if each["sees"] is None} <= {"samples_with_numpy"}
    return {each["case"] for each in results if (each["sees"] or 0) > 1e-3}


def faults_found(models):
    """In a new process, since torch compiles `cond` and `flex_attention` otherwise once a constant has changed."""
    results = models.gm_process("verify", "--json", FAULT="1").expect(1).results
    expected = {case: ("fail", *found) for case, found in runpy.run_path(str(CASES))["EXPECTED"].items()}
    assert {each["case"]: verdict(each) for each in results} == expected


@pytest.mark.fresh_processes
def test_they_pass_on_other_kernels(models):
    blunt = require_sharp_passes(models.gm_process("verify", "--json", **SSE).results)
    assert blunt <= BLUNT


def test_each_fault_is_found_and_placed(models):
    faults_found(models)


@pytest.mark.gpu
def test_the_same_on_a_gpu(models):
    assert require_sharp_passes(models.gm("verify", "--json").results) <= BLUNT
    faults_found(models)

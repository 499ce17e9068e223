"""Lanes on a real GPU. They only make candidates, so DVC need not be installed."""

import os

import pytest
import torch
from sandbox import Sandbox

from gm.store.pending import CandidateFile

pytestmark = pytest.mark.gpu
POISON = """
@gm.case(devices=("cuda",))
def a_poison():
    return (lambda table, index: table[index]), (gm.randn(4, 8), torch.tensor([1_000_000]))
"""


@pytest.fixture
def bare(tmp_path):
    project = Sandbox(tmp_path)
    project.net()
    return project


@pytest.fixture
def show_gpu(monkeypatch):
    """The launcher that gives a lane the GPU which its caller does not see."""
    monkeypatch.delenv("GM_DEVICE")
    return f'launcher = ["env", "CUDA_VISIBLE_DEVICES={os.environ.get("CUDA_VISIBLE_DEVICES", "0")}"]'


def regenerate_blind(project, *arguments):
    return project.gm_process("regenerate", "--no-accept", "--json", *arguments, CUDA_VISIBLE_DEVICES="")


def test_cuda_and_sm_reach_a_lane_from_a_caller_whose_gpu_is_hidden(bare, show_gpu):
    cuda, sm = torch.version.cuda, "{}{}".format(*torch.cuda.get_device_capability(0))
    bare.write("pyproject.toml", f"[tool.gm.lanes.gpu]\ncuda = {cuda}\n{show_gpu}")
    result = regenerate_blind(bare, "--cuda", cuda, "--sm", sm).expect(0).result
    assert (result["lane"], result["status"]) == ("gpu", "pending")
    own, companion = (CandidateFile.open(bare.root / path).key for path in result["candidates"])
    assert (own.backend, own.runtime, own.arch, companion.backend) == ("cuda", cuda, f"sm_{sm}", "cpu")


def test_a_gpu_under_another_cuda_is_refused(bare, show_gpu):
    claimed = "11.7" if torch.version.cuda == "11.6" else "11.6"
    bare.write("pyproject.toml", f"[tool.gm.lanes.old]\ncuda = {claimed}\n{show_gpu}")
    told = regenerate_blind(bare, "--cuda", claimed).expect(2).json["error"]
    assert f"should have CUDA {claimed}" in told and f"built with CUDA {torch.version.cuda}, and cuda:0" in told
    assert not bare.pending()


def test_a_case_that_poisons_the_context_costs_only_itself(bare):
    bare.cases(POISON)
    poison, net = bare.gm_process("regenerate", "--no-accept", "--jobs", 1, "--json").expect(1).results
    assert poison["status"] == "error" and "assert" in poison["message"]
    assert (net["status"], net["key"]["backend"]) == ("pending", "cuda")

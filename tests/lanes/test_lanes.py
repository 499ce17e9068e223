"""Choosing a lane, refusing one that is not what it claims, and accepting once for all of them."""

import sys

import msgspec
import pytest
import torch
from sandbox import another_torch
from troubles import add_lanes, stored_bytes

from gm.config import Lane, Project
from gm.key import public_version
from gm.lanes.choose import Target, fitting_lanes
from gm.lanes.intake import Intake
from gm.lanes.suggest import lane_to_paste
from gm.requirement import Selector
from gm.result import Result
from gm.store.store import Store
from gm.workflows.request import Policy

TORCH = public_version(torch.__version__)
# A lane whose torch gives another version number: enough for gm's bookkeeping. test_lane_builds.py has a real one.
RENUMBER = "import os, torch\ntorch.__version__ = os.environ.get('TORCH_IS', torch.__version__)\n"
TWO_LANES = f"""
[tool.gm.lanes.this]
torch = "{TORCH}"

[tool.gm.lanes.next]
torch = "99.0"
python = "{sys.executable}"
launcher = ["env", "TORCH_IS=99.0.1", "PYTHONPATH={{root}}/site"]
"""


@pytest.fixture
def laned(recorded):
    recorded.write("site/sitecustomize.py", RENUMBER)
    add_lanes(recorded, TWO_LANES)
    return recorded


def columns(project):
    return project.gm("status", "--json").json["cases"][0]["lanes"]


@pytest.mark.extras
def test_a_selector_reaches_its_lane_and_a_change_opens_one_revision(laned):
    assert columns(laned) == {"this": "exact", "next": "fallback"}
    result = laned.gm("regenerate", "--torch", "99", "--json").expect(0).result
    assert (result["status"], result["lane"], result["key"]["torch"]) == ("written", "next", "99.0.1")
    assert columns(laned) == {"this": "exact", "next": "exact"}

    laned.net(activation="Tanh()")
    results = laned.gm("regenerate", "--all-lanes", "-m", "tanh", "--json").expect(0).results
    assert [(result["lane"], result["status"]) for result in results] == [("this", "written"), ("next", "written")]
    (case,) = laned.gm("status", "--json").json["cases"]
    assert case["revision"].startswith("2-") and not any(golden["stale"] for golden in case["goldens"])
    assert not laned.pending()

    laned.net(activation="GELU()")
    laned.gm("regenerate", "-m", "gelu").expect(0)
    assert columns(laned) == {"this": "exact", "next": "stale"}
    assert "net   exact  stale" in laned.gm("status").out


def test_a_selector_that_fits_this_process_runs_here(laned):
    assert laned.gm("verify", "--torch", TORCH, "--json").expect(0).result["lane"] is None


def test_status_tells_divergent_missing_and_unknown(laned):
    add_lanes(laned, TWO_LANES + '[tool.gm.lanes.vague]\npython = "python"')
    laned.net(seed=1)
    with another_torch("99.0.1"):
        laned.gm("regenerate", "--diverge", "-m", "other weights").expect(0)
    assert columns(laned) == {"this": "exact", "next": "divergent", "vague": "unknown"}
    (laned.root / "goldens/net/baseline.safetensors.dvc").unlink()
    assert set(columns(laned).values()) == {"missing"}


@pytest.mark.parametrize(
    ("claim", "asked", "told"),
    [("cuda = 11.6", ("--cuda", "cu116"), "no GPU"), ("torch = 1.2", ("--torch", "1.2"), f"it has torch {TORCH}")],
)
def test_a_lane_that_is_not_what_it_claims_is_refused(project, claim, asked, told):
    project.net()
    add_lanes(project, f'[tool.gm.lanes.liar]\n{claim}\nenv = {{ CUDA_VISIBLE_DEVICES = "" }}')
    printed = project.gm("regenerate", *asked).expect(2).err
    assert "The lane liar was not used" in printed and told in printed
    assert not stored_bytes(project) and not project.pending()


def test_the_caller_checks_the_keys_that_come_back(project, tmp_path, monkeypatch):
    project.net()
    with monkeypatch.context() as patch:
        patch.setenv("GM_PENDING_DIR", str(tmp_path / "theirs"))
        made = msgspec.convert(project.gm("regenerate", "--no-accept", "--json").result, Result)
    target = Target("gpu", Lane(cuda="11.6"), Selector(cuda="11.6"), "cuda")
    taken = Intake(Store(Project.at(project.root)), Policy("regenerate")).take(made, target, tmp_path / "theirs")
    assert (taken.status, taken.candidates) == ("refused", ()) and not project.pending()


@pytest.mark.parametrize(("seed", "outcome"), [("0", "written"), ("1", "refused")])
@pytest.mark.extras
def test_two_lanes_with_one_key_never_overwrite_each_other(project, seed, outcome):
    project.net(seed="int(__import__('os').environ['SEED'])")
    add_lanes(project, f"[tool.gm.lanes.x]\nenv = {{ SEED = 0 }}\n[tool.gm.lanes.y]\nenv = {{ SEED = {seed} }}")
    assert [result["status"] for result in project.gm("regenerate", "--all-lanes", "--json").results] == [outcome] * 2


def test_a_lane_that_cannot_start_fails_the_run_and_the_others_still_run(recorded):
    lanes = """
    [tool.gm.lanes.absent]
    python = "no/such/python"
    [tool.gm.lanes.bare]
    launcher = ["sh", "-c", "echo no such image; exit 125"]
    [tool.gm.lanes.this]
    """
    add_lanes(recorded, lanes)
    absent, bare, this = recorded.gm("verify", "--all-lanes", "--json").expect(1).results
    assert "no/such/python cannot be started" in absent["message"]
    assert "exit code 125" in bare["message"] and "no such image" in bare["message"]
    assert this["status"] == "pass" and columns(recorded)["this"] == "exact"


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (("--lane", "nxet"), "Did you mean 'next'"),
        (("--lane", "next", "--torch", "2.0"), "claims torch 99.0"),
        (("--lane", "next", "--all-lanes"), "not both"),
        (("--all-lanes", "--sm", "86"), "No lane claims sm_86"),
    ],
)
def test_a_wrong_choice_of_lane_is_explained(laned, arguments, told):
    assert told in laned.gm("verify", *arguments).expect(2).err


def test_without_a_lane_the_message_holds_one_to_paste(recorded):
    printed = recorded.gm("regenerate", "--cuda", "11.6.2").expect(2).err
    add_lanes(recorded, printed[printed.index("[tool.gm.lanes") :])
    lane = Project.at(recorded.root).config.lanes["cu116"]
    assert lane.selector == Selector(cuda="11.6", torch="1.13.1")
    assert "torch==1.13.1+cu116" in lane.requirements and lane.index.endswith("/cu116")
    add_lanes(recorded, printed[printed.index("[tool.gm.lanes") :].replace("# ssh =", "ssh ="))
    assert Project.at(recorded.root).config.lanes["cu116"].ssh == "user@host"


@pytest.mark.parametrize("asked", [Selector(cuda="11.2"), Selector(cuda="11.6", torch="2.1"), Selector(sm="sm_86")])
def test_no_build_is_made_up(asked):
    assert "torch==" not in lane_to_paste(asked) and "python = " in lane_to_paste(asked)


@pytest.mark.parametrize(
    ("asked", "device", "names"),
    [
        (Selector(cuda="11.6"), None, ["a100", "a10"]),
        (Selector(cuda="11.6", sm="sm_86"), None, ["a10"]),
        (Selector(cuda="12.4", sm="sm_90"), None, ["cu124"]),
        (Selector(sm="sm_75"), None, []),
        (Selector(torch="2.6"), None, ["cu124", "cpu"]),
        (Selector(), "cpu", ["cpu"]),
    ],
)
def test_which_lanes_fit(asked, device, names):
    lanes = {
        "a100": Lane(cuda="11.6", sm="sm_80"),
        "a10": Lane(cuda="11.6", sm="sm_86"),
        "cu124": Lane(cuda="12.4", torch="2.6.0"),
        "cpu": Lane(torch="2.6", device="cpu"),
    }
    assert [target.name for target in fitting_lanes(lanes, asked, device)] == names


def test_sm_picks_among_several_gpus(monkeypatch):
    from gm.environment import detect

    gpus = {torch.device("cuda", 0): "sm_75", torch.device("cuda", 1): "sm_86"}
    monkeypatch.delenv("GM_DEVICE")
    monkeypatch.setattr(detect, "devices", lambda: [*gpus, detect.CPU])
    monkeypatch.setattr(detect, "_platform", lambda device: ("cuda", gpus[device], "11.6", "8.3.2"))
    assert detect.find_device(Selector.parse(sm="8.6")) == torch.device("cuda", 1)
    assert detect.find_device(Selector.parse(sm="90")) is None


def test_the_caller_fetches_the_data(laned):
    clone = laned.clone()
    add_lanes(clone, '[tool.gm.lanes.blind]\nlauncher = ["false"]')
    assert not (clone.root / "goldens/net/baseline.safetensors").exists()
    clone.gm("verify", "--lane", "blind").expect(2)
    assert stored_bytes(clone) == stored_bytes(laned)

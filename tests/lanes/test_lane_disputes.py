"""One lane's result never replaces a golden that another lane has just passed against."""

import pytest
from troubles import add_lanes, stored_bytes

CASE = """
import os

if version := os.environ.get("TORCH"):
    torch.__version__ = version


@gm.case
def net():
    return lambda x: x.exp() * (2 if os.environ.get("LANE") in os.environ["BROKEN"].split() else 1), gm.randn(64)
"""


def recorded_in_two_lanes(project, monkeypatch, settings):
    project.cases(CASE)
    add_lanes(project, f'[tool.gm.lanes.a]\n[tool.gm.lanes.b]\nenv = {{ LANE = "b"{settings} }}')
    monkeypatch.setenv("BROKEN", "")
    project.gm("regenerate", "--all-lanes").expect(0)
    monkeypatch.setenv("BROKEN", "b")
    return stored_bytes(project)


@pytest.mark.parametrize("choice", [(), ("--supersede",)])
@pytest.mark.extras
def test_a_change_in_one_lane_can_only_diverge(project, monkeypatch, choice):
    before = recorded_in_two_lanes(project, monkeypatch, ', TORCH = "1.0.0"')
    out = project.gm("regenerate", "--all-lanes", "-m", "why", *choice).expect(1).out
    assert "The lane a still passes" in out and "--supersede" not in out and stored_bytes(project) == before
    project.gm("accept", "-m", "why", "--diverge").expect(0)
    diverged = stored_bytes(project)
    project.gm("regenerate", "--all-lanes", "-m", "why", *choice).expect(0)
    assert stored_bytes(project) == diverged


@pytest.mark.extras
def test_two_lanes_with_one_key_that_disagree(project, monkeypatch):
    before = recorded_in_two_lanes(project, monkeypatch, "")
    passed, refused = project.gm("regenerate", "--all-lanes", "-m", "why", "--json").expect(1).results
    assert (passed["status"], refused["cause"]) == ("unchanged", "conflict") and stored_bytes(project) == before


def test_a_repeated_selector_is_refused(recorded):
    assert "one value each" in recorded.gm("verify", "--torch", "1.13", "--torch", "2").expect(2).err

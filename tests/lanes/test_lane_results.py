"""Running in a lane for the results alone, and getting each as it is found."""

import os
import signal

import pytest
from troubles import CASES, add_lanes, trouble

from gm.cli.stopping import stoppable
from gm.config import Project
from gm.lanes.choose import named_lanes
from gm.lanes.dispatch import dispatch
from gm.lanes.fleet import run_lanes
from gm.store.store import Store
from gm.workflows.request import Placement, Policy, Request


def results_of(box):
    store, placement = Store(Project.at(box.root)), Placement(all_lanes=True)
    targets = named_lanes(store.project.config.lanes, placement, "cpu")
    (result,) = run_lanes(store, targets, Request(), placement, lambda *_: None, print)
    assert not (store.project.scratch / "keys").exists()
    return result


def test_no_candidate_is_left_or_withdrawn_and_no_key_is_remembered(recorded):
    add_lanes(recorded, "[tool.gm.lanes.here]")
    recorded.net(activation="GELU()")
    failed = results_of(recorded)
    assert (failed.cause, failed.lane, failed.candidates) == ("model", "here", ()) and not recorded.pending()

    recorded.gm("verify").expect(1)
    recorded.net()
    assert results_of(recorded).status == "pass" and recorded.pending()


def regenerate(box, placement, found):
    store = Store(Project.at(box.root))
    return dispatch(store, Request(Policy("regenerate")), placement, lambda *_: None, print, found)


def test_each_result_is_handed_over_once(project):
    project.cases(CASES)
    project.write("goldens/broken.py", "import absent")
    add_lanes(project, '[tool.gm.lanes.absent]\npython = "no/python"\n[tool.gm.lanes.here]')
    trouble(project, "b", "exit")
    found = []
    returned = regenerate(project, Placement(all_lanes=True, jobs=2), found.append)
    assert [result.case for result in returned] == ["lane absent", "goldens/broken.py", *"abcd"]
    assert len(found) == len(returned) and all(result in found for result in returned)


def test_results_arrive_while_a_case_hangs_and_an_interrupt_loses_none(project):
    project.cases(CASES)
    trouble(project, "c", "hang")
    found = []

    def note(result):
        if result.case == "b":
            os.kill(os.getpid(), signal.SIGTERM)
        found.append((result.case, [os.path.exists(path) for path in result.candidates]))  # noqa: PTH110

    with pytest.raises(KeyboardInterrupt), stoppable():
        regenerate(project, Placement(jobs=1), note)
    assert found == [("a", [True]), ("b", [True])]

"""Running in a lane for the results alone."""

from troubles import add_lanes

from gm.config import Project
from gm.lanes.choose import named_lanes
from gm.lanes.fleet import run_lanes
from gm.store.store import Store
from gm.workflows.request import Placement, Request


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

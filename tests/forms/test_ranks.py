"""Forms in several processes, over gloo on the loopback interface."""

import os
import sys

import psutil
import pytest
from form_cases import PLACES

pytestmark = pytest.mark.slow
HEALTHY = ("ddp", "fsdp", "tp", "by-hand")
COUNTS = [int(word) for word in os.environ.get("GM_TEST_RANKS", "").split()]  # "2 4" takes a minute more


def ranks_left(project):
    found = psutil.process_iter(["cmdline", "cwd"])
    return [each.info for each in found if each.info["cwd"] == str(project.root) and each.pid != os.getpid()]


@pytest.mark.extras
@pytest.mark.parametrize("count", COUNTS or [4])
def test_healthy_forms_pass_and_each_fault_is_placed(project, check, count):
    found = check(f"gm.case(name='net', backward=True, forms=parallel_forms({count}))(lambda: net())")
    assert {name: (found[name]["status"], found[name]["warnings"]) for name in HEALTHY} == dict.fromkeys(
        HEALTHY, ("pass", [])
    )
    assert {name: (found[name]["cause"], found[name]["where"]) for name in PLACES} == {
        name: ("form", where) for name, where in PLACES.items()
    }
    assert found["weights"]["diagnosis"]["ranks"] == [1]
    assert f"{count} times the eager one" in found["summed"]["diagnosis"]["summary"]
    assert not ranks_left(project)


@pytest.mark.extras
@pytest.mark.parametrize("count", COUNTS or [2])
def test_a_run_of_steps(check, count):
    found = check(f"gm.case(name='net', forms=parallel_training_forms({count}))(lambda: training())")
    for name in ("ddp", "fsdp", "tp"):
        assert (found[name]["status"], found[name]["checks"], found[name]["warnings"]) == (
            "pass",
            ["output", "reference", "operators"],
            [],
        )
    assert (found["summed"]["cause"], found["summed"]["step"], found["summed"]["phase"]) == ("form", 0, "backward")


@pytest.mark.fresh_processes
def test_a_batch_that_cannot_be_split_is_run_whole(check):
    text = """
@gm.case(backward=True, allow='stateful', forms='ddp')
def net():
    return gm.seeded(nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8))).train(), gm.randn(8, 8)"""
    result = check(text)["ddp"]
    assert result["status"] == "pass" and "whole batch" in result["warnings"][0]


MISHAPS = """
import os, time
def mishap(act):
    def convert(model, inputs):
        if dist.get_rank() == 1:
            act()
        dist.barrier()
        return model
    return convert
def divide():
    1 / 0
def sleep_forever():
    time.sleep(3600)
acts = {"raises": divide, "dies": os.abort, "hangs": sleep_forever}
gm.case(name='net', forms=[gm.Form(name, mishap(act), processes=2) for name, act in acts.items()])(lambda: net())"""


def test_a_rank_that_raises_or_dies(project, check):
    found = check(MISHAPS, "--form", "raises,dies")
    assert [result["status"] for result in found.values()] == ["error", "error"]
    assert all(
        words in found["raises"]["message"] for words in ("Rank 1 of 2 raised", "in divide", "ZeroDivisionError")
    )
    assert all(words in found["dies"]["message"] for words in ("Rank 1 of 2 was killed by SIGABRT", "in convert"))
    assert not ranks_left(project)


@pytest.mark.extras
def test_a_rank_that_hangs_is_reported_within_the_timeout(project, check):
    project.run(sys.executable, project.write("empty.py", ""))  # the fork server starts before the clock does
    result = check(MISHAPS, "--form", "hangs", "--timeout", 0.25)["hangs"]
    assert result["status"] == "error"
    hanging, waiting = result["message"].split("Rank 0 waits in a collective")
    assert "Rank 1 hangs" in hanging and "in sleep_forever" in hanging and "in convert" in waiting
    assert not ranks_left(project)

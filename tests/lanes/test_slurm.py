"""Lanes on a real Slurm."""

import json
import os
import signal
from unittest import mock

import pytest
from cluster import running_cluster, slurm
from troubles import (
    CASES,
    add_lanes,
    built,
    is_gone,
    start_until_it_hangs,
    statuses,
    stored_bytes,
    trouble,
    wait_for,
)

from gm.errors import UsageError
from gm.lanes.protocol import RunFolder
from gm.lanes.slurm import SlurmArray

pytestmark = pytest.mark.extras
REGENERATE = ("regenerate", "--lane", "cluster", "--json")


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with running_cluster():
        yield


@pytest.fixture
def four(project):
    project.cases(CASES)
    ask_for(project, 'partition = "main", cpus-per-task = 1')
    project.commit("Add cases")
    return project


def ask_for(project, options):
    add_lanes(project, f"[tool.gm.lanes.cluster]\njobs = 2\nslurm = {{ {options} }}")


def queued(*options):
    return slurm("squeue", "--noheader", "--array", "--format=%i", *options).split()


def test_a_job_array_records_the_bytes_of_a_local_run(four):
    local, before = four.clone("local"), set(queued("--states=all"))
    local.gm("regenerate").expect(0)
    assert set(statuses(four.gm(*REGENERATE, "--jobs", 3).expect(0)).values()) == {"written"}
    assert len(stored_bytes(local)) == 8 and stored_bytes(four) == stored_bytes(local)
    tasks = sorted(set(queued("--states=all")) - before)
    assert tasks == [f"{tasks[0].partition('_')[0]}_{index}" for index in range(3)]


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (["scancel", "{}"], "was cancelled"),
        (["scontrol", "update", "JobId={}", "EndTime=now+2"], "past its time limit"),
    ],
)
def test_a_task_that_slurm_ends_is_reported_and_a_rerun_does_what_is_left(four, change, told):
    trouble(four, "c", "hang")
    caller, worker = start_until_it_hangs(four, *REGENERATE)
    (task,) = (task for task in queued() if task.endswith("_0"))
    slurm(*(word.format(task) for word in change))
    a, b, c, d = json.loads(caller.communicate()[0])["results"]
    assert caller.returncode == 1 and {a["status"], b["status"], d["status"]} == {"written"}
    assert told in c["message"] and "did not finish c" in c["message"] and task in c["message"]
    assert "gm: running c" in (four.root / c["message"].rpartition("log: ")[2].splitlines()[0]).read_text()
    wait_for(lambda: is_gone(worker))
    trouble(four, "c", None), built(four)
    ask_for(four, 'time = "2:00:00"')
    assert statuses(four.gm(*REGENERATE).expect(0))["c"] == "written"
    assert built(four) == ["c"]


def test_a_task_that_runs_out_of_memory_is_reported(four):
    trouble(four, "c", "memory")
    ask_for(four, 'mem = "1500M"')  # a worker holds 600 MB, which Slurm may count twice while it starts a child
    a, b, c, d = four.gm(*REGENERATE).expect(1).results
    assert {a["status"], b["status"], d["status"]} == {"written"}
    assert c["status"] == "error" and "memory" in c["message"].lower().replace("out_of_memory", "")


def test_ctrl_c_cancels_the_jobs(four):
    trouble(four, "c", "hang")
    caller, worker = start_until_it_hangs(four, *REGENERATE)
    assert queued()
    caller.send_signal(signal.SIGINT)
    caller.communicate()
    assert caller.returncode == 130 and four.pending()[0].name.startswith("a.")
    wait_for(lambda: not queued() and is_gone(worker))


def test_what_sbatch_refuses_is_passed_on(four):
    ask_for(four, 'partition = "nowhere"')
    assert "invalid partition" in four.gm(*REGENERATE).expect(2).err.lower()


def test_one_task_with_setup_and_a_false_claim(four):
    add_lanes(four, '[tool.gm.lanes.cluster]\ncuda = 11.6\nslurm = { setup = ["touch ../set-up"] }')
    assert "It should have CUDA 11.6" in four.gm("regenerate", "--cuda", "11.6").expect(2).err
    assert (four.root.parent / "set-up").exists() and not stored_bytes(four)


def test_the_job_is_followed_on_its_cluster_whatever_the_user_filters(project, monkeypatch):
    calls = project.root / "calls"
    for tool, answer in (("sbatch", "Submitted batch job 7 on cluster far"), ("squeue", "7 RUNNING"), ("scancel", "")):
        line = f'echo "{tool} $1 $SQUEUE_PARTITION$SCANCEL_PARTITION" >> {calls}; echo {answer}'
        project.write(f"bin/{tool}", f"#!/bin/sh\n{line}").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.root / "bin"), prepend=":")
    options = [["true"]], RunFolder(project.root / "run"), project.root, "lane"
    array = SlurmArray(*options, {"clusters": "far"})
    with mock.patch.dict(os.environ, SQUEUE_PARTITION="other"):
        assert array.ending(1) is None
    with mock.patch.dict(os.environ, SCANCEL_PARTITION="other"):
        array.cancel()
    assert calls.read_text().splitlines()[1:] == ["squeue --clusters=far ", "scancel --clusters=far "]
    with pytest.raises(UsageError, match="one cluster"):
        SlurmArray(*options, {"clusters": ("near", "far")})


def test_a_queue_that_never_answers_ends_the_wait_and_the_job(project, monkeypatch):
    for tool, line in (("sbatch", "echo Submitted batch job 7"), ("squeue", "exit 1"), ("scancel", 'touch "$0.done"')):
        project.write(f"bin/{tool}", f"#!/bin/sh\n{line}").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.root / "bin"), prepend=":")
    monkeypatch.setattr("gm.lanes.slurm._SILENT_SECONDS", 0)
    array = SlurmArray([["true"]], RunFolder(project.root / "run"), project.root, "lane", {})
    assert "squeue keeps failing" in array.ending(1)
    array.cancel()
    assert (project.root / "bin/scancel.done").exists()

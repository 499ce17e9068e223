"""--jobs, --shard and --timeout: the same goldens as one process gives, whatever a case does to its worker."""

import signal
import sys

import pytest
from troubles import CASES, add_lanes, built, is_gone, start_until_it_hangs, statuses, stored_bytes, trouble, wait_for

pytestmark = pytest.mark.extras


@pytest.fixture
def four(project):
    project.cases(CASES)
    project.commit("Add cases")
    return project


def test_workers_and_shards_record_the_bytes_of_one_process(four):
    workers, shards = four.clone("workers"), four.clone("shards")
    four.gm("regenerate").expect(0)
    workers.gm("regenerate", "--jobs", 2).expect(0)
    shares = [list(statuses(shards.gm("regenerate", "--shard", f"{i}/3", "--json").expect(0))) for i in (1, 2, 3)]
    assert shares == [["a", "d"], ["b"], ["c"]]
    assert len(stored_bytes(four)) == 8
    assert stored_bytes(workers) == stored_bytes(shards) == stored_bytes(four)
    assert not workers.pending() and not list(workers.root.glob("goldens/.lanes/runs/*"))
    assert ".lanes" not in workers.git("status", "--porcelain", "--untracked-files")


@pytest.mark.parametrize(
    "arguments", [("--shard", "0/2"), ("--shard", "3/2"), ("--shard", "2"), ("--shard", "5/5"), ("--jobs", "0")]
)
def test_a_wrong_share_runs_nothing(four, arguments):
    assert arguments[0][2:] in four.gm("verify", *arguments).expect(2).err.lower()
    assert built(four) == []


@pytest.mark.fresh_processes
def test_a_crash_costs_only_its_case_and_a_rerun_does_only_that(four):
    for case, how in {"a": "segfault", "b": "exit", "c": "killed"}.items():
        trouble(four, case, how)
    done = four.gm("regenerate", "--jobs", 1, "--json").expect(1)
    assert statuses(done) == {"a": "error", "b": "error", "c": "error", "d": "written"}
    a, b, c, _ = (result["message"] for result in done.results)
    assert "SIGSEGV" in a and "in misbehave" in a and "exit code 0" in b and "memory" in c
    assert "gm: running a" in (four.root / a.rpartition("log: ")[2]).read_text()
    for case in built(four)[:3]:
        trouble(four, case, None)
    done = four.gm("regenerate", "--jobs", 1, "--json").expect(0)
    assert statuses(done) == {"a": "written", "b": "written", "c": "written", "d": "unchanged"}
    assert built(four) == ["a", "b", "c"]


def test_a_case_that_leaves_torch_unusable_gets_the_next_one_a_new_process(four):
    trouble(four, "a", "poison")
    log = four.root.parent / "starts"
    four.write("goldens/count.py", f"open({str(log)!r}, 'a').write('x')")
    assert statuses(four.gm("regenerate", "a", "b", "--jobs", 1, "--json").expect(1)) == {"a": "error", "b": "written"}
    assert log.read_text() == "xx"


@pytest.mark.fresh_processes
def test_a_case_that_hangs_is_stopped_and_shows_where(four):
    trouble(four, "a", "hang")
    hung, other = four.gm("regenerate", "a", "b", "--timeout", 0.1, "--json").expect(1).results
    assert "time limit" in hung["message"] and "in misbehave" in hung["message"]
    assert other["status"] == "written"


@pytest.mark.fresh_processes
def test_a_killed_shard_is_reported_and_an_edit_voids_its_finished_work(four):
    trouble(four, "b", "shard killed")
    done = four.gm("regenerate", "--jobs", 1, "--json").expect(1)
    assert statuses(done) == {"a": "written", "b": "error", "c": "error", "d": "error"}
    assert "SIGKILL" in done.results[1]["message"] and "did not finish b, c, d" in done.results[1]["message"]
    assert all("log: goldens/.lanes/" in result["message"] for result in done.results[1:])
    trouble(four, "b", None)
    four.cases(CASES.replace("Tanh", "ReLU"))
    assert statuses(four.gm("regenerate", "--jobs", 1, "--json").expect(1))["a"] == "pending"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_the_workers_and_keeps_what_is_finished(four, number):
    trouble(four, "c", "hang")
    caller, worker = start_until_it_hangs(four, "regenerate", "--jobs", "1")
    caller.send_signal(number)
    caller.communicate()
    assert caller.returncode == 130
    wait_for(lambda: is_gone(worker))
    assert [path.name[0] for path in four.pending()] == ["a", "b"]
    trouble(four, "c", None), built(four)
    assert set(statuses(four.gm("regenerate", "--jobs", 1, "--json").expect(0)).values()) == {"written"}
    assert built(four) == ["c", "d"]


def test_a_test_that_crashes_costs_only_its_own_goldens(project):
    tests = """
    import os

    def test_first(golden):
        if os.environ.get("CRASH"):
            os.abort()
        golden.check(gm.randn(4))

    def test_second(golden):
        golden.check(gm.randn(4))
    """
    project.cases(tests, "test_two.py")
    project.pytest("--gm-regenerate").expect(0)
    done = project.gm_process("verify", "--jobs", 1, "--json", CRASH="1").expect(1)
    assert statuses(done) == {"test_two.py::test_first": "error", "test_two.py::test_second": "pass"}


def test_a_run_in_this_process_loads_none_of_this(recorded):
    printed = recorded.run(sys.executable, "-X", "importtime", "-m", "gm", "verify").expect(0).err
    assert {line.split()[-1] for line in printed.splitlines() if "gm.lanes." in line} == {"gm.lanes.dispatch"}


def test_an_interrupt_keeps_the_work_of_a_lane_that_had_finished(four):
    add_lanes(four, '[tool.gm.lanes.first]\n[tool.gm.lanes.second]\nenv = { SECOND = "1" }')
    four.cases(CASES.replace("if (NOTES /", 'if "SECOND" in os.environ and (NOTES /'))
    trouble(four, "b", "hang")
    caller, _ = start_until_it_hangs(four, "regenerate", "a", "b", "--all-lanes")
    caller.send_signal(signal.SIGINT)
    caller.communicate()
    trouble(four, "b", None), built(four)
    four.gm("regenerate", "a", "b", "--all-lanes").expect(0)
    assert built(four) == ["b"]


@pytest.mark.parametrize(("action", "named"), [("1 / 0", ["goldens/more.py", "other"]), ("pass", ["other"])])
def test_a_case_that_only_another_shard_finds_does_not_pass_unchecked(recorded, action, named):
    case = "gm.case(name='other')(lambda: (nn.Tanh(), gm.randn(4)))"
    recorded.cases(f"import sys\nif sys.argv[-1] == '2':\n    {action}\nelse:\n    {case}", "goldens/more.py")
    done = recorded.gm("verify", "--jobs", 2, "--json")
    assert (done.code, statuses(done)) == (1, {"net": "pass", **dict.fromkeys(named, "error")})

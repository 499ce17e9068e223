"""A process that ends before its command has finished never exits with 0, and says what was running."""

import os
import signal
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from troubles import CASES, PATIENCE, add_lanes, is_gone, start_until_it_hangs, statuses, trouble, wait_for

from gm.cli.stopping import stoppable

pytestmark = [pytest.mark.slow, pytest.mark.extras]

QUITS = """
import atexit, ctypes, os, sys, threading, time

@gm.case
def quits():
    {}
    return nn.Identity(), gm.randn(4)
"""
ENDINGS = {
    "os._exit": "os._exit(0)",
    "another code": "os._exit(130)",
    "in a thread": "threading.Thread(target=os._exit, args=(0,)).start(); time.sleep(60)",
    "in C": "ctypes.CDLL(None).exit(0)",
    "exec": "os.execvp('true', ['true'])",
    "sys.exit": "sys.exit(0)",
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_a_case_that_ends_the_process_is_an_error(recorded, ending):
    recorded.cases(QUITS.format(ending), "goldens/quits.py")
    done = recorded.gm_process("verify", "--json", "--junit", "junit.xml").expect(1)
    assert statuses(done) == {"net": "pass", "quits": "error"}
    tests = ElementTree.parse(recorded.root / "junit.xml").iter("testcase")
    assert [test.find("error") is not None for test in tests] == [False, True]


@pytest.mark.parametrize("ending", ["os._exit(0)", "sys.exit(0)"])
@pytest.mark.parametrize(
    "command", ["regenerate", "diagnose quits", "verify --jobs 2", "verify --lane other", "regenerate --jobs 1"]
)
def test_every_way_to_run_a_case_names_it(recorded, command, ending):
    add_lanes(recorded, "[tool.gm.lanes.other]")
    recorded.cases(QUITS.format(ending), "goldens/quits.py")
    assert statuses(recorded.gm_process(*command.split(), "--json").expect(1))["quits"] == "error"


def test_the_command_that_it_names_checks_the_other_cases(recorded):
    recorded.cases(QUITS.format("os._exit(0)"), "goldens/a.py")
    message = recorded.gm_process("verify").expect(1).err.splitlines()[-1]
    assert "exit code 0 while it ran quits" in message
    done = recorded.gm_process(*message.rpartition(": gm ")[2].split(), "--json").expect(1)
    assert statuses(done) == {"net": "pass", "quits": "error"}


@pytest.mark.parametrize("command", ["verify", "verify net", "verify --jobs 2", "regenerate", "prune"])
def test_a_case_file_that_ends_the_process_is_named(recorded, command):
    recorded.write("goldens/quits.py", "import os\nos._exit(0)")
    assert statuses(recorded.gm_process(*command.split(), "--json").expect(1)) == {"goldens/quits.py": "error"}


def test_a_failure_outlasts_an_exit_handler(recorded):
    recorded.cases(QUITS.format("atexit.register(os._exit, 0)"), "goldens/quits.py")
    assert statuses(recorded.gm_process("verify", "--json").expect(1))["quits"] == "missing"


def test_a_fork_that_finishes_the_command_does_not_speak_for_it(recorded):
    recorded.cases(QUITS.format("os.fork() and os.wait() and os._exit(0)"), "goldens/quits.py")
    assert "while it ran quits" in recorded.gm_process("regenerate", "quits", "--no-accept").expect(1).err


def test_a_crash_is_named_and_keeps_its_signal(recorded):
    recorded.cases(QUITS.format("os.kill(os.getpid(), 9)"), "goldens/quits.py")
    assert "while it ran quits" in recorded.gm_process("verify").expect(-signal.SIGKILL).err


@pytest.mark.parametrize(
    ("ending", "options"), [("os._exit(0)", ""), ("pytest.exit('enough', returncode=0)", ""), ("os._exit(0)", "-n 1")]
)
def test_a_test_that_ends_pytest_is_named(project, ending, options):
    test = "import os, pytest\ndef test_{}(golden):\n    {}\n    golden.check(gm.randn(4))\n"
    project.cases(test.format("first", "pass") + test.format("last", "pass"), "test_a.py")
    project.write("pytest.ini", f"[pytest]\naddopts = -p no:randomly {options}\n")
    project.pytest("--gm-regenerate").expect(0)
    project.cases(test.format("first", "pass") + test.format("last", ending), "test_a.py")
    first, stopped = project.gm("verify", "--json").expect(1).results
    assert (first["status"], stopped["status"]) == ("pass", "error")
    assert "while it ran test_a.py::test_last" in stopped["message"]


@pytest.fixture
def hanging(project):
    project.cases(CASES)
    trouble(project, "a", "hang")
    return project


def test_killing_gm_kills_its_work(hanging):
    caller, fork = start_until_it_hangs(hanging, "verify")
    caller.kill()
    caller.communicate(timeout=60)  # the case hangs for longer, with the output open
    wait_for(lambda: is_gone(fork))


@pytest.mark.fresh_processes
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_interrupts_once_whether_or_not_the_whole_group_gets_it(project, send):
    waits = """try:
        print("waiting", flush=True)
        time.sleep(60)
    finally:
        time.sleep(1)
        print("cleaned up", flush=True)"""
    project.cases(QUITS.format(waits))
    command = [sys.executable, "-m", "gm", "verify"]
    with subprocess.Popen(command, cwd=project.root, stdout=subprocess.PIPE, text=True, start_new_session=True) as gm:
        assert gm.stdout.readline() == "waiting\n"
        send(gm.pid, signal.SIGTERM)
        assert "cleaned up" in gm.communicate(timeout=PATIENCE)[0]
    assert gm.returncode == 130


def test_a_signal_is_confirmed_before_the_command_goes_on_to_its_end():
    echoes, echoing = socket.socketpair()
    with echoes, echoing:
        echoing.setblocking(False)
        before = signal.set_wakeup_fd(echoing.fileno())
        try:
            for _ in range(200):
                with pytest.raises(KeyboardInterrupt), stoppable():
                    signal.raise_signal(signal.SIGTERM)
                assert echoes.recv(1, socket.MSG_DONTWAIT) == bytes([signal.SIGTERM])
        finally:
            signal.set_wakeup_fd(before)


def test_a_debugger_and_ctrl_c_work_at_a_terminal(project):
    pexpect = pytest.importorskip("pexpect")
    project.cases(QUITS.format("import pdb; pdb.Pdb(nosigint=True).set_trace(); print(7 * 8008); time.sleep(60)"))
    start = "import signal, gm.cli; signal.signal(signal.SIGINT, signal.default_int_handler); gm.cli.main()"
    gm = pexpect.spawn(sys.executable, ["-c", start, "verify"], cwd=project.root, encoding="utf-8", timeout=PATIENCE)
    for prompt, answer in (("Pdb", "p 6 * 7007"), ("42042", "continue")):
        gm.expect(prompt)
        gm.sendline(answer)
    gm.expect("56056")
    gm.sendintr()
    gm.expect("Interrupted while it ran quits")
    gm.expect(pexpect.EOF)
    assert (gm.wait(), gm.signalstatus) == (130, None)


@pytest.mark.fresh_processes
def test_a_command_collects_a_cases_garbage_and_flushes_its_files(recorded):
    source = """
        import gc, weakref
        log = open("log.txt", "w")

        @gm.case(name="logs")
        def logs():
            garbage = nn.Identity()
            garbage.cycle, alive = [garbage], weakref.ref(garbage)
            del garbage
            gc.collect()
            log.write(f"{alive()} {gc.isenabled()} {gc.get_threshold()[2] < 100}")
            return nn.Tanh(), gm.randn(4)
        """
    recorded.cases(source, "goldens/logs.py")
    recorded.gm_process("regenerate", "logs", "--no-accept")
    assert (recorded.root / "log.txt").read_text() == "None True True"

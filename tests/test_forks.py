"""A fork stands in for a command only where nothing tells them apart. See tests/support/forks."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from forks.launch import SERVERS
from sandbox import Sandbox
from troubles import is_gone, wait_for

IS_FORK = "import sys; print('torch' in sys.modules)"
SURROUNDINGS = """
import atexit, os, sys, threading, time
print(__name__, sys.argv, sys.path, os.getcwd(), os.environ["WORD"], os.umask(0), repr(sys.stdin.read()))
print([(stream.encoding, stream.errors, stream.line_buffering) for stream in (sys.stdout, sys.stderr)])
print("é", file=sys.stderr)
atexit.register(print, "at exit")
threading.Thread(target=lambda: time.sleep(0.1) or print("thread")).start()
"""


@pytest.fixture
def box(tmp_path):
    """A `gm.py` in it is what `python -m gm` runs."""
    return Sandbox(tmp_path)


@pytest.mark.parametrize(
    "ending", ["", "sys.exit(3)", "sys.exit('why')", "sys.stdout.flush(); os.kill(os.getpid(), 9)"]
)
def test_a_fork_does_what_the_command_does(box, monkeypatch, ending):
    box.write("gm.py", SURROUNDINGS + ending)
    forked = box.gm_process("a b", "--c", WORD="word", PYTHONPATH="more")
    monkeypatch.delenv(SERVERS)
    assert forked == box.gm_process("a b", "--c", WORD="word", PYTHONPATH="more")


def test_a_script_gets_its_own_folder_and_the_descriptors_that_are_passed(box, monkeypatch):
    script = box.write("tools/script.py", SURROUNDINGS + "print(__file__); os.write(int(sys.argv[1]), b'.')")
    monkeypatch.setenv("WORD", "word")
    with (box.root / "dots").open("wb") as dots:
        command = [sys.executable, script, str(dots.fileno())]
        forked = subprocess.check_output(command, input=b"", pass_fds=[dots.fileno()])
        monkeypatch.delenv(SERVERS)
        assert forked == subprocess.check_output(command, input=b"", pass_fds=[dots.fileno()])
    assert (box.root / "dots").read_text() == ".."


@pytest.mark.skipif(torch.cuda.is_available(), reason="where an import starts CUDA, nothing is forked")
def test_only_what_would_import_the_same_is_forked(box):
    box.write("gm.py", IS_FORK)
    assert box.gm_process(WORD="word").out == "True\n"
    assert box.gm_process(PYTHONPATH=os.pathsep.join(sys.path[1:])).out == "True\n"
    assert box.run(sys.executable, "gm.py").out == "True\n"
    assert box.run(sys.executable, "gm.py", PYTHONHASHSEED="1").out == "False\n"
    assert box.gm_process(ATEN_CPU_CAPABILITY="default").out == "False\n"
    assert box.run(sys.executable, "-X", "importtime", "-m", "gm").out == "False\n"
    box.write("site/sitecustomize.py", "")
    assert box.gm_process(PYTHONPATH="site").out == "False\n"
    box.write("yaml.py", "")
    assert box.gm_process().out == "False\n"


@pytest.mark.fresh_processes
def test_a_marked_test_gets_no_fork(box):
    box.write("gm.py", IS_FORK)
    assert box.gm_process().out == "False\n"


def test_each_fork_draws_its_own_numbers(box):
    box.write("gm.py", "import numpy, random, torch; print(numpy.random.rand(), random.random(), torch.initial_seed())")
    first, second = (set(box.gm_process().expect(0).out.split()) for _ in range(2))
    assert len(first | second) == 6


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_fork(box, number):
    box.write("gm.py", "import os, time; print(os.getpid(), flush=True); time.sleep(150)")
    with subprocess.Popen([sys.executable, "-m", "gm"], cwd=box.root, stdout=subprocess.PIPE) as child:
        fork = int(child.stdout.readline())
        child.send_signal(number)
    assert child.returncode == -number
    wait_for(lambda: is_gone(fork))

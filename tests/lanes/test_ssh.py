"""Lanes over ssh, against a real sshd on loopback."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import sshd
from troubles import CASES, add_lanes, built, is_gone, start_until_it_hangs, statuses, stored_bytes, trouble, wait_for

from gm.store.pending import CandidateFile

pytestmark = [
    pytest.mark.skipif(not (sshd.SSHD and sshd.SSH), reason="needs OpenSSH's client and server"),
    pytest.mark.extras,
    pytest.mark.slow,
]
# Stands for Python where a test is about the files alone.
ONLY_SEND = '[tool.gm.lanes.far]\nssh = "far"\nlauncher = ["false"]\n'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sshd")
    with sshd.running(folder) as port:
        yield folder, port


@pytest.fixture
def far(server, tmp_path, monkeypatch):
    found = sshd.Far(*server, tmp_path / "far").set_up()
    monkeypatch.setenv("PATH", f"{found.home / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return found


@pytest.fixture
def four(project, far):
    """The case `b` waits while a file `hold` exists."""
    text = re.sub(r"NOTES = .*", f"NOTES = pathlib.Path({str(project.root.parent)!r})", CASES)
    held = "        while name == 'b' and (NOTES / 'hold').exists():\n            time.sleep(0.05)\n        layers ="
    project.cases(text.replace("        layers =", held))
    far.add_lane(project)
    return project


def send(project):
    printed = project.gm("verify", "--lane", "far").expect(2).err
    assert "exit code 1 before it ran a case" in printed, printed
    return printed


def processes_in(folder):
    return [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(folder))]


def test_regenerate_and_verify_and_a_second_run_sends_almost_nothing(project, far):
    project.net(seed="int(__import__('os').environ['SEED'])")
    project.net("other")
    far.add_lane(project, "env = { SEED = 3 }\njobs = 2\ntimeout = 5")
    project.commit("Add cases")
    project.gm("regenerate", "--lane", "far", "--no-accept").expect(0)
    head = project.git("rev-parse", "HEAD").strip()
    assert [CandidateFile.open(path).provenance.commit for path in project.pending()] == [head] * 2
    project.gm("accept").expect(0)
    (tree,) = far.trees()
    assert not (tree / ".git").exists() and not list(tree.glob("goldens/.lanes/runs/*"))

    counted = far.home / "received"
    far.login(f'SSH_ORIGINAL_COMMAND="tee {counted} | $SSH_ORIGINAL_COMMAND"')
    done = project.gm("verify", "--lane", "far", "--json").expect(0)
    assert [(result["match"], result["lane"]) for result in done.results] == [("exact", "far")] * 2
    assert "sending 4 files" in done.err
    done = project.gm("verify", "net", "--lane", "far", "--jobs", 1).expect(0)
    assert "sending" not in done.err and counted.stat().st_size < 15_000
    wait_for(lambda: not processes_in(far.home))


def test_a_selector_reaches_the_lane_and_its_claim_is_checked_there(project, far):
    project.net()
    far.add_lane(project, 'cuda = "11.6"\nsm = "50"')
    printed = project.gm("regenerate", "--cuda", "11.6", "--sm", "50").expect(2).err
    assert "to far:" in printed and "The lane far was not used" in printed and "It should have" in printed


def test_a_dropped_connection_leaves_no_process_and_loses_no_candidate(four, far):
    hold, hanging = four.root.parent / "hold", four.root.parent / "hanging"
    hold.touch(), trouble(four, "c", "hang")
    command = [sys.executable, "-m", "gm", "regenerate", "--lane", "far", "--json"]
    caller = subprocess.Popen(command, cwd=four.root, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    wait_for(four.pending)
    (ssh,) = (p for p in psutil.process_iter(["cmdline"]) if f"{far.home}/config" in (p.info["cmdline"] or ()))
    ssh.suspend()  # so that `b` is finished there and never arrives
    hold.unlink()
    wait_for(hanging.exists)
    ssh.kill()
    a, b, *_ = json.loads(caller.communicate()[0])["results"]
    assert a["status"] == "written" and "lost its connection to far, and did not finish b, c, d" in b["message"]
    wait_for(lambda: is_gone(int(hanging.read_text())) and not processes_in(far.home))

    trouble(four, "c", None), built(four)
    done = four.gm("regenerate", "--lane", "far", "--json").expect(0)
    assert statuses(done) == {"a": "unchanged", "b": "written", "c": "written", "d": "written"}
    assert built(four) == ["c", "d"] and not list(far.trees()[0].glob("goldens/.lanes/runs/*"))


def test_a_run_beside_another_has_its_own_copy_and_ctrl_c_keeps_what_is_finished(four, far):
    trouble(four, "c", "hang")
    caller, worker = start_until_it_hangs(four, "regenerate", "--lane", "far")
    add_lanes(four, ONLY_SEND)
    send(four)
    assert ["false" in (tree / "pyproject.toml").read_text() for tree in far.trees()] == [False, True]
    caller.send_signal(signal.SIGINT)
    caller.communicate()
    assert caller.returncode == 130 and [path.name[0] for path in four.pending()] == ["a", "b"]
    wait_for(lambda: is_gone(worker) and not processes_in(far.home))


def test_the_copy_follows_the_tree_and_keeps_what_gm_did_not_put_there(project, far):
    add_lanes(project, ONLY_SEND)
    odd = os.fsdecode(b"-odd 'name'\n\xff$(x)")
    for name in (odd, "gone.py", "edited.py", "folder/inner", "becomes-folder", "run.sh"):
        project.write(name, "one")
    (project.root / "link").symlink_to("folder")
    project.commit("Add files")
    send(project)
    (tree,) = far.trees()
    assert (tree / odd).read_text() == (tree / "link/inner").read_text() == "one" and (tree / "link").is_symlink()

    for name in ("theirs", "folder/theirs", "edited.py", "new.py"):
        (tree / name).write_text("theirs")
    project.git("rm", "-qr", "folder", "becomes-folder")
    (project.root / "gone.py").unlink()
    (project.root / "run.sh").chmod(0o755)
    for name in ("folder", "becomes-folder/inner", "new.py"):
        project.write(name, "two")
    assert "were in the way" in send(project)
    assert not (tree / "gone.py").exists() and os.access(tree / "run.sh", os.X_OK)
    now = [(tree / name).read_text() for name in ("folder", "becomes-folder/inner", "new.py", "edited.py", "theirs")]
    assert now == ["two", "two", "two", "one", "theirs"]
    (aside,) = tree.parent.glob("aside/*")
    assert [path.read_text() for path in aside.rglob("*") if path.is_file()] == ["theirs"] * 3

    send(project.clone())
    assert len(far.trees()) == 2 and (tree / "new.py").exists()


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lambda far: far.trust(None), "Its host key is not known"),
        (lambda far: far.trust("user"), "Its host key has changed"),
        (lambda far: far.configure("PubkeyAuthentication no\n"), "cannot ask for a password"),
        (lambda far: far.configure(f"Port {sshd.free_port()}\n"), "Connection refused"),
        (lambda far: far.login("mkdir only; ln -s /bin/sh only; PATH=$HOME/only"), "has no `python3`"),
        (lambda far: far.login("ulimit -f 4"), "Make room there"),
        (lambda far: far.login("touch .cache"), "Check the lane's `ssh-folder`"),
    ],
    ids=["unknown key", "changed key", "no login", "unreachable", "no python", "no room", "no folder"],
)
def test_a_machine_that_cannot_be_used_says_why(recorded, far, spoil, told):
    add_lanes(recorded, ONLY_SEND)
    before = stored_bytes(recorded)
    spoil(far)
    known = (far.home / "known_hosts").read_text()
    assert told in recorded.gm("regenerate", "--lane", "far").expect(2).err
    assert stored_bytes(recorded) == before and (far.home / "known_hosts").read_text() == known


def test_requirements_are_built_there_by_its_uv(recorded, far):
    add_lanes(recorded, '[tool.gm.lanes.far]\nssh = "far"\nssh-folder = "~/disk"\nrequirements = ["-r absent.txt"]')
    (far.home / "only").mkdir()
    (far.home / "only/python3").symlink_to(sys.executable)
    far.login("ln -sf /bin/sh only; PATH=$HOME/only; export UV_OFFLINE=1")
    assert "needs uv" in recorded.gm("verify", "--lane", "far").expect(2).err
    (far.home / ".local/bin").mkdir(parents=True)
    (far.home / ".local/bin/uv").symlink_to(pytest.importorskip("uv").find_uv_bin())
    printed = recorded.gm("verify", "--lane", "far").expect(2).err
    assert f"building its environment in {far.home}/disk/lanes" in printed and "absent.txt" in printed


BROKEN_KERNEL = """
import os

class Activation(nn.Module):
    def forward(self, x):
        return x.tanh() * (1.1 if "BROKEN" in os.environ and x.dtype == torch.bfloat16 else 1)

@gm.case
def net():
    return gm.seeded(nn.Sequential(nn.Linear(32, 32), Activation())).bfloat16(), gm.randn(16, 32).bfloat16()
"""


def test_diagnose_runs_in_the_lane_and_its_script_comes_back(project, far):
    project.cases(BROKEN_KERNEL)
    project.record()
    far.add_lane(project, "env = { BROKEN = 1 }")
    result = project.gm("diagnose", "net", "--lane", "far", "--repro", "out", "--json").expect(1).result
    assert (result["lane"], result["cause"]) == ("far", "backend") and result["diagnosis"]["layers"]
    assert result["message"] == "out/repro.py shows the difference." and not project.pending()
    assert sorted(os.listdir(project.root / "out")) == ["repro.py", "tensors.safetensors"]  # noqa: PTH208

"""A kill or a full disk at any moment leaves every golden old or new, and the same command then finishes the job."""

import functools
import hashlib
import shutil
import signal
from dataclasses import dataclass

import mishaps
import pytest
import torch
import yaml
from sandbox import Sandbox, another_torch

CASES = ("a", "b")
KILLS = 40  # for each of five commands


def change(box, activation):
    for name in CASES:
        box.net(name, activation, options='precisions=("fp32", "bf16")')


def before_regenerate(box):
    change(box, "GELU()")
    return "regenerate", "-m", "GELU"


def before_accept(box):
    change(box, "GELU()")
    box.gm("verify").expect(1)
    return "accept", "-m", "GELU"


def before_restore(box):
    change(box, "GELU()")
    box.gm("regenerate", "-m", "GELU").expect(0)
    with another_torch("2.1"):
        box.gm("regenerate").expect(0)
    change(box, "ReLU()")
    return "restore", "*", "--rev", "HEAD"


def before_prune(box):
    with another_torch("2.1"):
        box.gm("regenerate").expect(0)
    change(box, "GELU()")
    box.gm("regenerate", "-m", "GELU").expect(0)
    (box.root / "goldens/b.py").unlink()
    return "prune", "--yes"


def before_pull(box):
    box.git("clean", "-xdfq")
    return ("pull",)


@functools.cache
def named_md5(pointer):
    return yaml.safe_load(pointer)["outs"][0]["md5"]


def goldens(box):
    """Each pointer's text, once the bytes that it names were found whole on the remote."""
    found = {}
    for path in box.root.glob("goldens/*/*.dvc"):
        text = found[path.relative_to(box.root)] = path.read_text()
        md5 = named_md5(text)
        assert hashlib.md5((box.root / ".dvc/store/files/md5" / md5[:2] / md5[2:]).read_bytes()).hexdigest() == md5
    return found


def contents(root):
    """A write that is still in a buffer leaves the disk as it was."""
    return frozenset((path.relative_to(root), path.is_file() and path.read_bytes()) for path in root.rglob("*"))


@dataclass
class Trial:
    start: Sandbox
    arguments: tuple

    def __post_init__(self):
        self.old, finished = goldens(self.start), self.copy()
        outcome = mishaps.run(finished, self.arguments)
        assert outcome.code == 0, outcome.text
        assert outcome.writers and not outcome.missed, "mishaps.py does not see every write"
        self.new, self.points = goldens(finished), outcome.points

    def copy(self):
        target = self.start.root.with_name("copy")
        shutil.rmtree(target, ignore_errors=True)
        return Sandbox(shutil.copytree(self.start.root, target))

    def spread(self, count):
        assert self.points >= count
        return [1 + step * (self.points - 1) // (count - 1) for step in range(count)]

    def require_recovery(self, box):
        now = goldens(box)
        for path in {*now, *self.old, *self.new}:
            assert now.get(path) in (self.old.get(path), self.new.get(path)), path
        again = box.gm(*self.arguments)
        assert again.code == 0 or (now == self.new and "There are no candidates" in again.err), again.text
        assert goldens(box) == self.new
        box.gm("verify", "--exact").expect(0)
        assert ".gm-tmp" not in box.git("status", "--porcelain", "--untracked-files=all")


@pytest.fixture(params=[before_regenerate, before_accept, before_restore, before_prune, before_pull])
def trial(request, project):
    change(project, "ReLU()")
    project.gm("regenerate").expect(0)
    project.commit("ReLU")
    return Trial(project, request.param(project))


@pytest.fixture(autouse=True)
def _one_thread():
    """A pointer holds the thread count, and the forked processes have one."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def test_each_package_that_is_watched_changes_files(recorded):
    writers = mishaps.run(recorded, before_accept(recorded)).writers
    assert [start for start in mishaps.WRITERS if not any(name.startswith(start) for name in writers)] == []


def test_a_write_that_is_not_watched_is_noticed(recorded):
    recorded.write("goldens/writes.py", "open(__file__ + '.txt', 'w').close()")
    assert mishaps.run(recorded, ["verify"]).missed == [f"open {recorded.root}/goldens/writes.py.txt"]


@pytest.mark.slow
@pytest.mark.extras
def test_a_kill(trial):
    """Most moments are taken from one run, as copies of what is on the disk then."""
    points = trial.spread(KILLS)
    for point in points[KILLS // 4 :: KILLS // 2]:
        box = trial.copy()
        assert mishaps.run(box, trial.arguments, mishaps.kill, [point]).code == -signal.SIGKILL
        trial.require_recovery(box)
    box, moments = trial.copy(), trial.start.root.with_name("moments")
    moments.mkdir()
    assert mishaps.run(box, trial.arguments, functools.partial(mishaps.keep, box.root, moments), points).code == 0
    kept = sorted(moments.iterdir())
    assert len(kept) == KILLS
    for state in {contents(each): each for each in kept}.values():
        shutil.rmtree(box.root)
        trial.require_recovery(Sandbox(state.rename(box.root)))


@pytest.mark.slow
@pytest.mark.extras
def test_a_disk_that_fills_up(trial):
    stopped = 0
    for point in trial.spread(8):
        box = trial.copy()
        outcome = mishaps.run(box, trial.arguments, mishaps.fill_the_disk, [point])
        assert "Traceback" not in outcome.text
        assert outcome.code == 0 or "File too large" in outcome.text, outcome.text
        stopped += outcome.code != 0
        trial.require_recovery(box)
    assert stopped


def test_a_real_full_disk(recorded, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if recorded.run("mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk).code:
        pytest.skip("needs the right to mount a small file system")
    try:
        box = Sandbox(shutil.copytree(recorded.root, disk / "project"))
        old = goldens(box)
        box.net(activation="GELU()")
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(4_000_000))
        assert box.gm("verify", "--json").expect(1).result["status"] == "fail"
        assert "No space" in box.gm("regenerate", "-m", "GELU").expect(1).text
        assert goldens(box) == old
        (disk / "filler").unlink()
        box.gm("regenerate", "-m", "GELU").expect(0)
        box.gm("verify").expect(0)
    finally:
        recorded.run("umount", disk).expect(0)

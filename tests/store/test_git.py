"""No failure of git may read as an empty history."""

import os
import shutil

import pytest

from gm.store.git import commits, git, head_commit

pytestmark = pytest.mark.extras
READERS = [("log", "net"), ("diff",), ("push",), ("restore", "net", "--rev", "HEAD")]


def test_no_repository_and_no_commit_are_empty_histories(tmp_path):
    assert (git(tmp_path, "ls-files"), head_commit(tmp_path), commits(tmp_path, ".")) == (None, None, [])
    git(tmp_path, "init")
    assert (git(tmp_path, "ls-files"), head_commit(tmp_path), commits(tmp_path, ".")) == (b"", None, [])


def lose(box, name):
    found = box.git("rev-parse", name).strip()
    (box.root / ".git/objects" / found[:2] / found[2:]).unlink()


DAMAGE = {
    "a lost commit": lambda box, _: lose(box, "HEAD"),
    "a lost tree": lambda box, _: lose(box, "HEAD:goldens/net"),
    "a lost pointer": lambda box, _: lose(box, "HEAD:goldens/net/baseline.safetensors.dvc"),
    "a damaged branch": lambda box, _: box.write(".git/refs/heads/main", "nonsense"),
    "a damaged HEAD": lambda box, _: box.write(".git/HEAD", "nonsense"),
    "damaged settings": lambda box, _: box.write(".git/config", "[core"),
    "no git": lambda box, patch: patch.setenv("PATH", str(box.root)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_reads_history_fails_with_git_and_a_check_goes_on(recorded, monkeypatch, damage):
    DAMAGE[damage](recorded, monkeypatch)
    for command in READERS:
        assert "git" in recorded.gm(*command).expect(2).err
    recorded.net(seed=1)
    assert recorded.gm("verify", "--json").expect(1).result["candidates"]


def test_an_option_that_git_rejects_is_an_error(recorded, monkeypatch):
    rejecting = 'case " $* " in *" log "*) echo "unknown option" >&2; exit 128;; esac'
    recorded.write("bin/git", f'#!/bin/sh\n{rejecting}\nexec {shutil.which("git")} "$@"').chmod(0o755)
    monkeypatch.setenv("PATH", f"{recorded.root / 'bin'}{os.pathsep}{os.environ['PATH']}")
    for command in (("log", "net"), ("push",)):
        told = recorded.gm(*command).expect(2).err
        assert "unknown option" in told
        assert "git 2.25 or later" in told


def test_the_users_settings_do_not_change_what_is_read(recorded, monkeypatch):
    plain = commits(recorded.root / "goldens", "net")
    assert [edit.path for edit in plain[0].edits] == ["goldens/net/baseline.safetensors.dvc"]
    for setting in ("diff.relative", "log.follow", "log.showSignature", "diff.renames", "log.decorate"):
        recorded.git("config", setting, "true")
    recorded.git("config", "color.ui", "always")
    monkeypatch.setenv("GIT_LITERAL_PATHSPECS", "1")
    assert commits(recorded.root / "goldens", "net") == plain
    assert git(recorded.root, "ls-files", "*.py") == b"goldens/net.py\n"

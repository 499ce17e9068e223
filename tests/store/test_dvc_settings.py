"""gm reads DVC's settings, and lays out its folders, as DVC itself does."""

import os
import stat
from pathlib import Path

import pytest
from sandbox import Sandbox

from gm.config import Project
from gm.errors import GmError, StoreError
from gm.store import remote as network
from gm.store.dvc import Dvc, Remote
from gm.store.setup import set_up

pytestmark = pytest.mark.extras
dvc_config = pytest.importorskip("dvc.config")
dvc_fs = pytest.importorskip("dvc.fs")

SETTINGS = {
    "relative paths": {".dvc/config": "[cache]\ndir = ../big\n['remote \"a\"']\nurl = ~/goldens"},
    "quotes, comments and capitals": {
        ".dvc/config": "[Core]\n  Remote = Mine # ours\n[ 'Remote  \"Mine\"' ]\nURL = 's3://b/x#y'\n"
        "profile = \"it's\"\nregion = '''a, b'''\nconfigpath = aws/config"
    },
    "a list": {".dvc/config": "[cache]\ntype = reflink, copy\n['remote \"a\"']\nurl = /a\ntype = symlink,copy"},
    "a folder with :// in its name": {".dvc/config": "['remote \"a\"']\nurl = ../odd/a://b"},
    "a value that names another": {".dvc/config": "['remote \"a\"']\nregion = eu\nurl = s3://b-%(region)s"},
    "a remote within a remote": {
        ".dvc/config": "[core]\nremote = b\n['remote \"a\"']\nurl = ../share\nshared = group\n"
        "['remote \"b\"']\nurl = remote://A/goldens\n['remote \"c\"']\nurl = remote://b/old"
    },
    "a remote as the cache": {".dvc/config": "[cache]\nlocal = a\n['remote \"a\"']\nurl = ../big\nshared = group"},
    "four levels": {
        "system/dvc/config": "[cache]\ndir = big\nshared = group\n['remote \"a\"']\nurl = s3://system\nregion = eu",
        "user/dvc/config": "[core]\nremote = a\n['remote \"a\"']\nurl = s3://user\ncredentialpath = keys",
        ".dvc/config": "['remote \"a\"']\nurl = s3://project\nprofile = team",
        ".dvc/config.local": "['remote \"a\"']\nprofile = me",
    },
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_settings_are_read_as_dvc_reads_them(project, monkeypatch, kind):
    from dvc.repo import Repo

    monkeypatch.setenv("DVC_GLOBAL_CONFIG_DIR", "")
    monkeypatch.setenv("DVC_SYSTEM_CONFIG_DIR", "")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project.root / "user"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", os.pathsep.join([str(project.root / "system"), str(project.root / "other")]))
    for name, text in SETTINGS[kind].items():
        project.write(name, text)
    ours, theirs = Dvc.search(project.root), dvc_config.Config(project.root / ".dvc", validate=False)

    def flat(options):
        return {name: ",".join(value) if isinstance(value, list) else value for name, value in options.items()}

    assert {remote.name: remote.options for remote in ours.remotes} == {
        name: flat(dvc_fs.get_fs_config(theirs, name=name)) for name in theirs["remote"]
    }
    assert (ours.remote.name if ours.remote else "") == theirs["core"].get("remote", "").lower()
    assert all(bool(remote.folder) != remote.url.startswith("s3:") for remote in ours.remotes)
    with Repo(str(project.root)) as repo:
        assert ours.cache.path("0" * 32) == Path(repo.cache.local.oid_to_path("0" * 32))
        assert ours.cache.is_shared == (repo.cache.local._dir_mode == 0o2775)


COMMENTED = """\
# Ask first: données.
[Core]  # ours
    # The default.
    Remote = "data"  # since May

['remote "Data"']
    url = '/mnt/a #1'
    region = eu
    profile = %(region)s-team
# The end.
"""


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_read_the_same_however_they_are_saved_and_keep_their_comments(project, encoding, end):
    config = project.root / ".dvc/config"
    config.write_bytes(COMMENTED.replace("\n", end).encode(encoding))
    config.chmod(0o600)
    assert Dvc.search(project.root).remote.options == {"url": "/mnt/a #1", "region": "eu", "profile": "eu-team"}

    url = """/mnt/it's, "new" #2"""
    assert set_up(Project.at(project.root), url).remote.url == url
    theirs = dvc_config.Config(project.root / ".dvc", validate=False)
    assert theirs["remote"][theirs["core"]["remote"]]["url"] == url
    text = config.read_bytes().decode()
    assert all(line[line.index("# ") :] + end in text for line in COMMENTED.splitlines() if "# " in line)
    assert "%(region)s" in text and stat.S_IMODE(config.stat().st_mode) == 0o600


@pytest.mark.parametrize("url", ["/mnt/%(absent)s", "/mnt/\udcff", "/mnt/''' #\"", "/mnt/a\r"])
def test_a_url_that_would_not_read_back_is_not_written(project, url):
    before = (project.root / ".dvc/config").read_bytes()
    with pytest.raises(GmError, match="cannot hold"):
        set_up(Project.at(project.root), url)
    assert (project.root / ".dvc/config").read_bytes() == before


def test_a_remote_that_only_this_user_has_is_written_out_for_clones(project):
    own = project.write(".dvc/config.local", "['remote \"mine\"']\nurl = s3://bucket\nsecret_access_key = hidden")
    assert set_up(Project.at(project.root), "s3://bucket").remote.options["secret_access_key"] == "hidden"
    own.unlink()
    assert Dvc.search(project.root).remote.options == {"url": "s3://bucket"}


@pytest.mark.parametrize("text", ["[core\n", "[core]\npassword hidden", "[core]\npassword = hidden%(x)s"])
def test_settings_that_dvc_refuses_are_an_error_that_shows_no_password(project, text):
    project.write(".dvc/config.local", text)
    said = project.gm("status").expect(2).err
    assert "config.local cannot be read" in said and "hidden" not in said


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host/a@b", "https://host/a@b"),
        ("https://token@host:8/a", "https://host:8/a"),
        ("ssh://me:word@host/a", "ssh://host/a"),
        ("ssh://me@host:22/a@b", "ssh://me@host:22/a@b"),
    ],
)
def test_a_remote_is_shown_without_its_secret(url, shown):
    assert str(Remote("a", url, {})) == shown


def modes(folder):
    return {(path.is_dir(), oct(stat.S_IMODE(path.stat().st_mode))) for path in (folder, *folder.glob("files/**/*"))}


@pytest.mark.slow
def test_a_shared_cache_and_remote_get_the_modes_that_dvc_gives(project, tmp_path):
    from dvc.repo import Repo

    def share(owner):
        cache, remote = tmp_path / owner / "cache", tmp_path / owner / "remote"
        settings = f"[core]\nremote = a\n[cache]\ndir = {cache}\nshared = group\n"
        project.write(".dvc/config", f"{settings}['remote \"a\"']\nurl = {remote}\nshared = group\n")
        return cache, remote

    before = os.umask(0o077)
    try:
        theirs = share("dvc")
        with project.entered(), Repo() as repo:
            repo.add(str(project.write("data.txt", "data")))
            repo.push()
        ours = share("gm")
        project.net()
        project.record()
        project.gm("push").expect(0)
    finally:
        os.umask(before)
    assert modes(ours[0]) == modes(ours[1]) == {(True, "0o2775"), (False, "0o444")}
    assert modes(theirs[0]) == modes(ours[0])
    assert modes(theirs[1] / "files/md5") <= modes(ours[1])


def test_relative_certificates_are_found_from_the_scratch_project(project, monkeypatch):
    project.write(".dvc/config", "[core]\nremote = a\n['remote \"a\"']\nurl = s3://bucket\nssl_verify = keys/ca.pem")
    dvc, seen = Dvc.search(project.root), []

    def run_dvc(scratch, *_, **variables):
        seen.append(dvc_config.Config(scratch / ".dvc")["remote"]["a"]["ssl_verify"])
        seen.append(variables["AWS_CA_BUNDLE"])

    monkeypatch.setattr(network, "run_dvc", run_dvc)
    monkeypatch.setattr(network, "_require_answer", lambda _: None)
    with pytest.raises(StoreError, match=r"keys/ca\.pem, which is not there"):
        network.fetch(dvc, dvc.remote, ["0" * 32])
    certificate = project.write("keys/ca.pem", "")
    monkeypatch.chdir(certificate.parent)
    monkeypatch.setenv("AWS_CA_BUNDLE", "ca.pem")
    network.fetch(dvc, dvc.remote, ["0" * 32])
    assert seen == [str(certificate)] * 2


@pytest.mark.slow
def test_a_new_project_does_not_take_a_default_remote_that_only_this_user_has(tmp_path, monkeypatch):
    box = Sandbox(tmp_path / "project")
    box.root.mkdir()
    box.write("../user/config", "[core]\nremote = mine\n['remote \"mine\"']\nurl = ../mine")
    monkeypatch.setenv("DVC_GLOBAL_CONFIG_DIR", str(tmp_path / "user"))
    box.git("init")
    assert box.gm("init", "--json").expect(0).json["remote"] == ".dvc/store"

"""Projects where people keep them, and files as their editors and their git leave them."""

import codecs
import os
import shutil
import sys
from dataclasses import dataclass
from unittest import mock

import pytest
from forks import launch
from sandbox import Sandbox

from gm.store.git import top_level

OWNED = "def test_head(golden):\n    golden.run(gm.seeded(nn.Linear(8, 4)), gm.randn(16, 8))"
POINTER = "goldens/net/baseline.safetensors.dvc"
SAVES = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "bom-crlf": lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"),
}


def folder(path):
    path.mkdir(parents=True)
    return Sandbox(path)


def repository(path):
    box = folder(path)
    box.git("init")
    box.git("symbolic-ref", "HEAD", "refs/heads/main")
    return box


def set_up(box, *arguments):
    done = box.gm("init", *arguments, "--json").expect(0).json
    (box.root / done["example"]).unlink()
    return done


def resave(box, name, save):
    (box.root / name).write_bytes(SAVES[save]((box.root / name).read_bytes()))


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def actions(box):
    """What `gm log` lists, newest first."""
    steps = box.gm("log", "net", "--json").expect(0).json["commits"]
    return [(step["subject"], golden["action"]) for step in steps for golden in step["goldens"]]


def record_two_revisions(box):
    box.net()
    box.gm("regenerate").expect(0)
    box.commit("First")
    box.net(activation="Tanh()")
    assert box.gm("verify", "net", "--json").expect(1).result["cause"] == "model"
    box.gm("regenerate", "net", "-m", "Tanh, naïvely").expect(0)
    box.commit("Second")


def record_a_test(box):
    box.cases(OWNED, "tests/test_head.py")
    box.write(".gitignore", "__pycache__/\n")
    assert "1 written" in box.pytest("--gm-regenerate").expect(0).out


def use_the_history(box):
    """Every command that reads goldens or git, after `record_two_revisions`."""
    assert {result["status"] for result in box.gm("verify", "--json").expect(0).results} == {"pass"}
    assert "net" in box.gm("status", "--check").expect(0).out
    assert box.gm("regenerate", "net", "--json").expect(0).result["status"] == "unchanged"
    assert box.is_clean()
    assert actions(box) == [("Second", "supersede"), ("First", "add")]
    assert "net" not in box.gm("diff").expect(0).out
    assert "Tanh, naïvely" in box.gm("diff", "HEAD~1").expect(0).out

    restored = box.gm("restore", "net", "--rev", "HEAD~1", "--json").expect(0).json
    assert (restored["restored"], restored["kept_aside"]) == (["goldens/net/baseline.safetensors"], [])
    box.gm("verify", "net", "--no-diagnose").expect(1)
    box.net()
    box.gm("verify", "net").expect(0)


@pytest.mark.parametrize("save", SAVES)
def test_settings_as_windows_saves_them(recorded, save):
    recorded.write("pyproject.toml", '[tool.gm]\ncases = "models/*.py"\n\n[tool.gm.lanes.old]\ncuda = 11.6\n')
    (recorded.root / "models").mkdir()
    (recorded.root / "goldens/net.py").rename(recorded.root / "models/net.py")
    for name in ("pyproject.toml", "models/net.py", ".dvc/config", ".dvc/.gitignore", "goldens/.gitignore"):
        resave(recorded, name, save)
    recorded.commit("Save on Windows")

    clone = recorded.clone()
    assert clone.gm("init", "--json").expect(0).json["remote"] == ".dvc/store"
    assert Sandbox(clone.root / "models").gm("verify", "--json").expect(0).result["status"] == "pass"
    assert list(clone.gm("status", "--check", "--json").expect(0).json["cases"][0]["lanes"]) == ["old"]
    assert clone.is_clean()


@pytest.mark.parametrize("save", SAVES)
def test_a_pointer_that_an_editor_saved_is_the_same_golden(recorded, save):
    resave(recorded, POINTER, save)
    assert recorded.gm("verify", "--json").expect(0).result["match"] == "exact"
    assert recorded.gm("regenerate", "--json").expect(0).result["status"] == "unchanged"
    assert actions(recorded) == [("Record net", "add")]
    assert "net" not in recorded.gm("diff").expect(0).out

    recorded.commit("Save on Windows")
    clone = recorded.clone()
    clone.gm("verify").expect(0)
    assert actions(clone) == [("Record net", "add")]


@pytest.mark.parametrize(
    "theirs", [b"*.log\r\n*.tmp", "# r\xe9sultats\n*.log\n".encode("cp1252")], ids=["crlf", "ansi"]
)
def test_init_adds_to_ignore_rules_as_they_are_written(project, theirs):
    rules = project.root / "goldens/.gitignore"
    rules.write_bytes(theirs)
    project.gm("init").expect(0)
    assert rules.read_bytes().startswith(theirs)
    assert rules.read_bytes().count(b"\r\n") == (rules.read_bytes().count(b"\n") if b"\r" in theirs else 0)
    names = ["goldens/a.log", "goldens/net/baseline.safetensors"]
    assert project.git("check-ignore", *names).split() == names


def test_a_hook_of_a_linked_worktree_sees_the_same_project(recorded):
    linked = Sandbox(recorded.root.parent / "linked")
    recorded.git("worktree", "add", "--quiet", linked.root)
    own = linked.git("rev-parse", "--absolute-git-dir").strip()
    with mock.patch.dict(os.environ, GIT_DIR=own):
        assert top_level(linked.root / "goldens") == linked.root.resolve()
        linked.gm("status", "--check").expect(0)


def test_checking_a_form_leaves_the_tree_clean(project):
    project.net(options='forms=gm.Form("same", lambda model, _: model)')
    project.record()
    project.commit("Record")
    assert len(project.gm("verify", "--json").expect(0).results) == 2
    assert project.is_clean()


def test_a_misspelt_setting_gets_a_suggestion(recorded):
    recorded.write("pyproject.toml", "[tool.gm]\nmax_git_mb = 20\n")
    assert "Did you mean 'max-git-mb'" in recorded.gm("verify").expect(2).err


@pytest.mark.slow
@pytest.mark.parametrize("attributes", ["", "* text\n"], ids=["autocrlf", "all-text"])
def test_git_that_converts_line_ends(project, tmp_path, monkeypatch, attributes):
    settings = tmp_path / ".gitconfig"
    settings.write_text("[core]\nautocrlf = true\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))
    monkeypatch.setenv("HOME", str(tmp_path))  # before git 2.32
    project.write(".gitattributes", attributes)
    record_two_revisions(project)

    clone = project.clone()
    for name in (POINTER, ".dvc/config", ".dvc/.gitattributes", "goldens/.gitignore"):
        assert b"\r\n" in (clone.root / name).read_bytes()
    stored = [sorted(contents(box.root / ".dvc/store").values()) for box in (project, clone)]
    assert stored[0] == stored[1] and any(b"\n" in data for data in stored[0])
    clone.dvc("pull").expect(0)
    clone.gm("init").expect(0)
    use_the_history(clone)


def test_paths_with_spaces_and_other_scripts(tmp_path):
    box = repository(tmp_path / "My Modèles (模型)")
    remote = tmp_path / "shared drive" / "données #1, 'new'"
    assert set_up(box, "--remote", remote)["remote"] == str(remote)
    record_a_test(box)
    record_two_revisions(box)
    box.gm("push").expect(0)
    assert len(contents(remote)) == 3
    clone = box.clone("another copy, ü")
    clone.dvc("pull").expect(0)
    use_the_history(clone)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode in names")
def test_a_path_that_is_not_utf8(recorded):
    moved = Sandbox(recorded.root.rename(recorded.root.with_name(os.fsdecode(b"mod\xe8les"))))
    (moved.root / os.fsdecode(b"r\xe9sum\xe9.txt")).touch()
    moved.commit("Add a file from an old archive")
    moved.gm("verify").expect(0)
    moved.gm("status", "--check").expect(0)
    assert actions(moved) == [("Record net", "add")]


def test_a_project_in_a_subfolder_of_its_repository(tmp_path):
    top = repository(tmp_path / "monorepo")
    box = folder(top.root / "ml/my vision")
    set_up(box)
    assert not (top.root / ".dvc").exists()
    record_a_test(box)
    record_two_revisions(box)

    clone = top.clone()
    assert "gm: 1 passed, on" in clone.pytest("ml/my vision/tests").expect(0).out
    assert "gm init" in clone.gm("verify").expect(2).err
    inner = Sandbox(clone.root / "ml/my vision")
    assert actions(Sandbox(inner.root / "tests")) == actions(inner)
    use_the_history(inner)


def test_two_projects_share_the_dvc_of_their_repository(tmp_path):
    top = repository(tmp_path / "monorepo")
    top.dvc("init").expect(0)
    vision, speech = folder(top.root / "vision"), folder(top.root / "speech")
    for box in (speech, vision):
        set_up(box)
        assert not (box.root / ".dvc").exists()
    speech.net(seed=1)
    speech.gm("regenerate").expect(0)
    top.commit("Record speech")
    record_two_revisions(vision)

    clone = top.clone()
    use_the_history(Sandbox(clone.root / "vision"))
    assert actions(Sandbox(clone.root / "speech")) == [("Record speech", "add")]
    Sandbox(clone.root / "speech").gm("verify").expect(0)


def test_a_git_worktree(tmp_path):
    main = repository(tmp_path / "main")
    main.commit("Start")
    main.git("worktree", "add", "-b", "goldens", str(tmp_path / "work"))
    box = Sandbox(tmp_path / "work")
    set_up(box)
    record_a_test(box)
    record_two_revisions(box)
    assert [path.name for path in main.root.iterdir()] == [".git"]

    main.git("merge", "goldens")
    main.git("worktree", "add", "--detach", str(main.root / "nested"))
    use_the_history(Sandbox(main.root / "nested"))
    assert not (main.root / ".dvc/cache").exists()


@pytest.mark.parametrize("links", ["copy", "symlink"])
@pytest.mark.extras
def test_an_existing_dvc_project_is_left_intact(tmp_path, links):
    box, remote, cache = repository(tmp_path / "project"), tmp_path / "their remote", tmp_path / "their cache"
    box.dvc("init").expect(0)
    box.write(
        ".dvc/config",
        f"""\
        # Ask before changing this.
        [core]
            remote = Datasets
        [cache]
            dir = ../../their cache
            type = {links}
        ['remote "Datasets"']
            url = {remote}
        """,
    )
    box.write("data/train.csv", "x,y\n1,2\n")
    box.dvc("add", "data/train.csv").expect(0)
    box.dvc("push").expect(0)
    box.commit("Track the data")
    tracked = {box.root / name: (box.root / name).read_bytes() for name in box.git("ls-files").splitlines()}
    del tracked[box.root / ".dvc/.gitignore"]
    theirs = tracked | contents(box.root / "data") | contents(remote) | contents(cache)

    assert set_up(box)["remote"] == str(remote)
    record_two_revisions(box)
    assert "gm push" in box.gm("status", "--check").expect(1).out
    box.gm("push").expect(0)
    assert len(contents(remote)) == len(contents(cache)) == 3
    assert not (box.root / ".dvc/store").exists() and not (box.root / ".dvc/cache").exists()
    assert box.dvc("status", "--json").expect(0).json == {}

    shutil.rmtree(box.root / "goldens")
    box.git("checkout", "goldens")
    box.dvc("checkout").expect(0)
    assert (box.root / POINTER).with_suffix("").is_symlink() == (links == "symlink")
    use_the_history(box)
    assert {path: path.read_bytes() for path in theirs} == theirs


@pytest.mark.parametrize("save", ["crlf", "bom-crlf"])
def test_a_new_remote_changes_one_line_of_dvcs_settings(project, save):
    theirs = (
        "# Ask first.\n[core]\n    autostage = true\n    remote = {}\n['remote \"data\"']\n    url = /mnt/données\n"
    )
    config = project.write(".dvc/config", theirs.format("data"))
    resave(project, ".dvc/config", save)
    before = config.read_bytes()
    assert "Unsupported URL" in project.gm("init", "--remote", "s4://bucket").expect(2).err
    assert "cannot hold" in project.gm("init", "--remote", "two\nlines").expect(2).err
    assert config.read_bytes() == before

    project.gm("init", "--remote", "s3://bucket/modèles").expect(0)
    ours = "['remote \"goldens\"']\n    url = s3://bucket/modèles\n"
    assert config.read_bytes() == SAVES["crlf"]((theirs.format("goldens") + ours).encode())
    assert project.dvc("config", "remote.goldens.url").expect(0).out.strip() == "s3://bucket/modèles"


def test_a_folder_without_git(tmp_path):
    box = folder(tmp_path / "plain")
    set_up(box)
    box.net()
    record_a_test(box)
    box.gm("regenerate", "net").expect(0)
    assert len(box.gm("verify", "--json").expect(0).results) == 2
    box.net(activation="Tanh()")
    box.gm("verify", "net").expect(1)
    box.gm("accept", "-m", "Tanh").expect(0)
    box.gm("status", "--check").expect(0)
    for command in (["log", "net"], ["diff"], ["restore", "net", "--rev", "HEAD"]):
        assert "kept by git" in box.gm(*command).expect(2).err

    box.git("init")
    box.commit("Start to use git")
    assert box.clone().gm("verify", "net", "--json").expect(0).result["match"] == "exact"


def test_an_export_without_git(recorded):
    export = recorded.clone()
    shutil.rmtree(export.root / ".git")
    export.gm("verify").expect(0)
    export.gm("status", "--check").expect(0)
    export.net(activation="Tanh()")
    assert export.gm("regenerate", "-m", "Tanh", "--json").expect(0).result["status"] == "written"


def test_a_repository_that_git_refuses_to_read(recorded, monkeypatch):
    """As in a container that mounts another user's checkout. The variable is git's own switch for testing that."""
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    if recorded.run("git", "status").code == 0:
        pytest.skip("this git does not check who owns a repository")
    recorded.gm("verify").expect(0)
    assert "safe.directory" in recorded.gm("log", "net").expect(2).err

    shutil.rmtree(recorded.root / ".dvc")
    assert "safe.directory" in recorded.gm("init").expect(2).err
    assert not (recorded.root / ".dvc").exists()


POWERLESS = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []


@dataclass
class ReadOnly(Sandbox):
    """Its commands run in a process that file permissions bind, even if it is root's."""

    servers: str

    def run(self, *command, **variables):
        forked = launch.as_fork([str(word) for word in command], self.servers)
        return super().run(*POWERLESS, *forked, **variables, **{launch.SERVERS: self.servers})

    def gm(self, *arguments, **variables):
        return self.gm_process(*arguments, **variables)


@pytest.fixture(scope="module")
def powerless_servers():
    if os.name != "posix" or (POWERLESS and not shutil.which("setpriv")):
        pytest.skip("needs POSIX permissions, and for root also setpriv")
    with launch.servers(*POWERLESS) as folder:
        yield folder


@pytest.fixture
def read_only(powerless_servers):
    """Make a checkout read-only, and afterwards see that nothing in it has changed."""
    frozen = {}

    def freeze(box):
        frozen[box.root] = contents(box.root)
        box.run("chmod", "-R", "a-w", ".").expect(0)
        box = ReadOnly(box.root, powerless_servers)
        if box.run("true").code or box.run("test", "-w", ".").code == 0:
            pytest.skip("this process cannot give up its right to write")
        return box

    yield freeze
    for root, before in frozen.items():
        Sandbox(root).run("chmod", "-R", "u+w", ".").expect(0)
        assert contents(root) == before


@pytest.mark.extras
def test_a_read_only_clone_can_be_checked_and_read(project, read_only):
    record_a_test(project)
    record_two_revisions(project)
    box = read_only(project.clone())
    assert [result["status"] for result in box.gm("verify", "--json").expect(0).results] == ["pass"] * 2
    box.gm("status", "--check").expect(0)
    assert actions(box) == [("Second", "supersede"), ("First", "add")]
    assert "Tanh, naïvely" in box.gm("diff", "HEAD~1").expect(0).out
    assert "cannot be written" in box.gm("restore", "net", "--rev", "HEAD~1").expect(2).err


@pytest.mark.extras
def test_a_read_only_clone_can_be_checked_by_workers(recorded, read_only):
    recorded.net("other")
    recorded.gm("regenerate").expect(0)
    recorded.commit("Record another")
    done = read_only(recorded.clone()).gm("verify", "--jobs", "2", "--json").expect(0)
    assert [result["status"] for result in done.results] == ["pass"] * 2


@pytest.mark.extras
def test_a_failure_in_a_read_only_clone_leaves_its_candidate_elsewhere(recorded, read_only, tmp_path):
    recorded.net(activation="Tanh()")
    recorded.commit("Change the model")
    box, elsewhere = read_only(recorded.clone()), tmp_path / "build output/candidates"

    failed = box.gm("verify", "--json").expect(1).result
    assert (failed["status"], failed["cause"]) == ("fail", "model")
    assert "GM_PENDING_DIR" in " ".join(failed["warnings"])

    failed = box.gm("verify", "--json", GM_PENDING_DIR=str(elsewhere)).expect(1).result
    assert failed["candidates"] == [str(path) for path in elsewhere.iterdir()]
    recorded.gm("accept", "--from", elsewhere, "-m", "Tanh").expect(0)
    recorded.gm("verify").expect(0)


@pytest.mark.extras
def test_recording_in_a_read_only_clone_stops_at_candidates(project, read_only, tmp_path):
    project.net()
    project.cases(OWNED, "tests/test_head.py")
    project.commit("Add a case and a test")
    box, elsewhere = read_only(project.clone()), tmp_path / "candidates"

    assert "GM_PENDING_DIR" in box.gm("regenerate").expect(1).text
    assert "read-only" in box.gm("regenerate", GM_PENDING_DIR=str(elsewhere)).expect(0).text
    assert "read-only" in box.pytest("--gm-regenerate", GM_PENDING_DIR=str(elsewhere)).expect(0).out
    accepted = project.gm("accept", "--from", elsewhere, "--json").expect(0)
    assert [result["status"] for result in accepted.results] == ["written"] * 2

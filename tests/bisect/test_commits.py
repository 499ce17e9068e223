"""`gm bisect` over real commits."""

import hashlib
import shutil
import subprocess
import sys

import pytest
from sandbox import Sandbox

from gm.bisect import commits

pytestmark = pytest.mark.slow
CASE = """
from collections import OrderedDict
from scaling import Scale

@gm.case()
def net():
    return gm.seeded(nn.Sequential(OrderedDict(first=nn.Linear(8, 8), scale=Scale()))).eval(), gm.randn(4, 8)
"""
SCALE = "import torch\n\nclass Scale(torch.nn.Module):\n    def forward(self, x):\n        return x * {}\n"


@pytest.fixture(autouse=True)
def _forks(request, monkeypatch):
    """A Python with gm's import hook cannot be a fork, and only an editable install needs that hook."""
    if not request.node.get_closest_marker("fresh_processes"):
        monkeypatch.setattr(commits, "import_variables", lambda *_: {})


@pytest.fixture
def start(project):
    """The good commit."""
    project.cases(CASE)
    return recorded_with(project, "scaling.py")


def recorded_with(box, module):
    box.write(module, SCALE.format(2))
    sys.modules.pop("scaling", None)
    box.record()
    return commit(box, "Record net")


def commit(box, subject, factor=None):
    if factor:
        box.write("scaling.py", SCALE.format(factor))
    box.commit(subject)
    return box.git("rev-parse", "HEAD").strip()


def everything_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.md5(path.read_bytes()).digest() for path in files}


@pytest.mark.extras
def test_among_50_commits_it_names_the_one_with_its_cause_and_module(project, start):
    broken = {12: "(", 25: "__import__('os').abort()", 26: "(", 44: "("}
    ids = {n: commit(project, f"Step {n}", broken.get(n, 2 if n < 33 else 3)) for n in range(1, 46)}
    project.git("rm", "-rq", "goldens/net")
    ids |= {n: commit(project, f"Step {n}") for n in range(46, 51)}
    project.write("scaling.py", SCALE.format(2))
    project.write("goldens/.pending/kept.safetensors", "a candidate")
    for hook in ("post-checkout", "post-index-change", "reference-transaction"):
        project.write(f".git/hooks/{hook}", f"#!/bin/sh\ntouch {project.root}/hooked\n").chmod(0o755)
    before = everything_in(project.root)

    done = project.gm("bisect", "net", "--good", start, "--json").expect(0)
    assert (done.json["first_bad"], done.json["last_good"]) == (ids[33], ids[32])
    assert (done.result["status"], done.result["cause"], done.result["where"]) == ("fail", "model", "scale")
    assert ids[25] in done.json["skipped"] and "SIGABRT" in done.json["reasons"][ids[25]]
    assert done.json["runs"] - len(done.json["skipped"]) <= 6 + 3  # log2(50), both ends and the diagnosis
    assert "about 7 runs left" in done.err and "uncommitted" in done.err
    assert everything_in(project.root) == before


@pytest.mark.extras
def test_skips_leave_several_suspects_and_none_is_blamed(project, start):
    broken, bad = commit(project, "Break the import", "("), commit(project, "Mend it", 3)
    done = project.gm("bisect", "net", "--good", start).expect(1)
    assert "first bad:" not in done.out and "one of these 2" in done.out
    assert f"{broken[:10]} (Break the import): SyntaxError" in done.out and f"{bad[:10]} (Mend it): fails" in done.out


def test_the_golden_stays_that_of_good_through_a_rename_and_a_regeneration(project, start):
    project.gm("mv", "net", "new").expect(0)
    project.cases(CASE.replace("def net", "def new"))
    renamed = commit(project, "Rename")
    project.write("scaling.py", SCALE.format(3))
    sys.modules.pop("scaling")
    project.record(decision=("-m", "larger"))
    shutil.rmtree(project.root / ".dvc/cache")
    for old in project.git("ls-files", ".dvc/store/files").split():  # so that only git's history has the pinned data
        (project.root / old).unlink()
    changed = commit(project, "Scale more")
    found = project.gm("bisect", "new", "--good", start, "--json").expect(0).json
    assert (found["first_bad"], found["last_good"], found["skipped"]) == (changed, renamed, [])
    assert "newer golden of new (larger)" in found["warnings"][0]


@pytest.mark.parametrize("starts_good", [True, False])
def test_a_branch_from_before_good_is_searched_only_if_its_start_passes(project, starts_good):
    project.cases(CASE)
    if starts_good:
        recorded_with(project, "scaling.py")
    fork = commit(project, "Fork", 2 if starts_good else 5)
    good = commit(project, "Go on") if starts_good else recorded_with(project, "scaling.py")
    project.git("checkout", "-qb", "side", fork)
    commit(project, "Innocent")
    project.cases(CASE.replace("gm.randn(4, 8)", "gm.randn(4, 8) + 1"))
    guilty = commit(project, "Guilty")
    project.git("checkout", "-q", "main")
    project.git("merge", "-q", "--no-edit", "side")
    merge = project.git("rev-parse", "HEAD").strip()
    found = project.gm("bisect", "net", "--good", good, "--json").expect(0).json
    assert found["first_bad"] == (guilty if starts_good else merge)
    assert starts_good or f"--good {fork[:10]} --bad {guilty[:10]}" in found["warnings"][0]


def test_a_test_in_a_subfolder_gets_each_commits_submodule_and_dvc_input_and_the_ignored_files(project):
    library = Sandbox(project.root.parent / "library")
    library.write("factor.txt", "1")
    library.git("init", "-q")
    library.commit("One")
    project.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", str(library.root), "library")
    inner, vendored = Sandbox(project.root / "inner"), Sandbox(project.root / "library")
    inner.write("pyproject.toml", "[tool.gm]")
    inner.write("goldens/.gitignore", (project.root / "goldens/.gitignore").read_text())
    inner.write(".gitignore", "*.txt")
    inner.write("ignored.txt", "1")
    body = "sum(float(open(name).read()) for name in ('../library/factor.txt', 'tracked.txt', 'ignored.txt'))"
    inner.cases(f"def test_sum(golden):\n    golden.check(gm.randn(8) * {body})", "test_sum.py")

    def track(text):
        md5 = hashlib.md5(text.encode()).hexdigest()
        project.write(f".dvc/cache/files/md5/{md5[:2]}/{md5[2:]}", text)
        inner.write("tracked.txt", text)
        inner.write("tracked.txt.dvc", f"outs:\n- md5: {md5}\n  hash: md5\n  path: tracked.txt\n")

    track("1")
    inner.pytest("--gm-regenerate").expect(0)
    good = commit(project, "Record")
    track("2")
    guilty = commit(project, "Other data")
    vendored.write("factor.txt", "5")
    vendored.commit("Five")
    commit(project, "Newer library")
    done = inner.gm("bisect", "test_sum.py::test_sum", "--good", good, "--json").expect(0)
    assert (done.json["first_bad"], done.result["test"]) == (guilty, "test_sum.py::test_sum")


@pytest.mark.fresh_processes
@pytest.mark.extras
def test_the_commits_code_runs_and_not_the_checkouts(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project.root / "python"), prepend=":")
    monkeypatch.syspath_prepend(project.root / "python")
    project.cases(CASE)
    good = recorded_with(project, "python/scaling.py")
    project.write("python/scaling.py", SCALE.format(3))
    bad = commit(project, "Scale more")
    assert project.gm("bisect", "net", "--good", good, "--json").expect(0).json["first_bad"] == bad


@pytest.mark.extras
def test_ends_that_are_not_what_they_are_called_are_errors(project, start):
    harmless, bad, broken = commit(project, "Harmless"), commit(project, "Bad", 3), commit(project, "Broken", "(")
    for arguments, said in [
        (["net", "--good", start, "--bad", harmless], "--bad is not bad"),
        (["net", "--good", bad], "--good is not good"),
        (["net", "--good", start, "--bad", broken], "SyntaxError"),
        (["net", "--good", bad, "--bad", start], "must come after"),
        (["net", "--good", f"{start}^"], f"Its first one came with {start[:10]}"),
        (["nett", "--good", start], "Did you mean 'net'?"),
        (["net", "--good", "nowhere"], "git knows no commit"),
        (["net", "--good", "1.0", "--package", "torch"], "give --bad too"),
    ]:
        assert said in project.gm("bisect", *arguments, "--json").expect(2).json["error"]


def test_an_interruption_leaves_nothing_and_what_a_kill_left_is_removed(project, start, scratch, monkeypatch):
    commit(project, "Bad", 3)
    (scratch / "killed/tree").mkdir(parents=True)
    before = everything_in(project.root)
    monkeypatch.setattr(
        commits, "probe", lambda *_, **__: subprocess.run(["sh", "-c", "kill -TERM $PPID; exec sleep 5"])
    )
    project.gm("bisect", "net", "--good", start).expect(130)
    assert everything_in(project.root) == before


@pytest.mark.extras
def test_a_lane_on_this_machine_is_used_and_one_behind_a_launcher_is_refused(project, start):
    bad = commit(project, "Scale more in one lane", "(3 if __import__('os').getenv('LARGER') else 2)")
    project.write("pyproject.toml", '[tool.gm.lanes]\nlarger = {env = {LARGER = "1"}}\nboxed = {launcher = "env"}')
    done = project.gm("bisect", "net", "--good", start, "--lane", "larger", "--json").expect(0)
    assert (done.json["first_bad"], done.result["lane"]) == (bad, "larger")
    assert "does not see the scratch" in project.gm("bisect", "net", "--good", start, "--lane", "boxed").expect(2).err

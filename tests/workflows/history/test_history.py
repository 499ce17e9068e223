"""Goldens over time: merges, log, diff and restore."""

import shutil
import signal
import sys

import pytest
from sandbox import Sandbox, another_torch

# Dies for real at the nth change to a file's name.
KILLED = """
import os, signal, sys
from gm.cli import main

left = int(os.environ["STEPS"])

def count(event, arguments):
    global left
    if event in ("os.rename", "os.remove") and "goldens" in str(arguments[0]) and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count)
main()
"""


def record_under(box, torch):
    with another_torch(torch):
        box.gm("regenerate").expect(0)
    box.commit(f"Record under torch {torch}")


def supersede(box, activation):
    box.net(activation=activation)
    box.gm("regenerate", "net", "-m", f"Use {activation}").expect(0)
    box.commit(f"Switch to {activation}")


def pointers(box):
    return {path.name: path.read_bytes() for path in (box.root / "goldens/net").glob("*.dvc")}


@pytest.fixture
def storied(recorded):
    """HEAD~3 has ReLU, HEAD~2 a second key, HEAD~1 GELU, and HEAD a third key."""
    record_under(recorded, "2.0.0")
    supersede(recorded, "GELU()")
    record_under(recorded, "2.1.0")
    return recorded


def test_branches_that_add_different_keys_merge(recorded):
    recorded.git("branch", "other")
    record_under(recorded, "2.0.0")
    recorded.git("checkout", "--quiet", "other")
    record_under(recorded, "2.1.0")
    recorded.git("merge", "--quiet", "--no-edit", "main")
    for torch in ("2.0.0", "2.1.0"):
        with another_torch(torch):
            recorded.gm("verify", "--exact").expect(0)
    recorded.gm("status", "--check").expect(0)
    assert len(recorded.gm("log", "net", "--json").json["commits"]) == 3


def test_branches_that_both_supersede_conflict_and_other_cases_still_run(recorded):
    recorded.net("bystander")
    recorded.gm("regenerate").expect(0)
    recorded.commit("Add another case")
    recorded.git("branch", "other")
    supersede(recorded, "GELU()")
    recorded.git("checkout", "--quiet", "other")
    supersede(recorded, "Tanh()")
    assert "CONFLICT (content): Merge conflict in goldens/net/baseline" in recorded.run("git", "merge", "main").out
    recorded.net(activation="GELU()")

    results = {result["case"]: result for result in recorded.gm("verify", "--json").expect(1).results}
    assert results["bystander"]["status"] == "pass" and "merge conflict markers" in results["net"]["message"]
    for command in ("status", "diff"):
        assert "merge conflict markers" in recorded.gm(command).expect(1).out
    assert "unreadable" in recorded.gm("log", "net").expect(0).out

    recorded.gm("restore", "net", "--rev", "main").expect(0)
    recorded.gm("verify", "--exact").expect(0)


def test_reverting_a_supersede_brings_the_old_goldens_back(recorded):
    record_under(recorded, "2.0.0")
    supersede(recorded, "GELU()")
    recorded.git("revert", "--no-edit", "HEAD")
    for box in (recorded, recorded.clone()):
        box.gm("verify", "--exact").expect(0)
        with another_torch("2.0.0"):
            box.gm("verify", "--exact").expect(0)
    # The revert also deleted the GELU golden from .dvc/store, and git still has it.
    assert "new vs old" in recorded.clone("another").gm("diff", "HEAD~1").expect(0).out


def test_log(storied):
    storied.net(activation="Tanh()")
    storied.gm("regenerate", "-m", "one\ntwo \x1b[2J").expect(0)
    commits = storied.gm("log", "n*", "--json").expect(0).json["commits"]
    assert [step["goldens"][0]["action"] for step in commits] == ["supersede", "add", "supersede", "add", "add"]
    assert commits[0]["commit"] is None and commits[1]["commit"] == storied.git("rev-parse", "HEAD").strip()
    shown = storied.gm("log", "net").out
    assert "reason: Use GELU()" in shown and "reason: one\\ntwo \\x1b[2J" in shown
    assert "Did you mean 'net'" in storied.gm("log", "nett").expect(2).err
    err = storied.run(sys.executable, "-X", "importtime", "-m", "gm", "log", "net").expect(0).err
    assert not {line.rpartition("|")[2].strip() for line in err.splitlines()} & {"torch", "dvc", "numpy"}


def test_diff_and_restore_in_a_fresh_clone(storied):
    clone = storied.clone()
    (case,) = clone.gm("diff", "HEAD~3", "--json").expect(0).json["cases"]
    baseline, *added = case["changes"]
    assert (baseline["action"], baseline["reason"]) == ("replace", "Use GELU()")
    assert baseline["new_to_old"]["outputs"][0]["ratio"] > 100
    assert [change["action"] for change in added] == ["add", "add"]
    assert "left stale (unused until recorded again): cpu-" in clone.gm("diff", "HEAD~2..HEAD~1").out
    assert "| `Use GELU()` |" in clone.gm("diff", "HEAD~2", "HEAD~1", "--markdown").out
    assert "removed" in clone.gm("diff", "HEAD", "HEAD~1").out
    assert "No golden differs" in clone.gm("diff", "HEAD...HEAD~1").out
    assert clone.is_clean()

    done = clone.gm("restore", "net", "--rev", "HEAD~2", "--json").expect(0).json
    assert (len(done["restored"]), len(done["removed"]), done["kept_aside"]) == (1, 1, [])
    assert clone.git("diff", "HEAD~2", "--", "goldens/net") == ""
    clone.net()
    with another_torch("2.0.0"):
        clone.gm("verify", "--exact").expect(0)


def test_diff_marks_a_golden_that_was_added_and_left_stale(storied):
    assert "left stale (unused until recorded again): cpu-" in storied.gm("diff", "HEAD~3", "HEAD").expect(0).out
    assert "left stale" not in storied.gm("diff", "HEAD~1", "HEAD").expect(0).out


def test_diff_of_two_keys(project):
    project.net(options='precisions=("fp32", "bf16")')
    project.gm("regenerate").expect(0)
    (case,) = project.gm("diff", "--case", "net", "--key", "bf16", "--json").expect(0).json["cases"]
    assert 0 < case["changes"][0]["new_to_old"]["outputs"][0]["ratio"] < 1
    assert "agrees" in project.gm("diff", "--case", "net", "--key", "cpu,bf16", "--key", "baseline").expect(0).out
    assert "fits 2 goldens" in project.gm("diff", "--case", "net", "--key", "cpu").expect(2).err
    assert "one case" in project.gm("diff", "--key", "bf16").expect(2).err


def test_mistakes_are_named(storied):
    assert "--case net" in storied.gm("diff", "net").expect(2).err
    assert "no commit 'HEAD~30'" in storied.gm("restore", "net", "--rev", "HEAD~30").expect(2).err
    assert "No golden is recorded for 'net' at HEAD~4" in storied.gm("restore", "net", "--rev", "HEAD~4").expect(2).err
    storied.git("clone", "--quiet", "--depth=1", storied.root.as_uri(), "../shallow")
    assert "--unshallow" in Sandbox(storied.root.parent / "shallow").gm("diff", "HEAD~1").expect(2).err
    shutil.rmtree(storied.root / ".git")
    assert "no repository" in storied.gm("log", "net").expect(2).err


def test_restore_keeps_what_was_never_committed_and_brings_back_a_deleted_case(recorded):
    recorded.net(activation="GELU()")
    recorded.gm("regenerate", "-m", "Not committed").expect(0)
    (kept,) = recorded.gm("restore", "net", "--rev", "HEAD", "--json").expect(0).json["kept_aside"]
    assert "Not committed" in (recorded.root / kept).read_text()
    shutil.rmtree(recorded.root / "goldens/net")
    recorded.net()
    recorded.commit("Lose the goldens")
    assert recorded.gm("log", "net", "--json").json["commits"][0]["goldens"][0]["action"] == "remove"
    recorded.gm("restore", "net", "--rev", "HEAD~1").expect(0)
    recorded.gm("verify").expect(0)


def test_restore_changes_nothing_without_all_the_data(project, tmp_path):
    project.gm("init", "--remote", tmp_path / "empty").expect(0)
    project.net()
    project.gm("regenerate").expect(0)
    record_under(project, "2.0.0")
    supersede(project, "GELU()")
    clone = project.clone()
    assert "no whole copy" in clone.gm("restore", "net", "--rev", "HEAD~1").expect(2).err
    assert clone.is_clean()


@pytest.mark.extras
def test_a_killed_restore_leaves_whole_pointers_and_the_next_commands_work(storied, tmp_path):
    with another_torch("2.0.0"):
        storied.gm("regenerate").expect(0)
    storied.commit("Refresh the second key")
    before, then = pointers(storied), storied.clone("then")
    then.git("checkout", "--quiet", "HEAD~3")
    for steps in range(20):
        box = Sandbox(shutil.copytree(storied.root, tmp_path / str(steps)))
        done = box.run(sys.executable, "-c", KILLED, "restore", "net", "--rev", "HEAD~3", STEPS=str(steps))
        assert all(text in (before[name], pointers(then).get(name)) for name, text in pointers(box).items())
        box.gm("status", "--check").expect(0)
        box.gm("pull").expect(0)
        box.gm("restore", "net", "--rev", "HEAD~3").expect(0)
        assert pointers(box) == pointers(then)
        if done.code != -signal.SIGKILL:
            break
    assert done.code == 0 and steps >= 6


def test_a_project_below_the_repositorys_root(tmp_path):
    Sandbox(tmp_path).git("init")
    box = Sandbox(tmp_path / "sub dir")
    box.net()
    box.gm("init").expect(0)
    box.gm("regenerate").expect(0)
    box.commit("Record")
    supersede(box, "GELU()")
    assert len(box.gm("log", "net", "--json").json["commits"]) == 2
    assert "revision 1-" in box.gm("diff", "HEAD~1").expect(0).out
    assert box.gm("restore", "net", "--rev", "HEAD~1", "--json").expect(0).json["restored"]


def test_diff_of_every_kind_of_output(project):
    text = """
        class Largest:
            def distance(self, actual, expected):
                return float((actual - expected).abs().max())

        @gm.case(compare={{"own": Largest(), "rows": gm.Unordered(), "large": gm.Sketch()}})
        def kinds():
            def forward(x):
                y = x * {scale}
                found = dict(boxes=y[:, :4].abs().cumsum(1), scores=y[:, 4].sigmoid(), labels=torch.arange(16))
                return dict(own=y, rows=y, large=y, found=found, word="{word}", cut=y[:{rows}])
            return forward, gm.randn(16, 8)
        """
    project.cases(text.format(scale=1.1, word="cat", rows=2))
    project.gm("regenerate").expect(0)
    project.commit("Record")
    project.cases(text.format(scale=1.7, word="dog", rows=3))
    project.gm("verify").expect(1)
    reviewed = project.gm("review", "--json").expect(0).json["cases"][0]["changes"][0]["new_to_old"]
    project.gm("accept", "-m", "Scale up").expect(0)
    gap = project.gm("diff", "--json").expect(0).json["cases"][0]["changes"][0]["new_to_old"]
    failed = {output["path"].partition(".")[0] for output in gap["outputs"] if output["ratio"] > 1}
    assert gap == reviewed and failed == {"rows", "large", "found", "word", "cut"}
    assert gap["unjudged"][0].startswith("own differs by up to")
    for form in ([], ["--markdown"]):
        assert "cut has shape [3, 8], expected [2, 8]" in project.gm("diff", *form).expect(0).out

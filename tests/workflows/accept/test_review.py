"""The CI flow: a red run leaves candidates, and someone elsewhere reviews and accepts them."""

import io
import os
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path
from unittest import mock

import msgspec
import pytest
from markdown_it import MarkdownIt
from sandbox import another_torch
from typer.testing import CliRunner

from gm.cli import app
from gm.store import artifacts
from gm.store.pending import CandidateFile, Pending
from gm.store.store import Store

LANES = """
[tool.gm.lanes.old]
python = "old/python"
torch = "2.0"

[tool.gm.lanes.ampere]
python = "gpu/python"
sm = "86"
"""


def artifact(box, name, kind="zip"):
    """Take the pending folder away, as a CI job uploads it."""
    pending, target = box.root / "goldens/.pending", box.root.parent / name
    made = shutil.copytree(pending, target) if kind == "folder" else shutil.make_archive(target, kind, pending)
    shutil.rmtree(pending)
    return made


def red_run(box, name, kind="zip", torch=None, activation="GELU()"):
    box.net(activation=activation)
    if torch is None:
        box.gm("verify").expect(1)
    else:
        with another_torch(torch):
            box.gm("verify").expect(1)
    return artifact(box, name, kind)


def statuses(done):
    return [result["status"] for result in done.results]


def at_terminal(box, *arguments):
    pexpect = pytest.importorskip("pexpect")
    command = ["-m", "gm", *map(str, arguments)]
    return pexpect.spawn(sys.executable, command, cwd=box.root, encoding="utf-8", timeout=120, dimensions=(50, 200))


def converse(child, *exchanges):
    for question, answer in exchanges:
        child.expect_exact(question)
        child.sendline(answer)
    printed = child.read()
    child.close()
    return printed


def test_red_run_artifact_review_accept_commit_green_run(recorded):
    laptop = recorded
    with another_torch("2.0.0"):
        laptop.gm("regenerate").expect(0)
    laptop.write("pyproject.toml", LANES)
    laptop.net(activation="GELU()")
    laptop.commit("Use GELU")
    ci = laptop.clone("ci")
    sources = ["--from", red_run(ci, "new"), "--from", red_run(ci, "old", "gztar", torch="2.0.0")]

    (case,) = laptop.gm("review", *sources, "--json").expect(0).json["cases"]
    assert (case["needs"], case["missing_lanes"], case["stale"], case["notes"]) == ("reason", ["ampere"], [], [])
    assert case["old_revision"].startswith("1-") and case["new_revision"].startswith("2-")
    old, baseline = sorted(case["changes"], key=lambda change: change["name"] == "baseline")
    assert (baseline["cause"], baseline["where"], baseline["action"]) == ("model", "act", "replace")
    assert old["new_to_old"]["outputs"][0]["ratio"] > 100
    assert old["new_to_baseline"]["outputs"][0]["ratio"] == old["old_to_baseline"]["outputs"][0]["ratio"] == 0
    assert "lanes still missing: ampere" in laptop.gm("review", *sources).expect(0).out
    assert laptop.is_clean() and not laptop.pending()

    assert statuses(laptop.gm("accept", *sources, "-m", "GELU trains better", "--json").expect(0)) == ["written"] * 2
    assert statuses(laptop.gm("accept", *sources, "-m", "again", "--json").expect(0)) == ["unchanged"] * 2
    laptop.commit("Accept")
    ci.git("pull", "--quiet")
    ci.gm("verify", "--exact").expect(0)
    with another_torch("2.0.0"):
        ci.gm("verify", "--exact").expect(0)
    assert ci.is_clean() and not ci.pending()


def test_review_names_what_a_new_revision_leaves_behind_and_limits_that_widen(recorded):
    with another_torch("2.0.0"):
        recorded.gm("regenerate").expect(0)
    recorded.write("pyproject.toml", LANES)
    recorded.net(activation="Softplus(beta=0.01)")
    recorded.gm("verify").expect(1)
    recorded.commit("Move on")
    shown = recorded.gm("review").expect(0).out
    assert "limit of output widens from" in shown and "lanes still missing: old, ampere" in shown
    assert "left stale (unused until recorded again): cpu-" in shown and "and HEAD is" in shown
    assert "and HEAD is" in recorded.gm("accept", "-m", "why").expect(0).out


def test_a_baseline_only_candidate_travels_with_its_case_and_is_shown_as_the_baseline(project):
    project.net(options='precisions=("bf16",)')
    project.gm("verify").expect(1)
    source = artifact(project, "lane")
    (case,) = project.gm("review", "--from", source, "--json").json["cases"]
    assert [change["name"] == "baseline" for change in case["changes"]] == [True, False]
    assert statuses(project.gm("accept", "net", "--from", source, "--json").expect(0)) == ["written"] * 2


@pytest.mark.extras
def test_the_prompt_after_accept_still_has_the_baseline(project):
    project.net(options='precisions=("bf16",)')
    project.gm("regenerate").expect(0)
    project.net(activation="Tanh()", options='precisions=("bf16",)')
    project.gm("verify").expect(1)
    child = at_terminal(project, "accept", "--from", artifact(project, "lane"))
    assert "2 written" in converse(child, ("Reason", "Use tanh"))
    project.gm("verify", "--exact").expect(0)
    assert not project.pending()


@pytest.fixture
def two_that_differ(recorded):
    """The first supersedes the baseline, and the second disagrees with both the old one and the new."""
    odd = red_run(recorded, "odd", torch="2.0.0", activation="Tanh()")
    return "--from", red_run(recorded, "new"), "--from", odd


@pytest.mark.slow
@pytest.mark.parametrize("again", [slice(0, 4), slice(2, 4), slice(0, 0)], ids=["both", "alone", "from pending"])
def test_a_candidate_held_after_its_baseline_was_written_can_still_be_accepted(recorded, two_that_differ, again):
    first = recorded.gm("accept", *two_that_differ, "-m", "GELU", "--json").expect(1)
    assert statuses(first) == ["written", "pending"]
    second = recorded.gm("accept", *two_that_differ[again], "-m", "old kernel", "--diverge", "--json").expect(0)
    assert statuses(second)[-1] == "written" and second.results[-1]["divergent"]
    assert not recorded.pending()


def test_the_review_at_a_terminal(recorded, two_that_differ):
    child = at_terminal(recorded, "review", *two_that_differ)
    child.expect_exact("new vs old")
    printed = converse(
        child,
        ("[a]ccept", "d"),
        ("odd.zip!net.", "a"),
        ("Reason", "GELU"),
        ("[d]iverge", "d"),
        ("Reason", "old kernel"),
    )
    assert "1 accepted, 0 rejected, 0 left" in printed and child.exitstatus == 0
    (case,) = recorded.gm("status", "--json").json["cases"]
    assert [(g["reason"], g["divergent"]) for g in case["goldens"]] == [("GELU", False), ("old kernel", True)]


@pytest.mark.extras
def test_skipping_and_rejecting_at_a_terminal(project):
    for name in "abc":
        project.net(name)
    project.gm("verify").expect(1)
    printed = converse(at_terminal(project, "review"), ("[a]ccept", ""), ("[a]ccept", "r"), ("[a]ccept", "q"))
    assert "0 accepted, 1 rejected, 2 left" in printed
    assert [path.name[0] for path in project.pending()] == ["a", "c"]


def test_an_accept_that_died_after_the_baseline_is_resumed(recorded, monkeypatch):
    sources = ["--from", red_run(recorded, "new"), red_run(recorded, "old", torch="2.0.0")]
    write = Store.write

    def dies(store, entry, data):
        if not entry.is_baseline:
            raise KeyboardInterrupt
        write(store, entry, data)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", dies)
        recorded.gm("accept", *sources, "-m", "GELU").expect(130)
    assert statuses(recorded.gm("accept", *sources, "-m", "GELU", "--json").expect(0)) == ["unchanged", "written"]


def test_a_stale_candidate_is_refused_by_name(recorded):
    late = red_run(recorded, "late", activation="Tanh()")
    recorded.gm("accept", "--from", red_run(recorded, "first"), "-m", "GELU").expect(0)
    recorded.commit("GELU")
    for command in (["review"], ["accept", "-m", "why", "--supersede"]):
        shown = recorded.gm(*command, "--from", late).expect(1).out
        assert "late.zip!net.cpu-" in shown and "is stale" in shown
    assert recorded.is_clean()


def test_conflicting_candidates_are_refused_by_name_and_equal_ones_are_one(recorded):
    one, same, other = (
        red_run(recorded, "one"),
        red_run(recorded, "same"),
        red_run(recorded, "other", activation="ELU()"),
    )
    done = recorded.gm("accept", "--from", one, "--from", other, "-m", "why", "--json").expect(1)
    assert [result["cause"] for result in done.results] == ["conflict"] * 2
    assert "one.zip!" in done.results[0]["message"] and "other.zip!" in done.results[0]["message"]
    assert statuses(recorded.gm("accept", "--from", one, "--from", same, "-m", "why", "--json")) == ["written"]


@pytest.mark.parametrize("damage", [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:100]])
def test_a_damaged_candidate_is_refused_by_name_and_the_others_are_taken(project, damage):
    project.net("bad"), project.net("good")
    project.gm("verify").expect(1)
    bad = project.pending()[0]
    bad.write_bytes(damage(bad.read_bytes()))
    source = artifact(project, "lane")
    project.gm("review", "good", "--from", source).expect(0)
    done = project.gm("accept", "--from", source, "--json").expect(1)
    assert statuses(done) == ["refused", "written"]
    assert f"lane.zip!{bad.name} is damaged" in done.results[0]["message"]


def test_archives_within_archives_within_a_folder(recorded, tmp_path):
    inner = red_run(recorded, "inner", "xztar")
    (tmp_path / "downloads").mkdir()
    with zipfile.ZipFile(tmp_path / "downloads/all.zip", "w") as archive:
        archive.write(inner, "lane/inner.tar.xz")
        archive.writestr("__MACOSX/._net.safetensors", "resource fork")
        archive.writestr("report.html", "<html>")
    done = recorded.gm("accept", "--from", tmp_path / "downloads", "-m", "why", "--json").expect(0)
    assert "all.zip!lane/inner.tar.xz!./net." in done.result["candidates"][0]


def test_names_in_an_archive_write_nowhere(recorded, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    names = ["../../up.safetensors", str(tmp_path / "absolute.safetensors"), "link/through.safetensors"]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive, tarfile.open(tmp_path / "a.tar", "w") as tar:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        tar.addfile(link)
        for name in names:
            archive.writestr(name, "x")
            member = tarfile.TarInfo(name)
            member.size = 1
            tar.addfile(member, io.BytesIO(b"x"))
    before = set(tmp_path.rglob("*"))
    done = recorded.gm("accept", "--from", tmp_path / "a.zip", "--from", tmp_path / "a.tar", "--json").expect(1)
    assert statuses(done) == ["refused"] * 6
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("cap", "value", "said"), [("MAX_BYTES", 2_000_000, "2 MB"), ("MAX_MEMBERS", 2, "2 files")])
@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_what_is_unpacked_is_capped(recorded, tmp_path, monkeypatch, cap, value, said, kind):
    monkeypatch.setattr(artifacts, cap, value)
    for name in "abc":
        recorded.write(f"goldens/.pending/{name}.safetensors", "0" * 1_000_000)
    assert f"over {said}" in recorded.gm("accept", "--from", artifact(recorded, "large", kind)).expect(2).err


def test_sources_that_cannot_be_read(recorded, tmp_path):
    assert "no file or folder" in recorded.gm("review", "--from", "nowhere").expect(2).err
    assert "not a candidate, a zip" in recorded.gm("review", "--from", "goldens/net.py").expect(2).err
    for kind in ("zip", "gztar"):
        cut = red_run(recorded, "cut", kind)
        os.truncate(cut, Path(cut).stat().st_size // 2)
        assert "ownload it again" in recorded.gm("accept", "--from", cut, "-m", "why").expect(2).err
    inner = tmp_path / "0.zip"
    inner.touch()
    for depth in range(1, 7):
        with zipfile.ZipFile(tmp_path / f"{depth}.zip", "w") as archive:
            archive.write(tmp_path / f"{depth - 1}.zip", "inner.zip")
    assert "an archive within" in recorded.gm("review", "--from", tmp_path / "6.zip").expect(2).err
    assert "no candidates" in recorded.gm("review").expect(0).out


def test_reject(project):
    project.net("a", options='precisions=("bf16",)'), project.net("b"), project.net("c")
    project.gm("verify").expect(1)
    project.write("goldens/.pending/junk.safetensors", "junk")
    assert len(project.gm("reject", "b", "--json").expect(0).json["rejected"]) == 1
    assert "no such candidates" in project.gm("reject", "b").expect(2).err
    assert len(project.gm("reject", project.pending()[0].name, "--json").json["rejected"]) == 2  # with its baseline
    project.gm("reject").expect(0)
    assert not project.pending()


def test_what_a_candidate_says_stays_text(recorded):
    recorded.net(activation="GELU()")
    recorded.gm("verify").expect(1)
    candidate = CandidateFile.open(recorded.pending()[0])
    where = "a|b` <img src=x> @everyone\n# big\x1b[2J[bold]"
    Pending(candidate.path.parent).add(candidate.load(), msgspec.structs.replace(candidate.provenance, where=where))
    assert "@everyone\\n# big\\x1b[2J[bold]" in recorded.gm("review").out
    page = MarkdownIt().enable("table").render(recorded.gm("review", "--markdown").out)
    assert "<code>model changed, in a|b` &lt;img src=x&gt; @everyone\\n# big\\x1b[2J[bold]</code>" in page
    assert page.count("<td>") == 6


def test_the_github_actions_recipe_passes_actionlint(project):
    if shutil.which("actionlint") is None:
        pytest.skip("needs actionlint")
    page = (Path(__file__).parents[3] / "docs/guides/ci.md").read_text(encoding="utf-8")
    project.write(".github/workflows/goldens.yml", page.partition("```yaml\n")[2].partition("```")[0])
    project.write(".github/workflows/ci.yml", (Path(__file__).parents[3] / ".github/workflows/ci.yml").read_text())
    project.run("actionlint").expect(0)


def test_a_candidate_from_another_branch_waits_for_consent(recorded):
    recorded.git("checkout", "-b", "theirs")
    recorded.commit("Another pull request")
    source = red_run(recorded, "theirs")
    recorded.git("checkout", "--force", "main")
    assert "not on this branch" in recorded.gm("review", "--from", source).expect(0).out
    refused = recorded.gm("accept", "--from", source, "-m", "GELU", "--json").expect(1).result
    assert refused["message"].endswith(f'gm accept --from {source} -m "why" --any-commit')
    assert recorded.is_clean()
    with mock.patch("gm.cli.candidates.is_interactive", return_value=True):
        for command, keys in ((["accept", "-m", "GELU"], "n\n"), (["review"], "a\nn\n"), (["review"], "a\ny\nGELU\n")):
            assert recorded.is_clean()
            with recorded.entered():
                shown = CliRunner().invoke(app, [*command, "--from", source], input=keys, catch_exceptions=False).output
            assert "which is not on this branch. Accept them?" in shown
    assert not recorded.is_clean()
    recorded.git("checkout", ".")
    assert statuses(recorded.gm("accept", "--from", source, "-m", "GELU", "--any-commit", "--json")) == ["written"]


@pytest.mark.parametrize("since", [("commit", "--allow-empty", "-m", "More"), ("commit", "--amend", "-m", "Other")])
def test_a_candidate_of_this_branch_needs_no_consent(recorded, since):
    """CI tests GitHub's merge of the branch, which the laptop does not have."""
    recorded.git("checkout", "-b", "mine")
    recorded.net(activation="GELU()")
    recorded.commit("Use GELU")
    ci = recorded.clone("ci")
    mine, main = ci.git("rev-parse", "HEAD", "origin/main").split()
    ci.git("checkout", "--detach", main)
    ci.git("merge", "--no-ff", mine, "-m", f"Merge {mine} into {main}")
    source = red_run(ci, "mine")
    recorded.git(*since)
    assert statuses(recorded.gm("accept", "--from", source, "-m", "GELU", "--json").expect(0)) == ["written"]


def test_review_gives_the_step_and_only_the_choice_that_is_open(recorded):
    recorded.net(activation="GELU()")
    recorded.gm("verify").expect(1)
    file = CandidateFile.open(*recorded.pending())
    made = msgspec.structs.replace(file.provenance, cause="backend", step=0, phase="update")
    Pending(file.path.parent).add(file.load(), made)
    shown = recorded.gm("review").expect(0).out
    assert "backend or kernel at fault, in step 0, update, act" in shown
    assert "needs: a reason, and --supersede" in shown
    with mock.patch("gm.cli.candidates.is_interactive", return_value=True), recorded.entered():
        asked = CliRunner().invoke(app, ["review"], input="a\ns\nwhy\n", catch_exceptions=False).output
    assert "[s]upersede" in asked and "[d]iverge" not in asked and "1 accepted" in asked


def test_an_abandoned_experiment_is_not_taken_for_the_artifact(recorded):
    ci = recorded.clone()
    ci.net(activation="GELU()")
    ci.gm("verify").expect(1)
    recorded.net(activation="SiLU()")
    recorded.gm("verify").expect(1)
    assert "uncommitted" not in recorded.gm("review").expect(0).out
    recorded.net()
    assert "uncommitted changes that are no longer here" in recorded.gm("review").expect(0).out
    assert "--any-commit" in recorded.gm("accept", "-m", "why").expect(1).out
    recorded.git("diff", "--exit-code")
    artifact = ci.root / "goldens/.pending"
    assert f"gm accept net --from {artifact} -m" in recorded.gm("accept", "--from", artifact).expect(1).out

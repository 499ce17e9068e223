"""`gm mv`, and how the history follows it."""

import shutil
from pathlib import Path
from unittest import mock

import msgspec
import pytest
from sandbox import Sandbox, another_torch

from gm.config import Project
from gm.errors import UsageError
from gm.fallback import select
from gm.schema import FORMAT, Entry, Meta
from gm.store.store import Store
from gm.workflows.history.renaming import Renaming, owner_of
from gm.workflows.orphans.abandoned import Abandoned

pytestmark = pytest.mark.extras
SHIPPED = Path(__file__).parents[3]
TESTS = """
import pytest

@pytest.mark.parametrize("size", [2, 3])
def test_sum(golden, size):
    golden.check(torch.ones(size))
    golden.check(torch.ones(size) * 2)
    golden.check(torch.ones(size) * 3, "last")

class TestNet:
    def test_run(self, golden):
        golden.run(gm.seeded(nn.Linear(4, 4)), gm.rand(2, 4))
"""


def store_of(box):
    return Store(Project.at(box.root))


def hashes(box):
    return {case: {e.name: e.meta.md5 for e in own} for case, own in store_of(box).scan()[0].items()}


def rename(box, old, new, **options):
    (box.root / f"goldens/{old}.py").unlink()
    box.net(new, **options)
    return box.gm("mv", old, new, "--json").expect(0).json["renamed"]


def logged(box, case):
    steps = box.gm("log", case, "--json").expect(0).json["commits"]
    return [(step["subject"], *sorted({f"{g['action']} {g['case']}" for g in step["goldens"]})) for step in steps]


def differing(box, *arguments):
    cases = box.gm("diff", *arguments, "--json").expect(0).json["cases"]
    return [(case["renamed_from"], case["case"], [change["action"] for change in case["changes"]]) for case in cases]


def test_a_shipped_case_keeps_its_gpu_goldens(project):
    shutil.copytree(SHIPPED / "goldens/lstm", project.root / "goldens/lstm", ignore=lambda *_: ["baseline.safetensors"])
    before = store_of(project).entries("lstm")
    for entry in before:
        store_of(project).dvc.git_store.write(entry.meta.md5, Store(Project.at(SHIPPED)).read_version(entry))
    assert any(entry.key.backend == "cuda" for entry in before)
    (moved,) = project.gm("mv", "lstm", "recurrent", "--json").expect(0).json["renamed"]
    store = store_of(project)
    after = store.entries("recurrent")
    assert len(moved["goldens"]) == len(after) == len(before)
    assert not (project.root / "goldens/lstm").exists()
    for entry in before:
        was, now = select(before, entry.key), select(after, entry.key)
        assert (now.match, now.entry.stamp) == (was.match, was.entry.stamp)
        assert store.read(now.entry).record.key == was.entry.key
    project.gm("status", "recurrent").expect(0)


def test_history_follows_chains_reuse_and_a_rename_back(recorded):
    box, first = recorded, hashes(recorded)["net"]
    box.net(seed=1)
    box.record(decision=("-m", "Seed 1"))
    box.commit("Change")
    rename(box, "net", "b", seed=1)
    assert box.gm("verify", "--exact", "--json").expect(0).result["case"] == "b"
    assert logged(box, "b") == [(None, "rename b"), ("Change", "supersede net"), ("Record net", "add net")]
    assert differing(box) == [("net", "b", [])]
    assert "b (renamed from net)" in box.gm("diff", "--markdown").expect(0).out

    box.net(seed=2)
    box.record("net")
    box.commit("Rename and reuse")
    rename(box, "b", "c", seed=3)
    box.record("c", decision=("-m", "Seed 3"))
    box.commit("Rename and change")
    assert logged(box, "c") == [
        ("Rename and change", "supersede c"),
        ("Rename and reuse", "rename b"),
        ("Change", "supersede net"),
        ("Record net", "add net"),
    ]
    assert logged(box, "b") == logged(box, "c")
    assert logged(box, "net") == [("Rename and reuse", "add net")]
    assert differing(box, "HEAD~3") == [("net", "c", ["replace"]), (None, "net", ["add"])]
    assert differing(box, "HEAD", "HEAD~3") == [("c", "net", ["replace"]), (None, "net", ["remove"])]
    assert differing(box, "HEAD~3", "HEAD~2", "--case", "c") == [(None, "net", ["replace"])]
    assert "is now c" in box.gm("restore", "net", "--rev", "HEAD~3").expect(2).err

    reused = hashes(box)["net"]
    box.gm("restore", "c", "--rev", "HEAD~3").expect(0)
    assert hashes(box) == {"c": first, "net": reused}
    rename(box, "net", "d", seed=2)
    rename(box, "c", "net")
    box.gm("verify", "--exact").expect(0)
    assert differing(box, "HEAD~3") == [(None, "d", ["add"])]
    box.commit("Back")
    assert [step[0] for step in logged(box, "d")] == ["Back", "Rename and reuse"]
    assert len(logged(box, "net")) == 5

    box.gm("init", "--remote", box.root.parent / "remote").expect(0)
    assert len(box.gm("push", "net", "--json").expect(0).json["earlier"]) >= 2


@pytest.mark.slow
def test_a_renamed_test_file_is_noticed_and_moved(project):
    project.cases(TESTS, "tests/test_a.py")
    project.pytest("--gm-regenerate").expect(0)
    project.commit("Record")
    before = hashes(project)
    (project.root / "tests/test_a.py").unlink()
    project.cases(TESTS, "checks/test_b.py")
    told = project.pytest().expect(1).out
    assert "gm mv 'tests/test_a.py::test_sum[3]' 'checks/test_b.py::test_sum[3]'" in told
    assert "gm mv tests/test_a.py::TestNet::test_run checks/test_b.py::TestNet::test_run" in told
    project.gm("mv", "./tests/", "checks").expect(0)
    assert len(project.gm("mv", "checks/test_a.py", "checks/test_b.py", "--json").expect(0).json["renamed"]) == 7
    assert hashes(project) == {case.replace("tests/test_a", "checks/test_b"): own for case, own in before.items()}
    assert [result["status"] for result in project.gm("verify", "--exact", "--json").expect(0).results] == ["pass"] * 7
    assert [step[0] for step in logged(project, "checks/test_b.py")] == [None, "Record"]
    assert project.pending() == []


@pytest.mark.parametrize(
    ("old", "new", "test", "check", "new_test", "new_check"),
    [
        ("t.py::a", "t.py::b", "t.py::a[x::y]", "[sub]::name#2", "t.py::b[x::y]", "[sub]::name#2"),
        ("t.py::a", "t.py::Test::a", "t.py::a", "::name", "t.py::Test::a", "::name"),
        ("t.py::Old", "u/t.py::New", "t.py::Old::a[1]", "", "u/t.py::New::a[1]", ""),
        ("t.py::a[1]", "t.py::a[one]", "t.py::a[1]", "#2", "t.py::a[one]", "#2"),
        ("t.py::a[1]", "t.py::a[one]", "t.py::a", "[1]", "t.py::a", "[one]"),
        ("t.py::a[1]", "t.py::b[one]", "t.py::a", "[1]", "t.py::b", "[one]"),
        ("t.py::a", "t.py::a::name", "t.py::a", "", "t.py::a", "::name"),
        ("t.py::a#2", "t.py::b[1]::name", "t.py::a", "#2", "t.py::b[1]", "::name"),
        ("t.py", "unit/", "t.py::a", "", "unit/t.py::a", ""),
        ("u", "u/v", "u/t.py::a", "", "u/v/t.py::a", ""),
        ("t.py::a::name", "net", "t.py::a", "::name", None, "net"),
        ("net", "t.py::Test::a::name", None, "net", "t.py::Test::a", "::name"),
        ("net-*", "model-*", None, "net-8", None, "model-8"),
    ],
)
def test_new_names_and_their_tests(tmp_path, old, new, test, check, new_test, new_check):
    renaming, case = Renaming.parse(old, new), (test or "") + check
    name = renaming.of(case)
    assert (name, owner_of(tmp_path, name, case, test)) == ((new_test or "") + new_check, new_test)
    assert renaming.of(name) is None


def test_names_that_stay_or_make_no_sense(tmp_path):
    assert [Renaming.parse("net", "b").of(case) for case in ("net2", "net-8", "net.8")] == [None] * 3
    assert Renaming.parse("t.py::a", "t.py::a::name").of("t.py::a::other") is None
    for old, new in (("a", "a"), ("a", " "), ("a*", "b")):
        with pytest.raises(UsageError):
            Renaming.parse(old, new)
    with pytest.raises(UsageError, match="names no test"):
        owner_of(tmp_path, "u::a", "t.py::a", "t.py::a")


def test_nothing_is_overwritten(recorded):
    rename(recorded, "net", "b")
    assert recorded.gm("mv", "net", "b", "--json").expect(0).json == {"renamed": []}
    recorded.net(seed=1)
    recorded.record("net")
    before = hashes(recorded)
    for old, new in (("net", "b"), ("b", "net")):
        assert f"{new} has goldens already" in recorded.gm("mv", old, new).expect(2).err
    assert "Did you mean 'net'" in recorded.gm("mv", "nett", "c").expect(2).err
    assert hashes(recorded) == before


def test_a_folder_that_was_moved_by_hand_and_a_key_from_a_merge(recorded):
    recorded.git("checkout", "-b", "key")
    with another_torch("2.1"):
        recorded.record()
    recorded.commit("Add a key")
    before = hashes(recorded)["net"]
    recorded.git("checkout", "main")
    recorded.git("mv", "goldens/net", "goldens/b")
    assert "gm mv" in recorded.gm("status").text
    rename(recorded, "net", "b")
    recorded.commit("Rename")
    recorded.git("-c", "merge.directoryRenames=true", "merge", "key")
    recorded.gm("mv", "net", "b").expect(0)
    assert hashes(recorded) == {"b": before}
    assert "Add a key" in [commit["subject"] for commit in recorded.gm("log", "b", "--json").expect(0).json["commits"]]


def test_candidates_move_with_their_case(recorded):
    recorded.net(seed=1)
    recorded.gm("verify").expect(1)
    shutil.copytree(recorded.root / "goldens/.pending", recorded.root.parent / "artifact")
    assert len(rename(recorded, "net", "b", seed=1)[0]["candidates"]) == 1
    late = recorded.gm("accept", "--from", recorded.root.parent / "artifact", "-m", "Late", "--json").expect(1)
    assert late.result["cause"] == "stale"
    assert recorded.gm("accept", "-m", "Seed", "--json").expect(0).result["case"] == "b"
    assert list(hashes(recorded)) == ["b"]
    recorded.gm("verify").expect(0)


def test_an_earlier_release_reads_the_pointer(recorded):
    from gm.store.pointer import _load

    rename(recorded, "net", "b")
    known = [(f.name, f.type, None) for f in msgspec.structs.fields(Meta) if f.name != "formerly"]
    meta = _load((recorded.root / "goldens/b/baseline.safetensors.dvc").read_bytes())["meta"]
    read = msgspec.convert(meta, msgspec.defstruct("Earlier", known))
    assert (read.case, read.format) == ("b", FORMAT)


@pytest.mark.slow
def test_a_kill_at_every_write(recorded, tmp_path):
    """A copy of the project just before a file changes is what a kill would leave then."""
    with another_torch("2.1"):
        recorded.record()
    recorded.net(seed=1)
    recorded.gm("verify").expect(1)
    before, arguments = hashes(recorded)["net"], ("mv", "net", "b")
    for folder in (".git", ".dvc/store", ".dvc/cache"):  # the working files are then the only copies
        shutil.rmtree(recorded.root / folder)

    left, waiting = [], [path.name.replace("net.", "b.") for path in recorded.pending()]

    def copying(change):
        def copy_first(path, *rest, **options):
            left.append(Sandbox(shutil.copytree(recorded.root, tmp_path / str(len(left)))))
            return change(path, *rest, **options)

        return copy_first

    with mock.patch.multiple(Path, **{name: copying(getattr(Path, name)) for name in ("replace", "unlink", "rmdir")}):
        recorded.gm(*arguments).expect(0)
    assert len(left) >= 12
    for box in left:
        assert before in hashes(box).values()
        box.gm(*arguments).expect(0)
        assert hashes(box) == {"b": before}
        assert all(map(store_of(box).is_local, store_of(box).entries("b")))
        assert [path.name for path in box.pending()] == waiting != []


def test_a_missing_check_names_the_orphan_that_it_passes(recorded):
    recorded.net("twin")
    assert recorded.gm("verify", "twin", "--json").expect(1).result["renamed_from"] is None
    (recorded.root / "goldens/net.py").unlink()
    recorded.net("other", activation="LeakyReLU(0.001)")
    assert recorded.gm("verify", "other", "--json").expect(1).result["renamed_from"] is None
    assert "gm mv net twin" in recorded.gm("verify", "twin").expect(1).out
    assert "gm mv OLD NEW" in recorded.gm("prune").expect(0).out
    (warning,) = [text for text in recorded.gm("regenerate", "twin", "--json").result["warnings"] if "gm mv" in text]
    assert "delete goldens/twin and run `gm mv net twin`" in warning


def test_many_missing_checks_read_few_goldens(project):
    import torch

    from gm.compare.outputs import split
    from gm.compare.rules import Rules
    from gm.environment.detect import CPU, detect_key
    from gm.measure.assemble import values_golden
    from gm.store.format import encode, md5_of
    from gm.store.summary import describe_outputs
    from gm.workflows.orphans.renamed import former_name

    store, key = store_of(project), detect_key(CPU, "fp32")
    results = {f"gone.py::test[{n}]": split(torch.full([3], 1 + n / 100), Rules()) for n in range(30)}
    for case, outputs in results.items():
        data = encode(golden := values_golden(key, outputs, ["vacuous"])[0])
        about = {"case": case, "test": case, "outputs": describe_outputs(golden), "md5": md5_of(data)}
        meta = Meta(format=2, key=key, revision="1-0", origin="values", **about)
        store.write(Entry("baseline", len(data), meta), data)
    store.read, store.scan = mock.Mock(wraps=store.read), mock.Mock(wraps=store.scan)
    assert [former_name(store, "new", key, outputs) for outputs in results.values()] == list(results)
    assert (store.read.call_count, store.scan.call_count) == (len(results), 1)


@pytest.mark.parametrize(
    ("source", "test", "is_gone"),
    [
        ("def test_b(): test_a()", "test_a[1]", True),
        ("class A:\n def test_a(self): ...", "test_a", True),
        ("class A(unittest.TestCase): ...\nclass B:\n def test_a(self): ...", "A::test_a", True),
        ("if gpu:\n def test_a(): ...", "test_a", False),
        ("class A(Base): ...", "A::test_a", False),
        ("from shared import *", "test_a", False),
        ("class A:\n @expand\n def test_a(self): ...", "A::test_a_0", False),
        ("def broken(", "test_a", False),
    ],
)
def test_a_test_is_gone_only_if_nothing_could_make_it(tmp_path, source, test, is_gone):
    (tmp_path / "t.py").write_text(source)
    assert Abandoned(Project.at(tmp_path)).is_gone(f"t.py::{test}") is is_gone


def test_the_search_for_a_former_name_loads_no_case_file_again(project):
    def declare(*names):
        project.cases(
            f"""
            with open("loads", "a") as file:
                file.write("x")
            for name in {names}:
                gm.case(name=name)(lambda: (torch.tanh, gm.randn(8, seed=0)))
            """
        )

    declare("old")
    project.record()
    declare("old", "new")
    results = project.gm("verify", "--no-diagnose", "--json").expect(1).results
    assert [each["status"] for each in results] == ["pass", "missing"]
    assert (project.root / "loads").read_text() == "xx"

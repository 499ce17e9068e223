"""Pruning takes only what it can see to be unused."""

import pytest
from sandbox import another_torch

TESTS = """
import pytest

def test_kept(golden):
    golden.check(gm.randn(4), name="one")
    {second}

@pytest.mark.parametrize("size", {sizes})
def test_sized(golden, size):
    golden.check(gm.randn(size))

{mark}
def {name}(golden):
    golden.check(gm.randn(5))
"""


def listed(box, *arguments):
    return sorted(
        (item["case"], item["kind"]) for item in box.gm("prune", "--json", *arguments).expect(0).json["goldens"]
    )


def write_tests(box, second='golden.check(gm.randn(4), name="two")', sizes=(3, 4), name="test_last", mark=""):
    box.cases(TESTS.format(second=second, sizes=sizes, name=name, mark=mark), "test_own.py")


def test_stale_and_orphaned_goldens_are_listed_first_and_can_be_restored(recorded):
    gone = recorded.net("gone")
    with another_torch("2.0.0"):
        recorded.gm("regenerate").expect(0)
    recorded.net(activation="GELU()")
    recorded.gm("regenerate", "net", "-m", "GELU").expect(0)
    gone.unlink()
    recorded.commit("Change")
    assert listed(recorded) == [("gone", "orphaned"), ("net", "stale")]
    assert listed(recorded, "net") == [("net", "stale")]
    assert "add --yes" in recorded.gm("prune").out and recorded.is_clean()
    recorded.gm("prune", "--yes").expect(0)
    assert not (recorded.root / "goldens/gone").exists() and listed(recorded) == []
    recorded.gm("verify", "--exact").expect(0)
    recorded.gm("restore", "*", "--rev", "HEAD").expect(0)
    assert recorded.is_clean()


def test_a_case_file_that_fails_to_import_orphans_nothing(recorded):
    recorded.write("goldens/net.py", "import not_installed_here")
    done = recorded.gm("prune", "--yes").expect(0)
    assert "goldens/net.py did not load" in done.out and "Nothing to prune" in done.out


def test_a_baseline_that_is_looked_up_or_only_runs_elsewhere_is_in_use(recorded):
    recorded.net(options='devices=("cuda",)')
    assert listed(recorded) == []
    (recorded.root / "goldens/net.py").unlink()
    user = recorded.write("use.py", "gm.lookup(\n    'net')")
    assert listed(recorded) == []
    user.unlink()
    assert listed(recorded) == [("net", "orphaned")]


def test_redundant_goldens_go_only_when_asked_and_never_a_divergent_one(recorded):
    with another_torch("2.0.0"):
        recorded.gm("regenerate").expect(0)
    recorded.net(activation="Tanh()")
    with another_torch("98.0.0"):
        recorded.gm("regenerate", "-m", "Another kernel", "--diverge").expect(0)
    recorded.net()
    with another_torch("99.0.0"):  # agrees with the baseline, but would fall back to the divergent one
        recorded.gm("regenerate", "-m", "Fixed upstream").expect(0)
    assert listed(recorded) == []
    (item,) = recorded.gm("prune", "--redundant", "--yes", "--json").json["goldens"]
    assert "torch2.0.0" in item["golden"] and item["why"] == "it passes against baseline"
    with another_torch("2.0.0"):
        assert recorded.gm("verify", "--json").expect(0).result["match"] == "fallback"


def test_a_precision_that_is_no_longer_declared(project):
    project.net(options='precisions=("fp32", "bf16")')
    project.gm("regenerate").expect(0)
    project.net()
    (item,) = project.gm("prune", "--json").json["goldens"]
    assert item["golden"].endswith("-bf16.safetensors")


@pytest.mark.extras
def test_goldens_that_tests_own(project):
    write_tests(project)
    project.pytest("--gm-regenerate").expect(0)

    write_tests(project, second="", sizes=(3,), name="test_renamed")
    cases = [case for case, _ in listed(project)]
    assert len(cases) == 3 and all(word in case for word, case in zip(("two", "test_last", "[4]"), cases, strict=True))

    project.write("pytest.ini", "[pytest]\naddopts = -k 'not sized'")
    write_tests(project, second="golden.check(gm.randn(7), name='new')", mark="@pytest.mark.skip")
    assert listed(project) == [] and not project.pending()

    project.write("test_own.py", "import pytest\npytest.importorskip('not_installed_here')")
    assert listed(project) == []
    (project.root / "test_own.py").unlink()
    assert len(listed(project)) == 5


def test_a_case_declared_under_a_condition_is_kept_but_a_dropped_grid_entry_is_not(project):
    text = "if {}:\n    @gm.case(params=dict(n={}))\n    def grid(n):\n        return nn.Linear(4, n), gm.rand(3, 4)"
    project.cases(text.format(True, [2, 3]))
    project.gm("regenerate").expect(0)
    project.cases(text.format(False, [2, 3]))
    assert listed(project) == []
    project.cases(text.format(True, [2]))
    assert listed(project) == [("grid-3", "orphaned")]


def test_a_misspelt_glob_orphans_nothing(recorded):
    recorded.write("pyproject.toml", '[tool.gm]\ncases = "golden/*.py"')
    assert "matches no file" in recorded.gm("prune", "--yes").expect(0).out
    assert (recorded.root / "goldens/net/baseline.safetensors.dvc").exists()

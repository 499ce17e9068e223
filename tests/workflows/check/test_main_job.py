"""Regenerate and verify, from `gm init` on."""

import sys

import pytest
import torch
from sandbox import Sandbox, another_torch


def statuses(done):
    return {(result["case"], result["precision"]): result["status"] for result in done.results}


@pytest.mark.fresh_processes
def test_new_repository_to_green_clone(tmp_path):
    box = Sandbox(tmp_path / "my project")
    box.root.mkdir()
    box.git("init")
    box.gm_process("init").expect(0)
    box.gm_process("regenerate").expect(0)
    assert "git add .dvc/store" in box.gm("status", "--check").expect(1).out
    box.commit("Record")
    box.gm("status", "--check").expect(0)
    assert "up to date" in box.dvc("status").expect(0).out

    clone = box.clone()
    assert statuses(clone.gm_process("verify", "--json").expect(0))["example", "fp32"] == "pass"
    assert "up to date" in clone.dvc("status").expect(0).out
    assert statuses(clone.gm("regenerate", "--json").expect(0))["example", "fp32"] == "unchanged"
    assert clone.is_clean()

    stock = box.clone("stock")
    stock.dvc("pull").expect(0)
    name = "goldens/example/baseline.safetensors"
    assert (stock.root / name).read_bytes() == (box.root / name).read_bytes()
    box.gm("init").expect(0)
    assert box.is_clean()


def test_a_changed_model_fails_then_supersedes_and_git_brings_the_old_golden_back(recorded):
    with another_torch("2.0.0"):
        recorded.gm("regenerate").expect(0)
    recorded.commit("A second environment")
    recorded.net(activation="GELU()")

    failed = recorded.gm("verify").expect(1).out
    assert (
        "model changed, in act" in failed and "x the allowed error" in failed and 'gm regenerate net -m "why"' in failed
    )
    assert recorded.gm("regenerate", "--json").expect(1).result["status"] == "pending"
    assert recorded.gm("regenerate", "-m", "Use GELU", "--json").expect(0).result["status"] == "written"
    recorded.gm("verify").expect(0)
    assert not recorded.pending()
    assert "fp32:stale" in recorded.gm("status").out
    with another_torch("2.0.0"):
        assert recorded.gm("verify", "--json").expect(0).result["match"] == "fallback"
    recorded.commit("Use GELU")

    recorded.git("checkout", "--quiet", "HEAD~1")
    assert recorded.gm("verify", "--json").expect(0).result["match"] == "exact"
    assert "stale" not in recorded.gm("status").out
    assert not (recorded.root / "goldens/.aside").exists()


def test_the_same_result_gives_the_same_bytes(project):
    project.net()
    project.commit("Add net")
    twin = project.clone()
    project.gm("regenerate", "-m", "one reason").expect(0)
    twin.gm_process("regenerate", "-m", "another").expect(0)
    name = "goldens/net/baseline.safetensors"
    assert (project.root / name).read_bytes() == (twin.root / name).read_bytes()


def test_a_missing_golden_fails_and_is_not_recorded(project):
    project.net()
    assert project.gm("verify", "--json").expect(1).result["status"] == "missing"
    assert not (project.root / "goldens/net").exists()
    assert project.gm("accept", "--json").expect(0).result["status"] == "written"
    project.gm("verify").expect(0)


def test_exact_turns_a_fallback_into_a_failure(recorded):
    with another_torch("9.0.0"):
        assert recorded.gm("verify", "--json").expect(0).result["match"] == "fallback"
        assert recorded.gm("regenerate", "--failing", "--json").expect(0).result["status"] == "unchanged"
        assert recorded.gm("verify", "--exact", "--json").expect(1).result["status"] == "fail"
        recorded.gm("accept").expect(0)
        recorded.gm("verify", "--exact").expect(0)


def test_a_candidate_is_withdrawn_when_its_check_passes_again(recorded):
    recorded.net(activation="Tanh()")
    recorded.gm("verify").expect(1)
    assert recorded.pending()
    recorded.net()
    recorded.gm("verify").expect(0)
    assert not recorded.pending()


@pytest.mark.parametrize("selector", [("--cuda", "9.2"), ("--sm", "2.0"), ("--torch", "0.4")])
def test_an_environment_that_is_not_here_writes_nothing(project, selector):
    project.net()
    before = set(project.root.rglob("*"))
    done = project.gm("regenerate", *selector).expect(2)
    assert f"torch {torch.__version__.partition('+')[0]}" in done.err
    assert set(project.root.rglob("*")) == before


def test_a_selector_that_this_process_fits_runs_here(recorded):
    recorded.gm("verify", "--torch", ".".join(torch.__version__.split(".")[:2])).expect(0)


def test_broken_cases_show_the_users_traceback_and_the_others_still_run(recorded):
    recorded.cases(
        """
        def helper():
            raise KeyError("no such layer")

        @gm.case
        def raises():
            helper()

        @gm.case
        def forward_raises():
            return nn.Linear(3, 3), torch.ones(4)

        @gm.case
        def exits():
            raise SystemExit(0)

        @gm.case
        def forgets_inputs():
            return nn.Linear(3, 3)
        """
    )
    recorded.write("goldens/syntax.py", "def broken(:")
    recorded.write("goldens/imports.py", "print('noise')\nimport no_such_module")
    results = {result["case"]: result for result in recorded.gm_process("verify", "--json").expect(1).results}
    assert results.pop("net")["status"] == "pass"
    assert [result["status"] for result in results.values()] == ["error"] * 6
    message = results["raises"]["message"]
    assert "in helper" in message and "no such layer" in message and "/gm/run/" not in message
    assert "SyntaxError" in results["goldens/syntax.py"]["message"]
    assert "line 2" in results["goldens/imports.py"]["message"]
    assert "(model, inputs)" in results["forgets_inputs"]["message"]


def test_checking_nothing_is_exit_2(project):
    assert "no cases" in project.gm("verify").expect(2).err
    project.net(options='precisions=("fp32", "tf32")')
    assert "Did you mean 'net'" in project.gm("verify", "nett", "--json").expect(2).json["error"]
    assert project.gm("verify", "--precision", "tf32", "--json").expect(2).result["status"] == "unsupported"
    assert "not a precision" in project.gm("verify", "--precision", "fp8").expect(2).err
    assert "not a device" in project.gm("verify", "--device", "tpu9").expect(2).err


def test_outside_a_project_says_to_init(tmp_path):
    (tmp_path / ".git").mkdir()
    assert "gm init" in Sandbox(tmp_path).gm("verify").expect(2).err


def test_a_precision_declared_later_gets_its_limit_within_the_revision(recorded):
    revision = recorded.gm("status", "--json").json["cases"][0]["revision"]
    recorded.net(options='precisions=("fp32", "bf16")')
    assert statuses(recorded.gm("verify", "--json").expect(1)) == {("net", "fp32"): "pass", ("net", "bf16"): "missing"}
    recorded.gm("regenerate", "--precision", "fp32").expect(0)
    assert [result["match"] for result in recorded.gm("verify", "--json").expect(0).results] == ["exact", "fallback"]
    assert recorded.gm("status", "--json").json["cases"][0]["revision"] == revision


def test_a_case_with_only_gpu_precisions_still_gets_its_baseline_on_a_cpu(project):
    project.net(options='precisions=("tf32",)')
    assert statuses(project.gm("regenerate", "--json").expect(0)) == {
        ("net", "fp32"): "written",
        ("net", "tf32"): "unsupported",
    }


def test_params_own_modules_and_another_folder(project):
    project.write("pyproject.toml", '[tool.gm]\ncases = ["checks/**/*.py"]')
    project.write("my_own_models/__init__.py", "import torch\ndef build(width): return torch.nn.Linear(4, width)")
    project.cases(
        """
        from my_own_models import build

        @gm.case(params={"width": [2, 3], "bias": [True]})
        def grid(width, bias):
            return build(width), {"input": torch.rand(5, 4)}

        @gm.case(name="Wide {width}", params=[{"width": 9}], libraries="PyYAML")
        def named(width):
            return build(width), (torch.rand(5, 4),)
        """,
        "checks/deep/linear.py",
    )
    results = project.gm("regenerate", "--json").expect(0).results
    assert [result["case"] for result in results] == ["grid-2-True", "grid-3-True", "Wide 9"]
    assert [list(result["key"].get("libraries", ())) for result in results] == [[], [], ["pyyaml"]]
    assert len(project.gm("verify", "grid-*", "--json").expect(0).results) == 2


def test_two_cases_with_one_name_are_an_error(recorded):
    recorded.cases("@gm.case\ndef net(): ...")
    assert "Two cases are named 'net'" in recorded.gm("verify").expect(1).out


def test_show_and_env(recorded):
    key = recorded.gm("env", "--json").json["key"]
    (shown,) = recorded.gm("show", "net", "--json").json["cases"]
    assert (shown["key"], shown["match"]) == (key, "exact")
    assert (
        "the baseline serves every environment"
        in recorded.gm("show", "net", "--cuda", "11.6", "--sm", "86", "--torch", "1.12").out
    )


@pytest.mark.parametrize("arguments", [["--help"], ["status"], ["show", "net", "--sm", "90"]])
def test_looking_imports_neither_torch_nor_dvc(recorded, arguments):
    err = recorded.run(sys.executable, "-X", "importtime", "-m", "gm", *arguments).expect(0).err
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert "typer" in imported and not imported & {"torch", "dvc", "numpy"}


def test_shell_completion_offers_cases(recorded):
    done = recorded.gm_process(_GM_COMPLETE="complete_bash", COMP_WORDS="gm verify n", COMP_CWORD="2")
    assert done.out.split() == ["net"]


def test_goldens_without_a_case_are_listed_as_not_run(recorded):
    recorded.net("other")
    recorded.record()
    (recorded.root / "goldens/other.py").unlink()
    assert "skipped   other: no case file declares it" in recorded.gm("verify", "--no-strict").expect(0).out
    assert "Did you mean 'net'" in recorded.gm("status", "nett", "--check").expect(2).err


def test_a_pointer_cannot_relabel_its_golden(recorded):
    pointer = recorded.root / "goldens/net/baseline.safetensors.dvc"
    pointer.write_text(pointer.read_text().replace("backend: cpu", "backend: mps"))
    assert "its pointer says mps" in recorded.gm("verify").expect(1).out

import io
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from sandbox import another_torch
from torch import nn

import gm
from gm.key import version_order
from gm.workflows.importing.unzipped import load_unzipped

loads_pickles = pytest.mark.skipif(
    version_order(torch.__version__) < version_order("2.6"), reason="gm loads torch.save files from torch 2.6"
)


def net_output(activation=nn.ReLU, dtype=torch.float32):
    """What `Sandbox.net` computes."""
    model = nn.Sequential()
    for name, layer in {"first": nn.Linear(8, 16), "act": activation(), "last": nn.Linear(16, 4)}.items():
        model.add_module(name, layer)
    with torch.autocast("cpu", enabled=dtype != torch.float32):
        return gm.seeded(model, seed=0)(INPUT).detach()


INPUT = torch.linspace(-2, 2, 256).view(32, 8)


def declare(project, **changes):
    path = project.net(**changes)
    path.write_text(path.read_text().replace("gm.randn(32, 8)", "torch.linspace(-2, 2, 256).view(32, 8)"))


def save(project, value, name="net.npy"):
    path = project.root / name
    path.parent.mkdir(exist_ok=True)
    np.save(path, np.asarray(value))
    return path


def returning(project, expression, options=""):
    project.cases(f"@gm.case({options})\ndef net():\n    return (lambda x: {expression}), torch.arange(1.0, 5)")


def goldens(project):
    (case,) = project.gm("status", "--json").json["cases"]
    return [(g["origin"], g["baseline"], g["stale"]) for g in case["goldens"]]


@pytest.fixture
def imported(project):
    declare(project)
    project.gm("import", "net", save(project, net_output())).expect(0)
    return project


def test_an_imported_baseline_passes_by_fallback_and_claims_no_environment(imported):
    result = imported.gm("verify", "--json").expect(0).result
    assert result["match"] == "fallback"
    assert result["golden_key"] == {"backend": "unknown", "arch": "unknown", "torch": "", "precision": "fp32"}
    assert "unknown" in imported.gm("status").out
    assert "unknown machine (imported)" in imported.gm("show", "net").out
    assert imported.pending() == []
    imported.commit("Import net")
    imported.gm("status", "--check").expect(0)
    imported.clone().gm("verify").expect(0)


def test_a_changed_model_fails_and_needs_a_choice(imported):
    declare(imported, activation="GELU()")
    result = imported.gm("verify", "--json").expect(1).result
    assert (result["status"], result["cause"]) == ("fail", "unknown")
    assert imported.gm("regenerate", "-m", "GELU", "--json").expect(1).result["needs"] == "choice"
    imported.gm("regenerate", "-m", "GELU", "--supersede").expect(0)
    assert goldens(imported) == [("run", True, False)]
    assert imported.gm("verify", "--json").expect(0).result["match"] == "exact"


def test_regenerate_adds_a_measured_golden_and_supersede_makes_it_the_baseline(imported):
    imported.gm("regenerate").expect(0)
    assert goldens(imported) == [("imported", True, False), ("run", False, False)]
    assert imported.gm("verify", "--json").expect(0).result["match"] == "exact"
    assert imported.gm("regenerate", "--json").expect(0).result["status"] == "unchanged"
    imported.gm("regenerate", "--supersede", "-m", "Measure").expect(0)
    assert goldens(imported)[0] == ("run", True, False)
    with another_torch("99.0"):
        result = imported.gm("verify", "--json").expect(0).result
    assert result["golden_key"]["backend"] == "cpu"


def test_the_same_file_again_changes_nothing(imported):
    imported.commit("Import net")
    assert imported.gm("import", "net", "net.npy", "--json").expect(0).result["status"] == "unchanged"
    assert imported.is_clean()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
def test_a_baseline_is_replaced_only_on_request_and_with_a_reason(project, activation):
    declare(project)
    project.gm("regenerate").expect(0)
    file = save(project, net_output(activation))
    project.commit("Record net")
    for flags in ([], ["--supersede"], ["-m", "why"]):
        assert '--supersede -m "why"' in project.gm("import", "net", file, *flags).expect(1).out
        assert project.is_clean() and not project.pending()
    project.gm("import", "net", file, "--supersede", "-m", "The reference").expect(0)
    assert goldens(project) == [("imported", True, False)]


def test_values_from_tf32_need_their_precision(project):
    declare(project, options="precisions=('fp32', 'bf16')")
    file = save(project, net_output() * 1.001)
    project.gm("import", "net", file).expect(0)
    project.gm("verify", "--precision", "fp32").expect(1)
    project.gm("import", "net", file, "--precision", "tf32", "--supersede", "-m", "From an A100").expect(0)
    assert [r["status"] for r in project.gm("verify", "--json").results] == ["missing", "pass"]
    project.gm("regenerate").expect(0)
    project.gm("verify", "--exact").expect(0)


def test_autocast_is_told_from_the_dtype(project):
    declare(project, options="precisions='bf16'")
    safetensors.torch.save_file({"y": net_output(dtype=torch.bfloat16)}, project.root / "y")
    assert project.gm("import", "net", "y", "--select", "y", "--json").expect(0).result["precision"] == "bf16"
    project.gm("verify").expect(0)


@loads_pickles
@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files_with_cuda_tensors_that_require_grad(project, monkeypatch, zipped):
    returning(project, "{'a': x * 2, 'b': [x.long(), 'text']}")
    x = torch.arange(1.0, 5, requires_grad=True)
    with monkeypatch.context() as patch:  # the device is only a tag in the file
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        value = {"a": x * 2, "b": [x.long(), "text"]}
        torch.save(value, project.root / "net.pkl", _use_new_zipfile_serialization=zipped)
    assert b"cuda:7" in (project.root / "net.pkl").read_bytes()
    project.gm("import", "net", "net.pkl").expect(0)
    project.gm("verify").expect(0)


def unzipped(value):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=False)
    return file.getvalue()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float64, torch.complex64])
def test_the_unzipped_format_gives_what_was_saved(dtype):
    x = INPUT.to(dtype)
    views = {"whole": x, "view": x[3:, 1::2].T, "empty": x.new_empty(0, 2), "more": (nn.Parameter(INPUT), [1, None])}
    loaded = load_unzipped(unzipped(OrderedDict(views)))
    torch.testing.assert_close(loaded, views, rtol=0, atol=0)


@loads_pickles
def test_the_unzipped_format_holds_no_objects_and_no_missing_bytes(project):
    (project.root / "model.pt").write_bytes(unzipped(nn.Linear(1, 1)))
    (project.root / "short.pt").write_bytes(unzipped(INPUT)[:-1])
    assert "holds a torch.nn.modules.linear.Linear" in project.gm("import", "net", "model.pt").expect(1).out
    assert "cannot be loaded" in project.gm("import", "net", "short.pt").expect(1).out


@pytest.mark.gpu
@loads_pickles
def test_a_file_from_a_real_gpu_is_read_onto_the_cpu(tmp_path):
    from gm.workflows.importing.readers import read_foreign

    torch.save(INPUT.cuda().requires_grad_(), tmp_path / "x.pt")
    assert torch.equal(read_foreign(tmp_path / "x.pt"), INPUT)


@loads_pickles
def test_a_pickled_object_is_refused_by_name(project):
    torch.save(nn.Linear(1, 1), project.root / "model.pt")
    (project.root / "plain.pkl").write_bytes(pickle.dumps({1, 2}))
    assert "holds a torch.nn.modules.linear.Linear" in project.gm("import", "net", "model.pt").expect(1).out
    assert "save its tensors" in project.gm("import", "net", "plain.pkl").expect(1).out


def test_an_old_torch_loads_no_pickle_but_other_formats(project, monkeypatch):
    torch.save(INPUT, project.root / "net.pt")
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu121")
    monkeypatch.setattr(torch, "load", lambda *a, **k: pytest.fail("loaded"))
    assert "under torch 2.6 or later" in project.gm("import", "net", "net.pt").expect(1).out
    project.gm("import", "net", save(project, INPUT)).expect(0)


def test_unnamed_arrays_are_a_tuple_or_a_lone_output(project):
    x = np.arange(1, 5, dtype=">f4")
    np.savez(project.root / "two.npz", x, x * x)
    np.savez_compressed(project.root / "one.npz", x)
    for file, expression in (("two.npz", "(x, x * x)"), ("one.npz", "x + 0")):
        returning(project, expression)
        project.gm("import", "net", file, "--supersede", "-m", "why").expect(0)
        project.gm("verify").expect(0)


def test_dotted_names_are_paths_so_detections_match_in_any_order(project):
    returning(project, "[{'boxes': x[:, None] + x, 'scores': x / 5, 'labels': x.long()}]")
    x = torch.arange(1.0, 5).flip(0)
    tensors = {"0.boxes": x[:, None] + x.flip(0), "0.scores": x / 5, "0.labels": x.long()}
    safetensors.torch.save_file(tensors, project.root / "net.safetensors")
    project.gm("import", "net", "net.safetensors").expect(0)
    project.gm("verify").expect(0)


def test_select_takes_one_part(project):
    returning(project, "x * 2")
    x = np.arange(1, 5, dtype="f4")
    np.savez(project.root / "both.npz", input=x, output=x * 2)
    assert "It holds input, output." in project.gm("import", "net", "both.npz", "--select", "y").expect(1).out
    project.gm("import", "net", "both.npz", "--select", "output").expect(0)
    project.gm("verify").expect(0)


@pytest.mark.parametrize(
    ("expression", "option", "stored"),
    [
        ("x + 0", "compare=gm.Unordered()", [4, 3, 2, 1]),
        ("x + 0", "tolerance={'atol': 0.1}", [1.05, 2, 3, 4]),
        ("(x - 1).log()", "allow='nonfinite'", [-np.inf, *np.log([1, 2, 3])]),
    ],
)
def test_the_options_of_the_case_apply(project, expression, option, stored):
    returning(project, expression, option)
    project.gm("import", "net", save(project, np.float32(stored))).expect(0)
    project.gm("verify").expect(0)


@pytest.mark.parametrize(("word", "values"), [("nonfinite", [1, np.nan]), ("vacuous", [0.0, 0.0])])
def test_a_bad_golden_is_refused_unless_allowed(project, word, values):
    result = project.gm("import", "net", save(project, values), "--json").expect(1).result
    assert (result["status"], result["cause"]) == ("refused", word)
    project.gm("import", "net", "net.npy", "--allow", word).expect(0)


def test_a_folder_goes_on_after_a_bad_file(project):
    declare(project)
    for name in ("test_net.npy", "test_nett.npy", "test_other.npy", "net.npy"):
        save(project, net_output(), f"old/{name}")
    project.write("old/test_n.npy", "text")
    results = project.gm("import", "n*", "old", "--pattern", "test_{case}.npy", "--json").expect(1).results
    assert [(r["case"], r["status"]) for r in results] == [("n", "error"), ("net", "written"), ("nett", "written")]
    assert "Did you mean 'net'?" in results[2]["warnings"][0]
    assert project.gm("import", "net", "old", "--json").expect(0).result["status"] == "unchanged"


def test_goldens_that_tests_own(project):
    test = """
        import pytest

        class TestIt:
            @pytest.mark.parametrize("n", [1, 2])
            def test_it(self, golden, n):
                golden.check(torch.arange(1.0, 5) * n, name="test_name")
    """
    project.cases(test, "tests/test_it.py")
    for n in (1, 2, 3):
        save(project, np.arange(1, 5, dtype="f4") * n, f"old/{n}.npy")
    results = project.gm("import", "tests/test_it.py::TestIt::test_it[{case}]::test_name", "old", "--json").results
    assert [r["status"] for r in results] == ["written", "written", "error"]
    assert results[0]["test"] == "tests/test_it.py::TestIt::test_it[1]"
    assert "no such test" in results[2]["message"]
    assert [r["match"] for r in project.gm("verify", "--json").expect(0).results] == ["fallback"] * 2
    project.pytest("--gm-regenerate", "--gm-supersede", "--gm-reason", "Recorded").expect(0)
    cases = project.gm("status", "--json").json["cases"]
    assert [[golden["origin"] for golden in case["goldens"]] for case in cases] == [["values"]] * 2


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "is not a torch.save"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"\x93NUMPY\x01", "cannot be loaded"),
        (b"PK\x03\x04", "cannot be loaded"),
        (b'\x10\0\0\0\0\0\0\0{"a', "cannot be loaded"),
    ],
)
def test_a_damaged_file_is_named(project, contents, words):
    (project.root / "bad").write_bytes(contents)
    message = project.gm("import", "net", "bad", "--json").expect(1).result["message"]
    assert message.startswith("bad ") and words in message


def test_what_cannot_become_a_baseline_says_why(imported):
    assert "written by gm" in imported.gm("import", "b", "goldens/net/baseline.safetensors").expect(1).out
    assert "cannot be loaded" in imported.gm("import", "b", save(imported, [{}], "objects.npy")).expect(1).out
    declare(imported, name="b", options="backward=True")
    assert "backward=True" in imported.gm("import", "b", "net.npy").expect(1).out
    imported.write("goldens/b.py", "1 / 0")
    assert "ZeroDivisionError" in imported.gm("import", "b", "net.npy").expect(1).out
    assert len(goldens(imported)) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["net", "absent.pt"], "does not exist"),
        (["*", "old/a.npy"], "One file is for one case"),
        (["a", "old/a.npy", "--pattern", "{case}"], "--pattern is for a folder"),
        (["*", "old", "--pattern", "*.npy"], "needs {case} once"),
        (["b", "old"], "No file in old"),
        (["*", "old"], "are both for a"),
        (["a", "old/a.npy", "--precision", "fp8"], "not a precision"),
        (["a", "old/a.npy", "--allow", "nan"], "`allow` takes"),
        (["tests/absent.py::test", "old/a.npy"], "no test file tests/absent.py"),
    ],
)
def test_wrong_arguments(project, arguments, words):
    save(project, INPUT, "old/a.npy")
    project.write("old/a.pt", "")
    assert words in project.gm("import", *arguments, "--json").expect(2).json["error"]


def test_an_import_shows_why_a_case_file_does_not_load(project):
    project.write("goldens/broken.py", "import no_such_module")
    np.save(project.root / "old.npy", np.ones(3, "float32"))
    message = project.gm("import", "net", "old.npy", "--json").expect(1).result["message"]
    assert message.endswith("\nModuleNotFoundError: No module named 'no_such_module'")

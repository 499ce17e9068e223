"""Files that a release wrote stay readable. tests/formats/N holds some of each format, and they are never rewritten."""

import shutil
from pathlib import Path

import pytest
import safetensors.numpy
import torch

import gm
from gm.store.format import decode, encode, hash_of
from gm.store.pending import CandidateFile
from gm.store.pointer import dump_pointer, parse_pointer

FORMATS = Path(__file__).parents[1] / "formats"
ONE, TWO = FORMATS / "1", FORMATS / "2"


@pytest.fixture
def released(project):
    shutil.copytree(ONE, project.root, dirs_exist_ok=True)
    return project


def test_format_1_still_checks_its_cases(released):
    released.gm("accept", "--from", "candidates").expect(0)
    results = released.gm("verify", "--precision", "fp32", "--json").expect(0).results
    assert [result["status"] for result in results] == ["pass"] * 6
    with released.entered():
        assert gm.lookup("imported").expected.tolist() == [[1, 2, 3], [4, 5, 6]]
        assert gm.lookup("nested").expected[7]["text"] == "é"


def test_fingerprints_and_traces_of_format_1_still_name_the_cause(released):
    source = released.root / "goldens/cases.py"
    source.write_text(source.read_text(encoding="utf-8").replace("nn.Tanh()", "nn.ELU()"), encoding="utf-8")
    result = released.gm("verify", "gradients", "--json").expect(1).result
    assert (result["cause"], result["where"]) == ("model", "1")


def test_format_1_says_where_it_is_blunt_until_regenerate_adds_the_reference(released):
    def at_bf16():
        return released.gm("verify", "precisions", "--precision", "bf16", "--deep", "--json").expect(0).result

    def revision():
        return released.gm("status", "precisions", "--json").expect(0).json["cases"][0]["revision"]

    before, old = revision(), at_bf16()
    assert old["checks"] == ["output"] and old["sees"] > 1e-3 and "`gm regenerate` adds it" in old["warnings"][0]
    released.record("precisions")
    new = at_bf16()
    assert new["checks"] == ["output", "reference", "operators"] and new["sees"] < 1e-4 and not new["warnings"]
    assert revision() == before
    again = released.gm("regenerate", "precisions", "--json").expect(0).results
    assert {result["status"] for result in again} <= {"unchanged", "unsupported"}


def test_regenerate_keeps_the_values_of_format_1(released):
    released.gm("accept", "--from", "candidates").expect(0)
    released.record("gradients", "nested", "comparators")
    for case in ("gradients", "nested", "comparators"):
        old, new = (
            decode((root / f"goldens/{case}/baseline.safetensors").read_bytes(), case) for root in (ONE, released.root)
        )
        assert (new.record.format, new.record.outputs) == (2, old.record.outputs) and new.reference
        gm.assert_close({name: new.tensors[name] for name in old.tensors}, old.tensors, rtol=0, atol=0)


def test_format_2_still_checks_its_cases_deeply(project):
    shutil.copytree(TWO, project.root, dirs_exist_ok=True)
    project.gm("accept", "--from", "candidates").expect(0)
    results = project.gm("verify", "--precision", "fp32", "--device", "cpu", "--deep", "--json").expect(0).results
    assert [(each["status"], each["checks"]) for each in results] == [
        ("pass", ["output", "reference", "operators"])
    ] * 7


def test_format_2_still_sees_a_small_change_and_places_it(project):
    shutil.copytree(TWO, project.root, dirs_exist_ok=True)
    source = project.root / "goldens/cases.py"
    text = source.read_text(encoding="utf-8").replace("momentum=0.9", "momentum=0.901")
    source.write_text(text, encoding="utf-8")
    result = project.gm("verify", "steps", "--precision", "fp32", "--json").expect(1).result
    assert (result["cause"], result["step"], result["phase"]) == ("model", 1, "update")
    source.write_text(text.replace("nn.Tanh()", "nn.Softsign()"), encoding="utf-8")
    result = project.gm("verify", "short_weights", "--json").expect(1).result
    assert (result["cause"], result["where"]) == ("model", "1")


@pytest.mark.parametrize(
    "path", sorted(FORMATS.glob("*/goldens/*/*.safetensors")), ids=lambda path: f"{path.parts[-4]}-{path.parent.name}"
)
def test_nothing_is_lost_on_the_way_back_to_bytes(path):
    data, text = path.read_bytes(), path.with_suffix(".safetensors.dvc").read_bytes().replace(b"\r\n", b"\n")
    assert encode(decode(data, path.name)) == data
    assert dump_pointer(parse_pointer(text, path.stem, path.name)) == text


def test_any_safetensors_reader_opens_a_golden():
    tensors = safetensors.numpy.load_file(ONE / "goldens/test_v.test_values-a7e9b817f3/baseline.safetensors")
    assert torch.equal(torch.from_numpy(tensors["out/output"]), gm.randn(4, 4))


def test_a_newer_format_says_to_upgrade(released):
    pointer, (candidate,) = (
        released.root / "goldens/nested/baseline.safetensors.dvc",
        released.root.glob("candidates/*"),
    )
    pointer.write_bytes(pointer.read_bytes().replace(b"format: 1", b"format: 3").replace(b"origin:", b"source:"))
    candidate.write_bytes(candidate.read_bytes().replace(rb"format\":1", rb"format\":3").replace(b"origin", b"source"))
    for command in (["verify", "nested"], ["regenerate", "nested", "-m", "why"], ["accept", "--from", candidate]):
        assert "has format 3, and this gm reads up to 2. Upgrade" in released.gm(*command).expect(1).out
    assert b"format: 3" in pointer.read_bytes()


@pytest.mark.parametrize("options", ["", "backward=True", "compare=gm.Sketch()"])
def test_a_candidate_states_the_hash_that_its_golden_will_have(project, options):
    project.net(options=options)
    project.gm("verify").expect(1)
    candidate = CandidateFile.open(*project.pending())
    assert hash_of(candidate.load()) == candidate.provenance.md5

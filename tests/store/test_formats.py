"""Files that a release wrote stay readable. tests/formats/N holds some of each format, and they are never rewritten."""

import shutil
from pathlib import Path
from typing import get_args

import msgspec
import pytest
import safetensors.numpy
import torch

import gm
from gm import schema
from gm.store.format import decode, decode_record, encode, hash_of
from gm.store.pending import CandidateFile
from gm.store.pointer import dump_pointer, parse_pointer

FORMATS = Path(__file__).parents[1] / "formats"
ONE, TWO, THREE = FORMATS / "1", FORMATS / "2", FORMATS / "3"
MORE = TWO / "more"
GOLDENS = sorted(FORMATS.glob("**/goldens/*/*.safetensors"))
CANDIDATES = sorted(FORMATS.glob("**/candidates/**/*.safetensors"))
NEEDS = {"float8": "float8_e4m3fn", "torch_draws": "compile"}  # by case: what an old torch lacks
COMPARATORS = ("elementwise", "masked", "pixels", "sketch", "choices", "detections", "unordered", "custom", "folded")
WITHOUT_REFERENCE = ("unportable", "torch_draws", "imported")


def skip_if_torch_lacks(case):
    if case in NEEDS and not hasattr(torch, NEEDS[case]):
        pytest.skip(f"needs torch.{NEEDS[case]}")


def id_of(path):
    return "-".join(part for part in path.relative_to(FORMATS).with_suffix("").parts if part != "goldens")


@pytest.fixture
def released(project):
    shutil.copytree(ONE, project.root, dirs_exist_ok=True)
    return project


@pytest.fixture
def more(project):
    shutil.copytree(MORE, project.root, dirs_exist_ok=True)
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
        assert (new.record.format, new.record.outputs) == (schema.FORMAT, old.record.outputs) and new.reference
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
    "case", sorted({path.parent.name for path in GOLDENS if MORE in path.parents and "test_" not in path.parent.name})
)
def test_each_kind_of_golden_of_format_2_passes_its_healthy_case(more, case):
    skip_if_torch_lacks(case)
    precisions = ("--precision", "fp32") if case == "refused" else ()
    results = more.gm("verify", case, *precisions, "--deep", "--json").expect(0).results
    assert results[0]["status"] == "pass" and {each["status"] for each in results} <= {"pass", "unsupported"}
    assert case in WITHOUT_REFERENCE or "reference" in results[0]["checks"]


def test_format_2_keeps_a_precision_refused(more):
    result = more.gm("verify", "refused", "--precision", "bf16", "--json").expect(1).result
    assert (result["status"], result["cause"]) == ("refused", "unstable")


def test_a_divergent_golden_of_format_2_holds_from_its_torch_on(more):
    assert more.gm("verify", "divergent", "--json").expect(0).result["divergent"] == (torch.__version__ >= "2.14.1")


def test_the_goldens_of_tests_of_format_2_pass(more):
    more.pytest("test_more.py").expect(0)


def test_a_tied_candidate_of_format_2_needs_no_reason(more):
    result = more.gm("accept", "--from", "candidates/tied", "--any-commit", "--json").expect(0).result
    assert (result["status"], result["divergent"]) == ("written", False)


def test_changed_candidates_of_format_2_supersede(more):
    more.gm("accept", "--from", "candidates/changed", "--any-commit", "--supersede", "-m", "More decay").expect(0)
    assert more.gm("verify", "adamw", "--precision", "fp32", "--json").expect(1).result["phase"] == "update"
    source = more.root / "goldens/cases.py"
    source.write_text(source.read_text(encoding="utf-8").replace("decay=0.1", "decay=0.2"), encoding="utf-8")
    more.gm("verify", "adamw").expect(0)


@pytest.fixture
def unfaithful(project):
    skip_if_torch_lacks("float8")
    shutil.copytree(TWO / "unfaithful", project.root, dirs_exist_ok=True)
    return project


@pytest.mark.slow
def test_a_reference_of_format_2_that_never_was_the_function_says_so(unfaithful):
    for case in ("fake_fp8", "float_bits", "short_branch"):
        done = unfaithful.gm("verify", case).expect(1)
        assert "inconclusive" in done.out and "never was the model's function" in " ".join(done.out.split())
        assert f"gm regenerate {case} -m" in done.out
        unfaithful.record(case, decision=("--supersede", "-m", "A reference with twins"))
        assert unfaithful.gm("verify", case, "--json").expect(0).result["sees"] < 1e-4


@pytest.mark.slow
def test_such_a_reference_passes_no_model_that_has_become_that_other_function(unfaithful):
    source = unfaithful.root / "goldens/cases.py"
    source.write_text(source.read_text(encoding="utf-8").replace(".to(torch.float8_e4m3fn)", ""), encoding="utf-8")
    assert unfaithful.gm("verify", "fake_fp8", "--json").expect(1).result["cause"] == "inconclusive"


@pytest.mark.slow
def test_regenerate_adds_the_reference_that_format_2_could_not_make(unfaithful):
    assert (
        "`gm regenerate` adds it" in unfaithful.gm("verify", "asserts_dtype", "--json").expect(0).result["warnings"][0]
    )
    unfaithful.record("asserts_dtype")
    assert unfaithful.gm("verify", "asserts_dtype", "--json").expect(0).result["sees"] < 1e-4
    unfaithful.gm("verify", "closure").expect(0)


@pytest.mark.slow
def test_format_3_still_checks_its_cases(project):
    if torch.__version__ < (2, 2):
        pytest.skip("its CPU kernels sum in 16 bits")
    shutil.copytree(THREE, project.root, dirs_exist_ok=True)
    project.gm("accept", "--from", "candidates", "--any-commit").expect(0)
    results = project.gm("verify", "--deep", "--json").expect(0).results
    assert {(each["status"], len(each["checks"])) for each in results} == {("pass", 3)} and len(results) == 13
    (shallow,) = project.gm("verify", "picks", "--json").expect(0).results
    assert shallow["checks"] == ["output"]


def test_regenerate_puts_whole_scores_in_place_of_the_winners(project):
    shutil.copytree(THREE, project.root, dirs_exist_ok=True)
    assert project.gm("verify", "tokens", "--json").expect(0).result["sees"] is None
    project.record("tokens")
    assert project.gm("verify", "tokens", "--json").expect(0).result["sees"] < 1e-4


def structs_in(value):
    if isinstance(value, msgspec.Struct):
        yield value
        value = msgspec.structs.astuple(value)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ():
        yield from structs_in(item)


def struct_types_in(kind, found):
    """Follows the types of a struct's fields, also where no fixture has a value for one."""
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct) and kind not in found:
        found.add(kind)
        for field in msgspec.structs.fields(kind):
            struct_types_in(field.type, found)
    for argument in get_args(kind):
        struct_types_in(argument, found)
    return found


@pytest.fixture(scope="module")
def stored():
    """Every value in the records and pointers from format 2 on."""
    goldens, candidates = ([path for path in paths if ONE not in path.parents] for paths in (GOLDENS, CANDIDATES))
    records = [decode_record(path.read_bytes(), path.name) for path in (*goldens, *candidates)]
    pointers = [
        parse_pointer(path.with_suffix(".safetensors.dvc").read_bytes(), path.stem, path.name) for path in goldens
    ]
    return list(structs_in((*records, *pointers)))


def test_each_field_of_the_schema_is_set_in_a_fixture(stored):
    kinds = struct_types_in(tuple[schema.Record, schema.Entry], set())
    fields = {kind: msgspec.structs.fields(kind) for kind in kinds}
    unset = {
        f"{kind.__name__}.{field.name}" for kind in kinds - {schema.Site} for field in fields[kind]
    }  # it is in no file
    for value in stored:
        for field in fields[type(value)]:
            default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
            if getattr(value, field.name) != default:
                unset.discard(f"{type(value).__name__}.{field.name}")
    assert {schema.RelativeError, schema.Stamp, schema.Former} <= kinds and unset == {
        "OutputRecord.weight"
    }  # nor is that


@pytest.mark.parametrize(
    ("kind", "field", "words"),
    [
        (schema.Record, "origin", get_args(schema.Origin)),
        (schema.Record, "draws", get_args(schema.Draws)),
        (schema.Node, "kind", get_args(schema.NodeKind)),
        (schema.Column, "kind", get_args(schema.ColumnKind)),
        (schema.Limit, "source", ("measured", "default")),
        (schema.ComparatorSpec, "kind", COMPARATORS),
    ],
)
def test_each_word_of_the_schema_is_in_a_fixture(stored, kind, field, words):
    assert set(words) <= {getattr(value, field) for value in stored if isinstance(value, kind)}


@pytest.mark.parametrize("path", CANDIDATES, ids=id_of)
def test_a_released_candidate_gives_the_golden_that_it_states(path):
    candidate = CandidateFile.open(path)
    assert hash_of(candidate.load()) == candidate.provenance.md5


@pytest.mark.parametrize("path", GOLDENS, ids=id_of)
def test_nothing_is_lost_on_the_way_back_to_bytes(path):
    skip_if_torch_lacks(path.parent.name)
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
    pointer.write_bytes(pointer.read_bytes().replace(b"format: 1", b"format: 4").replace(b"origin:", b"source:"))
    candidate.write_bytes(candidate.read_bytes().replace(rb"format\":1", rb"format\":4").replace(b"origin", b"source"))
    for command in (["verify", "nested"], ["regenerate", "nested", "-m", "why"], ["accept", "--from", candidate]):
        assert "has format 4, and this gm reads up to 3. Upgrade" in released.gm(*command).expect(1).out
    assert b"format: 4" in pointer.read_bytes()


@pytest.mark.parametrize("options", ["", "backward=True", "compare=gm.Sketch()"])
def test_a_candidate_states_the_hash_that_its_golden_will_have(project, options):
    project.net(options=options)
    project.gm("verify").expect(1)
    candidate = CandidateFile.open(*project.pending())
    assert hash_of(candidate.load()) == candidate.provenance.md5

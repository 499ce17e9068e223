"""Whatever a file holds, only gm's own errors come out of its parser."""

import contextlib
import copy
import io
import json
import random
import shutil
import tarfile
import zipfile
from pathlib import Path

import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gm.errors import GmError
from gm.fallback import select
from gm.key import Key
from gm.requirement import Selector
from gm.store.artifacts import gathered
from gm.store.format import decode, md5_of
from gm.store.pointer import dump_pointer, parse_pointer

pytestmark = [pytest.mark.slow, pytest.mark.extras]
ONE = Path(__file__).parents[1] / "formats/1"
POINTER = (ONE / "goldens/comparators/baseline.safetensors.dvc").read_bytes()
ODD = [
    None,
    True,
    -1,
    0,
    2**70,
    1e308,
    "",
    "x",
    "../..",
    "\x1b[2J\n",
    "fp16",
    "float64",
    "custom",
    [],
    [[]],
    {},
    {"": ""},
]
SPLICES = [
    b"&a ",
    b"*a",
    b"!!bool ",
    b"!!int ''",
    b"!!timestamp ",
    b"[",
    b"{",
    b"? ",
    b"<<: ",
    b"\xff",
    b"\0",
    b"\\ud800",
]
quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def garbled(data, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data = data[:at] + rng.choice([rng.randbytes(1), b"", *SPLICES]) + data[at + rng.choice([0, 1, 1, 1, 30]) :]
    return data


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def altered(document, rng):
    """Still well-formed, with one value gone, odd, or taken from elsewhere in the document."""
    document = copy.deepcopy(document)
    (parent, key), (other, other_key) = rng.choices(list(places(document)), k=2)
    parent[key] = copy.deepcopy(rng.choice([rng.choice(ODD), other[other_key]]))
    if rng.random() < 0.3:
        del parent[key]
    return document


def with_another_record(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["__metadata__"]["gm"] = json.dumps(altered(json.loads(header["__metadata__"]["gm"]), rng))
    text = json.dumps(header if rng.random() < 0.9 else altered(header, rng)).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def accepted(parse, samples):
    """How many of the samples were read. Any other error than gm's fails the test."""
    count = 0
    for sample in samples:
        with contextlib.suppress(GmError):
            parse(sample)
            count += 1
    return count


def test_pointers():
    def use(text):
        entry = parse_pointer(text, "baseline", "pointer")
        select([entry], entry.key), str(entry.key), dump_pointer(entry)

    rng, document = random.Random(0), yaml.safe_load(POINTER)
    assert 0 < accepted(use, (garbled(POINTER, rng) for _ in range(2_000))) < 2_000
    assert 0 < accepted(use, (json.dumps(altered(document, rng)).encode() for _ in range(1_000))) < 1_000


@quick
@given(st.text() | st.sampled_from(["<<<<<<< ours", "a\n>>>>>>> b", "1e5", "null", "*a", "0o7", "- x", "\x85"]))
def test_any_text_comes_back_from_a_pointer(text):
    entry = parse_pointer(POINTER, "baseline", "pointer")
    entry = msgspec.structs.replace(entry, meta=msgspec.structs.replace(entry.meta, case=text, reason=text))
    assert parse_pointer(dump_pointer(entry), "baseline", "pointer") == entry


@quick
@given(st.lists(st.text() | st.text("0123456789.+cusm_v", max_size=9) | st.just("9" * 5_000), min_size=5, max_size=5))
def test_keys(words):
    key = Key(backend=words[0], arch=words[1], torch=words[2], libraries={words[3]: words[4]}, precision="fp32")
    assert len(key.slug) < 120 and not set(key.slug) & set("/\\:\0") and not key.newer_in(key)
    for part in ("cuda", "sm", "torch"):
        accepted(lambda word, part=part: Selector.parse(**{part: word}).matches(key), words)


def test_records():
    rng, data = random.Random(0), (ONE / "goldens/nested/baseline.safetensors").read_bytes()
    for spoil in (garbled, with_another_record):
        assert 0 < accepted(lambda sample: decode(sample, "golden"), (spoil(data, rng) for _ in range(700))) < 700


@pytest.mark.parametrize("case", ["nested", "comparators", "gradients"])
def test_a_record_that_is_read_can_be_used(project, case):
    """With a pointer that vouches for it, so that it reaches the comparators and the diagnosis."""
    shutil.copytree(ONE / "goldens", project.root / "goldens", dirs_exist_ok=True)
    golden, rng, used = project.root / f"goldens/{case}/baseline.safetensors", random.Random(0), 0
    pointer = golden.with_suffix(".safetensors.dvc")
    whole, text = golden.read_bytes(), pointer.read_text(encoding="utf-8")
    while used < 40:
        data = with_another_record(whole, rng)
        if accepted(lambda sample: decode(sample, "golden"), [data]):
            golden.write_bytes(data), pointer.write_text(text.replace(md5_of(whole), md5_of(data)), encoding="utf-8")
            assert "Traceback" not in project.gm("verify", case, "--precision", "fp32").text
            used += 1


@pytest.mark.parametrize("kind", ["zip", "tar", "tar:gz", "tar:bz2", "tar:xz"])
def test_archives(tmp_path, kind):
    (candidate,), packed, rng = ONE.glob("candidates/*"), io.BytesIO(), random.Random(0)
    if kind == "zip":
        with zipfile.ZipFile(packed, "w") as archive:
            archive.writestr(zipfile.ZipInfo(candidate.name), candidate.read_bytes()[:200], zipfile.ZIP_DEFLATED)
    else:
        with tarfile.open(fileobj=packed, mode=kind.replace("tar", "w")) as tar:
            member = tarfile.TarInfo("é" * 100 + candidate.name)
            member.size = 200
            tar.addfile(member, io.BytesIO(candidate.read_bytes()))

    def unpack(data):
        (tmp_path / "artifact").write_bytes(data)
        with gathered([tmp_path / "artifact"]) as found:
            return found

    whole = packed.getvalue()[:3_072]
    assert len(unpack(whole)) == 1
    assert accepted(unpack, (garbled(whole, rng) for _ in range(500))) < 500

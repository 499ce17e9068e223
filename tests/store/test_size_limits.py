"""What is far beyond a stated limit is refused within 200 MB and a few seconds of processor time."""

import gzip
import os
import resource
import tarfile
import zipfile

import mishaps
import psutil
import pytest

from gm.schema import MAX_DEPTH
from gm.tensors.tree import MAX_LEAVES, flatten

pytestmark = pytest.mark.slow
SPARE_BYTES, SECONDS = 200_000_000, 20
POINTER = "goldens/net/baseline.safetensors.dvc"


def capped(box, *arguments):
    ours, theirs = mishaps.PROCESSES.Pipe(duplex=False)
    child = mishaps.start(box, _capped, arguments, theirs)
    theirs.close()
    done = ours.recv()  # EOFError if a cap killed it
    child.join()
    return done


def _capped(box, arguments, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    pipe.send(box.gm(*arguments))


@pytest.mark.parametrize(
    ("grow", "said"),
    [
        ("x.append(x)", "contains itself at 1"),
        ("for _ in range(100_000): x = [x]", "nests more than 64 deep"),
        ("for _ in range(60): x = [x, x]", "more than 100,000 parts"),
        ("x *= 10_000_000", "more than 100,000 parts"),
    ],
)
def test_outputs(project, grow, said):
    project.cases(
        f"def model(x):\n    x = [x]\n    {grow}\n    return x\n@gm.case\ndef big(): return model, gm.randn(2)"
    )
    assert said in capped(project, "regenerate").expect(1).out


def test_inputs_that_contain_themselves(project):
    project.cases("@gm.case\ndef loop():\n    x = []\n    x.append(x)\n    return len, x")
    assert "contain themselves" in capped(project, "regenerate").expect(1).out


def test_outputs_at_the_limits_are_taken():
    deep = "end"
    for _ in range(MAX_DEPTH):
        deep = [deep]
    assert len(flatten(deep).leaves) == 1 and len(flatten(["text"] * MAX_LEAVES).leaves) == MAX_LEAVES


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "over 1 MB"),
        ("- " * 400_000, "nests more than 32 deep"),
        ("a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)), "an alias"),
    ],
    ids=["size", "nesting", "aliases"],
)
def test_pointers(recorded, text, said):
    recorded.write(POINTER, text) if text else os.truncate(recorded.root / POINTER, 10**10)
    for command in ("verify", "status"):
        assert said in capped(recorded, command).text


def test_a_reason_too_long_for_a_pointer_changes_nothing(recorded):
    before = (recorded.root / POINTER).read_bytes()
    recorded.net(activation="GELU()")
    assert "too long" in recorded.gm("regenerate", "-m", "why " * 300_000).expect(1).out
    assert (recorded.root / POINTER).read_bytes() == before and recorded.pending()


@pytest.mark.parametrize(
    ("kind", "said"), [(tarfile.REGTYPE, "over 1,000 MB"), (tarfile.GNUTYPE_LONGNAME, "over 1 MB")]
)
def test_a_tar_member_that_unpacks_to_gigabytes(recorded, kind, said):
    member = tarfile.TarInfo("net.safetensors")
    member.type, member.size = kind, 2 * 10**9
    (recorded.root / "a.tgz").write_bytes(gzip.compress(member.tobuf()) + gzip.compress(bytes(10**7)) * 201)
    assert said in capped(recorded, "review", "--from", "a.tgz").expect(2).err


def test_an_archive_that_is_too_large_or_has_too_many_members(recorded):
    with zipfile.ZipFile(recorded.root / "a.zip", "w") as archive:
        for number in range(50_001):
            archive.writestr(str(number), "")
    assert "over 50,000 files" in capped(recorded, "review", "--from", "a.zip").expect(2).err
    os.truncate(recorded.root / "a.zip", 10**10)
    assert "over 1,000 MB" in capped(recorded, "review", "--from", "a.zip").expect(2).err

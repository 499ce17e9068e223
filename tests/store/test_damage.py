"""Damaged bytes are never used or pushed, and are repaired where a whole copy is."""

import itertools
import shutil

import pytest

from gm.errors import StoreError
from gm.store.pending import CandidateFile

DAMAGES = {
    "flipped bit": lambda data: data[:-3] + bytes([data[-3] ^ 1]) + data[-2:],
    "cut short": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
}
PLACES = ("working", "cache", "remote")
SOME_PLACES = [places for count in (1, 2) for places in itertools.combinations(PLACES, count)]


@pytest.fixture
def copies(recorded, tmp_path):
    """The three files that hold the golden of `net`, with a remote that git cannot bring back."""
    recorded.write(".dvc/config", f"[core]\nremote = r\n['remote \"r\"']\nurl = {tmp_path / 'remote'}\n")
    recorded.gm("push").expect(0)
    shutil.rmtree(recorded.root / ".dvc/store"), shutil.rmtree(recorded.root / ".git")
    (cached,), (remote,) = (
        list(top.glob("files/md5/*/*")) for top in (recorded.root / ".dvc/cache", tmp_path / "remote")
    )
    return dict(zip(PLACES, (recorded.root / "goldens/net/baseline.safetensors", cached, remote), strict=True))


def spoil(path, damage):
    path.chmod(0o644)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("places", SOME_PLACES, ids="+".join)
def test_one_whole_copy_repairs_the_others(recorded, copies, places, damage):
    whole = copies["working"].read_bytes()
    for place in places:
        spoil(copies[place], damage)
    recorded.gm("verify").expect(0)
    recorded.gm("status", "--check").expect(int("remote" in places))
    recorded.gm("push").expect(0), recorded.gm("pull").expect(0)
    assert [path.read_bytes() for path in copies.values()] == [whole] * 3


@pytest.mark.parametrize("damage", DAMAGES)
def test_with_no_whole_copy_nothing_is_used_or_pushed(recorded, copies, damage):
    spoil(copies["working"], damage), spoil(copies["cache"], damage)
    copies["remote"].unlink()
    for command in ("verify", "regenerate", "push", "pull"):
        assert "no whole copy" in recorded.gm(command).expect(1).text
    assert not copies["remote"].exists()


def test_bytes_swapped_in_with_dvc_add_are_noticed(recorded):
    recorded.net("other", activation="GELU()")
    recorded.gm("regenerate").expect(0)
    shutil.copy(*(recorded.root / f"goldens/{name}/baseline.safetensors" for name in ("other", "net")))
    recorded.dvc("add", "goldens/net/baseline.safetensors").expect(0)
    net, other = recorded.gm("verify", "--json").expect(1).results
    assert "other bytes than gm accepted" in net["message"] and other["status"] == "pass"


@pytest.mark.slow
def test_a_flipped_bit_in_any_byte_of_a_candidate_is_noticed(project):
    project.net()
    project.gm("verify").expect(1)
    (path,) = project.pending()
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        with pytest.raises(StoreError):
            CandidateFile.open(path).load()

"""Candidates: results that wait to become goldens, one self-contained file each."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from gm.errors import StoreError
from gm.key import Key
from gm.names import folder_name
from gm.schema import Golden, Provenance, Record
from gm.store.atomic import write_atomically
from gm.store.format import decode, decode_record, hash_of, md5_of, md5_of_pieces, pieces_of, read_header
from gm.store.pointer import DATA_SUFFIX

_UNSEALED = "0" * 32
_BASELINE_ONLY = ".baseline"  # ends the stem of such a candidate's file


@dataclass(frozen=True)
class Candidate:
    """A result that could become a golden, and where it came from."""

    golden: Golden
    provenance: Provenance


@dataclass(frozen=True)
class CandidateFile:
    """A candidate's file, of which only the record has been read."""

    path: Path
    name: str  # for people: its path, or its place in an archive
    record: Record
    provenance: Provenance

    @classmethod
    def open(cls, path: Path, name: str | None = None) -> CandidateFile:
        name = name or str(path)
        record = decode_record(_read(path, read_header), name)
        if record.provenance is None:
            raise StoreError(f"{name} is a golden, not a candidate. Candidates are left in goldens/.pending.")
        return cls(path, name, record, record.provenance)

    @property
    def key(self) -> Key:
        return self.record.key

    def load(self) -> Golden:
        """The golden that this candidate would become."""
        data = _read(self.path)
        if not _is_sealed(data, self.provenance):  # it was damaged, or written again since it was opened
            now = decode_record(data, self.name).provenance
            if now is None or not _is_sealed(data, now):
                raise StoreError(f"{self.name} is damaged: its contents do not match their hash. Make it again.")
            if now.md5 != self.provenance.md5:
                raise StoreError(f"{self.name} was replaced by another run meanwhile. Run the command again.")
        return decode(data, self.name).with_provenance(None)


@dataclass(frozen=True)
class Pending:
    folder: Path

    def path(self, case: str, key: Key, *, baseline_only: bool = False) -> Path:
        return self.folder / f"{folder_name(case)}.{key.slug}{_BASELINE_ONLY * baseline_only}{DATA_SUFFIX}"

    def place_of(self, candidate: CandidateFile) -> Path:
        """Where a candidate waits here. One from elsewhere has a name of its own, so that it replaces no other."""
        if candidate.path.parent.resolve() == self.folder.resolve():
            return candidate.path
        provenance = candidate.provenance
        plain = self.path(provenance.case, candidate.key, baseline_only=provenance.baseline_only)
        stem, mark = f"{folder_name(provenance.case)}.{candidate.key.slug}", md5_of(msgspec.json.encode(provenance))[:8]
        return plain.with_name(plain.name.replace(stem, f"{stem}.{mark}", 1))

    def add(self, golden: Golden, provenance: Provenance, path: Path | None = None) -> Path:
        hashed = msgspec.structs.replace(provenance, md5=hash_of(golden), seal=_UNSEALED)
        sealed = msgspec.structs.replace(hashed, seal=hash_of(golden.with_provenance(hashed)))
        path = path or self.path(provenance.case, golden.record.key, baseline_only=provenance.baseline_only)
        try:
            write_atomically(path, pieces_of(golden.with_provenance(sealed)))
        except OSError as error:
            raise StoreError(
                f"No candidate could be left in {self.folder} ({error.strerror}). Set GM_PENDING_DIR to another folder."
            ) from error
        return path

    def files(self) -> list[Path]:
        return sorted(self.folder.glob(f"*{DATA_SUFFIX}"))

    def count(self) -> int:
        """How many candidates wait for a decision. Baseline-only ones need none, and no file is opened."""
        return sum(not path.stem.endswith(_BASELINE_ONLY) for path in self.files())

    def withdraw(self, case: str, key: Key, *, exact: bool) -> None:
        """Drop the candidate that a failure left, once the same check passes again."""
        path = self.path(case, key)
        with contextlib.suppress(OSError, StoreError):
            if path.exists() and (exact or CandidateFile.open(path).provenance.opposes):
                path.unlink()
                self.drop_unneeded_baselines(case)

    def drop_unneeded_baselines(self, case: str) -> None:
        """A baseline-only candidate is of no use without the candidates that it was made for."""
        own = []
        for path in self.folder.glob(f"{folder_name(case)}.*{DATA_SUFFIX}"):
            with contextlib.suppress(StoreError):
                own += [found for found in [CandidateFile.open(path)] if found.provenance.case == case]
        if all(found.provenance.baseline_only for found in own):
            for found in own:
                found.path.unlink(missing_ok=True)


def was_gone(error: Exception) -> bool:
    """Whether a candidate could not be read because another process had taken it. A third may have left a new one."""
    return isinstance(error.__cause__ or error, FileNotFoundError)


def _is_sealed(data: bytes, provenance: Provenance) -> bool:
    """The record is a JSON string within the header's JSON, so its quotes are escaped once."""
    header = read_header(io.BytesIO(data))
    sealed, unsealed = (rf"\"seal\":\"{seal}\"".encode() for seal in (provenance.seal, _UNSEALED))
    return md5_of_pieces([header.replace(sealed, unsealed, 1), memoryview(data)[len(header) :]]) == provenance.seal


def _read(path: Path, take: Callable[[IO[bytes]], bytes] = lambda file: file.read()) -> bytes:
    try:
        with path.open("rb") as file:
            return take(file)
    except OSError as error:
        raise StoreError(f"{path} cannot be read: {error.strerror}.") from error

"""What a command tells the process that watches it, as lines of JSON: enough to report a run that ends early."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from gm.activity import Observer


class Asked(msgspec.Struct, tag=True):
    """The reports that the command owes."""

    as_json: bool = False
    html: bytes | None = None  # absolute paths, as bytes since they need not be UTF-8
    junit: bytes | None = None


class Runs(msgspec.Struct, tag=True):
    name: str | None


class ResultEntry(msgspec.Struct, tag=True):
    result: msgspec.Raw  # decoded only if it is needed


class Finished(msgspec.Struct, tag=True):
    exit_code: int


Note = Asked | Runs | ResultEntry | Finished


@dataclass
class Account:
    asked: Asked = field(default_factory=Asked)
    results: list[msgspec.Raw] = field(default_factory=list)
    running: str | None = None
    last: str | None = None  # the latest to have run
    exit_code: int | None = None  # None if the command did not finish

    @classmethod
    def of(cls, lines: Iterable[bytes]) -> Account:
        """A line without its end was being written when the process died."""
        account, decoder = cls(), msgspec.json.Decoder(Note)
        for line in (line for line in lines if line.endswith(b"\n")):
            match decoder.decode(line):
                case Asked() as asked:
                    account.asked = asked
                case Runs(name):
                    account.running, account.last = name, name or account.last
                case ResultEntry(result):
                    account.results.append(result)
                case Finished(exit_code):
                    account.exit_code = exit_code
        return account


class _Journal(Observer):
    def __init__(self, descriptor: int) -> None:
        self._file, self._writer = os.fdopen(descriptor, "wb", closefd=False), os.getpid()

    def runs(self, name: str | None) -> None:
        self.write(Runs(name and name.encode(errors="backslashreplace").decode()))

    def write(self, entry: Note) -> None:
        if os.getpid() == self._writer:  # a fork that a case made does not speak for the command
            self._file.write(msgspec.json.encode(entry) + b"\n")
            self._file.flush()


_journal: _Journal | None = None


def start(descriptor: int) -> Observer:
    global _journal
    _journal = _Journal(descriptor)
    return _journal


def note(entry: Note) -> None:
    """Does nothing in a process that is not watched."""
    if _journal is not None:
        _journal.write(entry)

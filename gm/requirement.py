"""What `--cuda`, `--sm` and `--torch` ask of an environment, in the spellings that people type."""

from __future__ import annotations

import re

import msgspec

from gm.errors import UsageError
from gm.key import Key, public_version


class Selector(msgspec.Struct, frozen=True, omit_defaults=True):
    """A demand on a key. An empty field asks for nothing."""

    cuda: str = ""
    sm: str = ""
    torch: str = ""

    @classmethod
    def parse(cls, cuda: str | None = None, sm: str | None = None, torch: str | None = None) -> Selector:
        return cls(_cuda(cuda) if cuda else "", _sm(sm) if sm else "", _torch(torch) if torch else "")

    def __bool__(self) -> bool:
        return bool(self.cuda or self.sm or self.torch)

    def __str__(self) -> str:
        parts = [self.cuda and f"CUDA {self.cuda}", self.sm, self.torch and f"torch {self.torch}"]
        return ", ".join(filter(None, parts))

    @property
    def needs_gpu(self) -> bool:
        return bool(self.cuda or self.sm)

    def narrowed(self, other: Selector) -> Selector | None:
        """Both demands at once, or None if no key can meet them."""
        pairs = [sorted(pair, key=len) for pair in zip(*map(msgspec.structs.astuple, (self, other)), strict=True)]
        return Selector(*(fine for _, fine in pairs)) if all(is_release(fine, rough) for rough, fine in pairs) else None

    def matches(self, key: Key) -> bool:
        if self.needs_gpu and key.backend != "cuda":
            return False
        return self.sm in ("", key.arch) and is_release(key.runtime, self.cuda) and is_release(key.torch, self.torch)


def is_release(version: str, asked: str) -> bool:
    """Whether `version` is the release asked for: 2.1.2 is 2.1, and 2.14 is not."""
    return not asked or re.match(re.escape(asked) + r"(?!\d)", version) is not None


def _cuda(text: str) -> str:
    """torch reports CUDA as major.minor, so a patch number is dropped."""
    cleaned = text.strip().lower()
    found = re.fullmatch(r"(?:cu|cuda)?(\d{2})(\d)", cleaned) or re.fullmatch(
        r"(?:cu|cuda)?[ -]?(\d{1,2})(?:\.(\d+)(?:\.\d+)?)?", cleaned
    )
    if not found:
        raise UsageError(f"{text!r} is not a CUDA version. Write it like 11.6, 11.6.2 or cu116.")
    return ".".join(filter(None, found.groups()))


def _sm(text: str) -> str:
    found = re.fullmatch(r"(?:sm[_ -]?)?(\d{1,2})\.?(\d)[af]?", text.strip().lower())
    if not found:
        raise UsageError(f"{text!r} is not a compute capability. Write it like 86, 8.6 or sm_86.")
    return f"sm_{found[1]}{found[2]}"


def _torch(text: str) -> str:
    cleaned = public_version(text.strip().lower()).removeprefix("v")
    if not re.fullmatch(r"\d+(\.\d+)*[a-z0-9.]*", cleaned):
        raise UsageError(f"{text!r} is not a torch version. Write it like 2.11 or 1.13.1.")
    return cleaned

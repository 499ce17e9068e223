"""The key: the parts of an environment that decide which golden applies."""

from __future__ import annotations

import functools
import platform
import re
from typing import Literal, get_args

import msgspec
from packaging.version import Version

from gm.errors import UsageError
from gm.names import shortened

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)  # finest first
BACKENDS = ("cpu", "cuda", "rocm", "mps", "xpu")
UNKNOWN = "unknown"  # the backend and the architecture of an imported golden
_RUNTIME_NAMES = {"cuda": "CUDA", "rocm": "ROCm"}
_SLUG_LENGTH = 110  # with a case's folder name and the suffixes, a candidate's file name stays under 255 bytes


class Key(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A platform, its versions and a precision. An empty version means that the key has no such part."""

    backend: str
    arch: str
    torch: str
    runtime: str = ""
    cudnn: str = ""
    libraries: dict[str, str] = {}
    precision: Precision

    def __hash__(self) -> int:
        return hash((self.platform, self.precision, *self.versions.items()))

    def __str__(self) -> str:
        return f"{self.environment}, {self.precision}"

    @property
    def platform(self) -> tuple[str, str]:
        return self.backend, self.arch

    @property
    def is_imported(self) -> bool:
        return self.backend == UNKNOWN

    @property
    def machine(self) -> str:
        """The platform, for people. That of an imported golden is `unknown` in both parts."""
        return " ".join(dict.fromkeys(self.platform))

    @property
    def versions(self) -> dict[str, str]:
        """Every version by name, in the order that decides which key is newest."""
        own = {"torch": self.torch, _RUNTIME_NAMES.get(self.backend, "runtime"): self.runtime, "cuDNN": self.cudnn}
        return {name: version for name, version in (own | dict(sorted(self.libraries.items()))).items() if version}

    @property
    def software(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())

    @property
    def environment(self) -> str:
        """The key without its precision, for people."""
        return ", ".join(filter(None, [self.machine, self.software]))

    @property
    def slug(self) -> str:
        """The key as a file name."""
        gpu = [self.backend + self.runtime, self.arch, self.cudnn and f"cudnn{self.cudnn}"]
        libraries = [name + version for name, version in sorted(self.libraries.items())]
        text = "-".join(filter(None, [*gpu, f"torch{self.torch}", *libraries]))
        return f"{shortened(re.sub(r'[^a-z0-9_.-]', '_', text.lower()), _SLUG_LENGTH)}-{self.precision}"

    def at(self, precision: Precision) -> Key:
        return msgspec.structs.replace(self, precision=precision)

    def newer_in(self, other: Key) -> list[str]:
        """The versions that both keys have and that are newer in this one."""
        theirs = other.versions
        shared = ((name, version) for name, version in self.versions.items() if name in theirs)
        return [name for name, version in shared if version_order(version) > version_order(theirs[name])]

    def shares_libraries_with(self, other: Key) -> bool:
        """Whether torch and the libraries that both keys name have equal versions."""
        shared = self.libraries.keys() & other.libraries.keys()
        return self.torch == other.torch and all(self.libraries[name] == other.libraries[name] for name in shared)

    def changes_since(self, old: Key) -> list[str]:
        """What differs from an older key, as `torch 2.11.0 -> 2.14.1`."""
        before = {"platform": old.machine, **old.versions, "precision": old.precision}
        after = {"platform": self.machine, **self.versions, "precision": self.precision}
        return changes(before, after)


def changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """The entries that two descriptions of an environment both have, with other values."""
    return [f"{name} {before[name]} -> {new}" for name, new in after.items() if before.get(name, new) != new]


@functools.lru_cache(maxsize=1024)
def version_order(version: str) -> tuple[Version, str]:
    """A total order in which a version that does not follow PEP 440 counts as the oldest."""
    try:
        return Version(version), ""
    except ValueError:
        return Version("0"), version


def public_version(version: str) -> str:
    """Drop a local tag such as `+cu130`."""
    return version.partition("+")[0]


def cpu_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "aarch64": "arm64"}.get(machine, machine)


def parse_precision(text: str) -> Precision:
    if text not in PRECISIONS:
        raise UsageError(f"{text!r} is not a precision. Use one of {', '.join(PRECISIONS)}.")
    return text


def is_coarser(precision: Precision, than: Precision) -> bool:
    return PRECISIONS.index(precision) > PRECISIONS.index(than)

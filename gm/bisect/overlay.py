"""An environment that holds one release of a package and what must change with it. The rest is the user's own.

That keeps everything else constant, and a search over a small package installs no torch.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gm.bisect.scratch import remove
from gm.bisect.uv import UvError, uv
from gm.errors import UsageError
from gm.key import version_order
from gm.lanes.build import FIRST_TORCH_FOR_NUMPY_2

_DESCRIBE = """
import json, platform, site, sys
sites = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
print(json.dumps([sys.executable, platform.python_version(), sites, sys.path[1:]]))
"""
_Distributions = Mapping[str, importlib.metadata.Distribution]  # by canonical name


@dataclass(frozen=True)
class Base:
    """The environment that an overlay lies on."""

    python: str
    version: str
    sites: list[str]
    installed: _Distributions

    @classmethod
    def of(cls, python: str) -> Base:
        try:
            printed = subprocess.check_output([python, "-c", _DESCRIBE], stdin=subprocess.DEVNULL, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise UsageError(f"{python} cannot be started. Check the lane's `python`.") from error
        executable, version, sites, path = json.loads(printed.splitlines()[-1])
        return cls(executable, version, sites, _distributions(path))


@dataclass(frozen=True)
class Overlay:
    folder: Path
    base: Base
    root: Path  # the project, for uv's settings
    options: list[str]  # of uv

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    def build(self, package: str, version: str) -> dict[str, str]:
        """Returns the versions that it holds. Raises `UvError` if the release cannot be installed."""
        uv(self.root, "venv", "--no-project", "--python", self.base.python, str(self.folder))
        stubs = {name: self._stub(name, found) for name, found in self.base.installed.items() if name != package}
        wanted = [f"{package}=={version}"]
        self._install(wanted)
        if torch := self._own(stubs).get("torch"):
            wanted += ["numpy<2"] * (version_order(torch) < version_order(FIRST_TORCH_FOR_NUMPY_2))
            for name, stub in stubs.items():
                if name.startswith("nvidia-") and _is_stub(stub):  # torch loads its CUDA libraries from beside itself
                    remove(stub)
            self._install(wanted)
        tried = {package}
        while companion := next((name for name in self._unsatisfied(stubs) if name not in tried), None):
            tried.add(companion)
            with contextlib.suppress(UvError):  # it has no release that fits, and the case may do without it
                self._install([*wanted, companion])
                wanted.append(companion)
        own = self._own(stubs)
        for stub in filter(_is_stub, stubs.values()):
            remove(stub)
        lines = (f"import site; site.addsitedir({folder!a})\n" for folder in self.base.sites)
        (self._packages / "gm-base.pth").write_text("".join(lines), encoding="ascii")
        return own

    @property
    def _packages(self) -> Path:
        return next(self.folder.glob("lib/*/site-packages"))

    def _stub(self, name: str, found: importlib.metadata.Distribution) -> Path:
        """Metadata without files, by which uv keeps a package of the base wherever it fits."""
        folder = self._packages / f"{name.replace('-', '_')}-{found.version}.dist-info"
        folder.mkdir()
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {found.version}"]
        fields += [f"Provides-Extra: {extra}" for extra in found.metadata.get_all("Provides-Extra") or ()]
        fields += [f"Requires-Dist: {requirement}" for requirement in _requirements(found)]
        (folder / "METADATA").write_text("\n".join(fields) + "\n", encoding="utf-8")
        (folder / "gm-stub").touch()
        record = "".join(f"{folder.name}/{file},,\n" for file in ("METADATA", "gm-stub", "RECORD"))
        (folder / "RECORD").write_text(record, encoding="utf-8")
        return folder

    def _install(self, requirements: Iterable[str]) -> None:
        """Past uv's cache, which would keep gigabytes for each release of torch."""
        options = ["--no-cache", "--python", str(self.python), *self.options]
        uv(self.root, "pip", "install", *options, *requirements, TMPDIR=str(self.folder))

    def _own(self, stubs: Mapping[str, Path]) -> dict[str, str]:
        found = _distributions([str(self._packages)])
        return {name: each.version for name, each in found.items() if not (name in stubs and _is_stub(stubs[name]))}

    def _unsatisfied(self, stubs: Mapping[str, Path]) -> Iterator[str]:
        """The packages of the base that rule out a version in the overlay, as torchvision does for torch.

        One that came from a folder or a URL is left as it is: an index may have a stranger's package of that name.
        """
        own = self._own(stubs)
        for name, found in self.base.installed.items():
            if name not in own and not found.read_text("direct_url.json") and self._rules_out(found, own):
                yield name

    def _rules_out(self, found: importlib.metadata.Distribution, versions: Mapping[str, str]) -> bool:
        python = {"python_full_version": self.base.version, "python_version": self.base.version.rpartition(".")[0]}
        return any(
            not needed.specifier.contains(versions[name], prereleases=True)
            for needed in _requirements(found)
            if (name := canonicalize_name(needed.name)) in versions
            and (needed.marker is None or needed.marker.evaluate({**python, "extra": ""}))
        )


def _is_stub(folder: Path) -> bool:
    return (folder / "gm-stub").exists()


def _distributions(path: list[str]) -> _Distributions:
    """The first of each name, which is the one that Python imports."""
    found = reversed(list(importlib.metadata.distributions(path=path)))
    return {canonicalize_name(each.metadata["Name"]): each for each in found if "Name" in each.metadata}


def _requirements(found: importlib.metadata.Distribution) -> Iterator[Requirement]:
    for text in found.requires or ():
        with contextlib.suppress(InvalidRequirement):  # old packages have some that today's rules reject
            yield Requirement(text)

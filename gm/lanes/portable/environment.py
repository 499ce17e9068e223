"""Building a lane's environment with uv, once, on the machine that will use it."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from gm.lanes.portable import LOG_LINES, LaneError
from gm.lanes.portable.processes import signal_group

_BUILDS = ("torch", "torchvision", "torchaudio")  # one version of each is built differently for every index
_INCLUDED = re.compile(
    rb"^\s*(?:-[rc]|--requirement|--constraint)[ \t=]*(\S+)", re.MULTILINE
)  # `packaging` may be absent
_POLL_SECONDS = 0.05  # small beside what uv takes for a command


class EnvironmentSpec(NamedTuple):
    interpreter: str  # a version or a path
    index_url: str
    requirements: "list[str]"  # as words of uv's command line
    numpy_2_from: str  # the first torch that works with NumPy 2


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "gm"


def try_lock(file: "IO[str]") -> bool:
    """The system frees the lock when the file is closed, or its holder dies."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Builder(NamedTuple):
    root: Path
    cache: Path
    find_uv: "Callable[[], str]"
    add_gm: "Callable[[Path], None]"  # gets the new site-packages
    tell: "Callable[[str], None]"
    sleep: "Callable[[float], None]" = time.sleep  # may raise, to give the build up

    def python(self, recipe: EnvironmentSpec) -> Path:
        folder = self.cache / "lanes" / self._name(recipe)
        python, whole = folder / "bin" / "python", folder / "gm-requirements.txt"
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as lock:
            while not try_lock(lock):
                self.sleep(_POLL_SECONDS)
            if not (whole.exists() and python.exists()):
                self.tell(f"building its environment in {folder}")
                shutil.rmtree(folder, ignore_errors=True)
                self._build(recipe, folder)
                whole.write_text("\n".join(recipe.requirements), encoding="utf-8")
        return python

    def _name(self, recipe: EnvironmentSpec) -> str:
        """An edit to a file such as requirements.txt, or to one that it includes, makes another environment."""
        hashed = hashlib.sha256(json.dumps(recipe).encode())
        paths = [self.root / word for word in recipe.requirements if "." in word or "/" in word]
        for path in paths:
            if os.path.exists(path):  # noqa: PTH110 (a requirement can be too long for a file's name)
                data = path.read_bytes() if path.is_file() else b""
                hashed.update(os.fsencode(path) + data)
                included = ((path.parent / os.fsdecode(name)).resolve() for name in _INCLUDED.findall(data))
                paths += [each for each in included if each not in paths]
        return hashed.hexdigest()[:16]

    def _build(self, recipe: EnvironmentSpec, folder: Path) -> None:
        install = ["pip", "install", "--python", str(folder / "bin" / "python")]
        install += ["--index", recipe.index_url] if recipe.index_url else []
        # By default uv takes a package only from the first index that lists it, however stale that copy is.
        falls_back = bool(recipe.index_url) and "UV_INDEX_STRATEGY" not in os.environ
        wanted = [*install, *["--index-strategy=unsafe-first-match"] * falls_back, *recipe.requirements]
        self._require("venv", "--no-project", "--python", recipe.interpreter, str(folder))
        self._require(*wanted)
        packages = next(folder.glob("lib/*/site-packages"))
        if any(_release(torch.stem) < _release(recipe.numpy_2_from) for torch in _installed(packages, "torch")):
            self._require(*wanted, "numpy<2")
        for name in _BUILDS if falls_back else ():
            for found in _installed(packages, name):
                version = found.stem.partition("-")[2]
                strictly = ["--dry-run", "--reinstall", "--no-deps", "--index-strategy=first-index"]
                if not (found / "direct_url.json").exists() and self._uv(*install, *strictly, f"{name}==={version}"):
                    raise LaneError(
                        f"Its `index` has no {name} that fits its `requirements`, and {name} {version} from another "
                        "index would be another build. Ask for a version that the index has, or remove `index`."
                    )
        self.add_gm(packages)

    def _require(self, *arguments: str) -> None:
        printed = self._uv(*arguments)
        if printed:
            raise LaneError(
                f"uv could not build it. Check its `requirements`, `index` and `python-version`.\n{printed}"
            )

    def _uv(self, *arguments: str) -> str:
        """What uv said if it failed. Empty if it did not."""
        with tempfile.TemporaryFile() as log, contextlib.ExitStack() as stack:
            command = [self.find_uv(), *arguments]
            uv = subprocess.Popen(
                command, cwd=self.root, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            stack.enter_context(uv)
            stack.callback(signal_group, uv, signal.SIGKILL)
            while uv.poll() is None:
                self.sleep(_POLL_SECONDS)
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines()[-LOG_LINES:]
        return "\n".join(lines or [f"It ended with exit code {uv.returncode}."]) if uv.returncode else ""


def _installed(packages: Path, name: str) -> "list[Path]":
    return list(packages.glob(f"{name}-*.dist-info"))


def _release(text: str) -> "list[int]":
    return [int(number) for number in re.findall(r"\d+", text)[:2]]

"""A DVC project: its cache, its remotes, and its command line, which gm starts only to move data."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gm.errors import StoreError
from gm.store.dvc_settings import Options, Settings, is_url, read_settings, remotes_in
from gm.store.objects import Objects


@dataclass(frozen=True)
class Remote:
    name: str
    url: str
    options: Options

    @property
    def folder(self) -> Objects | None:
        """The remote if it is a folder, which gm can read and write without starting DVC."""
        return None if is_url(self.url) else _objects(self.url, self.options)

    def __str__(self) -> str:
        """Without any password that the URL holds. A web server may take a token in the place of the user's name."""
        return re.sub(r"^(\w+://)[^/]*:[^/]*@|^((?:http|webdav)s?://)[^/]*@", r"\1\2", self.url)


@dataclass(frozen=True)
class Dvc:
    root: Path
    settings: Settings

    @classmethod
    def search(cls, start: Path) -> Dvc | None:
        for folder in (start, *start.parents):
            if (folder / ".dvc").is_dir():
                return cls(folder, read_settings(folder))
            if (folder / ".git").exists():
                break
        return None

    @property
    def cache(self) -> Objects:
        """`cache.local` names a remote that serves as the cache."""
        options = self.settings.get("cache", {})
        named = (remote.folder for remote in self.remotes if remote.name == options.get("local", "").lower())
        return next(named, None) or _objects(options.get("dir") or self.root / ".dvc" / "cache", options)

    @property
    def remotes(self) -> list[Remote]:
        """The default comes first. The others may still hold what was recorded before a switch."""
        found = [Remote(name, options["url"], options) for name, options in remotes_in(self.settings).items()]
        return sorted(found, key=lambda remote: remote.name != self._default_name)

    @property
    def remote(self) -> Remote | None:
        return next((remote for remote in self.remotes if remote.name == self._default_name), None)

    @property
    def local_remote(self) -> Objects | None:
        """The default remote if it is a folder."""
        return self.remote.folder if self.remote else None

    @property
    def store_folder(self) -> Objects:
        return Objects(self.root / ".dvc" / "store")

    @property
    def git_store(self) -> Objects | None:
        """The default remote if it is the one that lives in git."""
        return self.local_remote if self.local_remote == self.store_folder else None

    def require_remote(self) -> Remote:
        if self.remote is None:
            raise StoreError("DVC has no default remote. Run `gm init`, or `gm init --remote URL`.")
        return self.remote

    @contextlib.contextmanager
    def lock(self, name: str, failure: str) -> Iterator[None]:
        """Exclude other processes. The system frees the lock when its holder dies."""
        import filelock

        path = self.root / ".dvc" / "tmp" / f"{name}.lock"
        lock = filelock.FileLock(path)
        try:
            path.parent.mkdir(exist_ok=True)
            lock.acquire()
        except OSError as error:
            raise StoreError(f"{failure}: {error}") from error
        try:
            yield
        finally:
            lock.release()

    @property
    def _default_name(self) -> str:
        return self.settings.get("core", {}).get("remote", "").lower()


def _objects(folder: str | Path, options: Options) -> Objects:
    return Objects(Path(folder), is_shared=options.get("shared", "").lower() == "group")


def dvc_command() -> list[str] | None:
    if importlib.util.find_spec("dvc") is not None:
        # -P is newer than Python 3.10, and `-m dvc` would let a project's own modules shadow DVC's imports.
        start = "import sys; sys.path[:] = filter(None, sys.path); from dvc.cli import main; sys.exit(main())"
        return [sys.executable, "-c", start]
    found = shutil.which("dvc")
    return [found] if found else None


def run_dvc(folder: Path, *arguments: str, **variables: str) -> str:
    command = dvc_command()
    if command is None:
        raise StoreError(f"`dvc {arguments[0]}` is needed, and DVC is not installed. Run `pip install dvc`.")
    done = subprocess.run(
        [*command, *arguments],
        cwd=folder,
        env={**os.environ, "DVC_NO_ANALYTICS": "1", **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        printed = (done.stderr or done.stdout).partition("Having any troubles?")[0]
        raise StoreError(f"`dvc {arguments[0]}` failed:\n{printed.strip()}")
    return done.stdout

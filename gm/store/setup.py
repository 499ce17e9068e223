"""Setting up DVC and git's ignore rules for a project. Whatever is already there is kept."""

from __future__ import annotations

import codecs
import itertools
import os
import string
import tempfile
import urllib.parse
from collections.abc import Iterable
from pathlib import Path

from gm.config import Project
from gm.errors import UsageError
from gm.store.atomic import TEMPORARY_SUFFIX, rewrite
from gm.store.dvc import Dvc, run_dvc
from gm.store.dvc_config import editing_config
from gm.store.dvc_settings import is_url, plain_name, remote_section
from gm.store.git import top_level

# With the first rule in place DVC writes no .gitignore files of its own, which would conflict in merges.
_IGNORED = ("*.safetensors", f"*{TEMPORARY_SUFFIX}", "/.pending/", "/.aside/", "__pycache__/")


def set_up(project: Project, remote: str | None) -> Dvc:
    root = project.root
    if remote is not None and not remote.strip():
        raise UsageError("--remote is empty. Give a URL such as s3://bucket/goldens, or a folder.")
    if is_new := Dvc.search(root) is None:
        _start_dvc(root)
    dvc = _reloaded(root)
    if remote is not None:
        _make_default(dvc, remote if is_url(remote) else str(Path(remote).expanduser().resolve()))
    elif is_new or dvc.remote is None:  # a default from the user's own settings would not reach a clone
        _make_default(dvc, str(dvc.store_folder.root))
    _add_lines(project.goldens / ".gitignore", _IGNORED)
    _add_lines(dvc.root / ".dvc" / ".gitignore", ("/config.local", "/tmp", "/cache", f"*{TEMPORARY_SUFFIX}"))
    dvc = _reloaded(root)
    if dvc.git_store:
        _add_lines(dvc.root / ".dvc" / ".gitattributes", ("store/** binary",))
    return dvc


def _start_dvc(root: Path) -> None:
    repository = top_level(root)
    run_dvc(root, "init", *(["--no-scm"] if repository is None else ["--subdir"] * (repository != root)))


def _make_default(dvc: Dvc, url: str) -> None:
    """A remote is never overwritten: it may hold the only copy of a golden, and its credentials are its own.

    `dvc remote add` would drop the file's comments, and leave it empty if any setting is not ASCII.
    """
    name = next((remote.name for remote in dvc.remotes if remote.url.rstrip("/") == url.rstrip("/")), None)
    stem, written = ("store", "store") if url == str(dvc.store_folder.root) else ("goldens", url)
    if name is None:
        _require_supported(url)
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if remote_section(name) not in dvc.settings)
    with editing_config(dvc.root / ".dvc" / "config") as config:
        core = config.setdefault(_as_spelled("core", config), {})
        core[_as_spelled("remote", core)] = name
        # A clone needs the URL too, if so far only this user's own settings have it.
        options = config.setdefault(_as_spelled(remote_section(name), config), {})
        options.setdefault(_as_spelled("url", options), written)


def _as_spelled(name: str, present: Iterable[str]) -> str:
    return {plain_name(spelling): spelling for spelling in present}.get(name, name)


def _require_supported(url: str) -> None:
    """DVC judges the URL, in a project of no value."""
    if url.splitlines() != [url]:
        raise UsageError(f"DVC's settings cannot hold {url!r}. Give the remote a plainer name.")
    if is_url(url):
        with tempfile.TemporaryDirectory(prefix="gm-") as folder:
            (Path(folder) / ".dvc").mkdir()
            run_dvc(
                Path(folder), "remote", "add", "goldens", urllib.parse.quote(os.fsencode(url), safe=string.punctuation)
            )


def _reloaded(root: Path) -> Dvc:
    dvc = Dvc.search(root)
    assert dvc is not None, "`dvc init` has succeeded"
    return dvc


def _add_lines(path: Path, wanted: tuple[str, ...]) -> None:
    data = path.read_bytes() if path.exists() else b""
    lines = data.removeprefix(codecs.BOM_UTF8).splitlines()
    if absent := [line for line in map(str.encode, wanted) if line not in lines]:
        end = b"\r\n" if b"\r\n" in data else b"\n"
        rewrite(path, end.join([*lines, *absent, b""]))

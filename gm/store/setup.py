"""Setting up DVC and git's ignore rules for a project. Whatever is already there is kept."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import re
import string
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from gm.config import Project
from gm.errors import UsageError
from gm.store.atomic import TEMPORARY_SUFFIX, write_atomically
from gm.store.dvc import Dvc, run_dvc
from gm.store.dvc_settings import is_url, remote_section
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
    with _editing(dvc.root / ".dvc" / "config") as lines:
        if name is None:
            _require_supported(url)
            stem, url = ("store", "store") if url == str(dvc.store_folder.root) else ("goldens", url)
            names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
            name = next(name for name in names if remote_section(name) not in dvc.settings)
            lines += [f"['remote \"{name}\"']", f"    url = {_quoted(url)}"]
        _set_default(lines, name)


def _require_supported(url: str) -> None:
    """DVC judges the URL, in a project of no value."""
    if re.search(r"[\r\n\ud800-\udfff]|'''", url):
        raise UsageError(f"DVC's settings cannot hold {url!r}. Give the remote a plainer name.")
    if is_url(url):
        with tempfile.TemporaryDirectory(prefix="gm-") as folder:
            (Path(folder) / ".dvc").mkdir()
            run_dvc(Path(folder), "remote", "add", "goldens", urllib.parse.quote(url, safe=string.punctuation))


def _quoted(value: str) -> str:
    return value if re.fullmatch(r"[^\s#,'\"]+", value) else f"'''{value}'''"


def _set_default(lines: list[str], name: str) -> None:
    core = next((at for at, line in enumerate(lines) if re.match(r"\s*\[\s*core\s*]", line, re.IGNORECASE)), None)
    setting = f"    remote = {_quoted(name)}"
    if core is None:
        lines[:0] = ["[core]", setting]
        return
    section = itertools.takewhile(lambda line: not line.lstrip().startswith("["), lines[core + 1 :])
    old = [at for at, line in enumerate(section, core + 1) if re.match(r"\s*remote\s*=", line, re.IGNORECASE)]
    if old:
        lines[old[0]] = setting
    else:
        lines.insert(core + 1, setting)


def _reloaded(root: Path) -> Dvc:
    dvc = Dvc.search(root)
    assert dvc is not None, "`dvc init` has succeeded"
    return dvc


def _add_lines(path: Path, wanted: tuple[str, ...]) -> None:
    with _editing(path) as lines:
        lines += [line for line in wanted if line not in lines]


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[list[str]]:
    """A file's lines, to change. Its line ends and encoding are kept, but no byte-order mark, which DVC refuses."""
    data = path.read_bytes() if path.exists() else b""
    before = [line.decode(errors="surrogateescape") for line in data.removeprefix(codecs.BOM_UTF8).splitlines()]
    lines = list(before)
    yield lines
    if lines != before:
        end = "\r\n" if b"\r\n" in data else "\n"
        write_atomically(path.resolve(), "".join(line + end for line in lines).encode(errors="surrogateescape"))

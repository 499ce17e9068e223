"""The files that DVC tracks, in the version that a commit names. The checkout has only today's."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gm.bisect.scratch import is_writable_place
from gm.config import GOLDENS
from gm.errors import StoreError
from gm.store.dvc_outputs import DvcOutput, is_dvc_file, outputs_of
from gm.store.git import files_at
from gm.store.objects import Objects
from gm.store.pointer import POINTER_SUFFIX
from gm.store.store import Store


class _ListedFile(msgspec.Struct):
    relpath: str
    md5: str


def link_dvc_inputs(store: Store, checkout: Path, commit: str, tree: Path) -> list[str]:
    """Link each version that the checkout lacks to DVC's copy, and return the names of those that have none.

    Nothing is downloaded, since the case may read none of it. A link to nowhere keeps today's version out.
    """
    if store.dvc is None:
        return []
    folders = [store.dvc.cache, *filter(None, (remote.folder for remote in store.dvc.remotes))]
    absent = []
    for pointer in filter(_names_inputs, map(Path, files_at(checkout, commit, "."))):
        today = _outputs(checkout / pointer)
        for output in _outputs(tree / pointer):
            name = Path(os.path.normpath(pointer.parent / output.name))
            if output in today and (checkout / name).exists():
                continue
            links = _links(name, output.md5, folders)
            for path, source in links.items():
                if is_writable_place(tree, path) and not os.path.lexists(tree / path):
                    (tree / path).parent.mkdir(parents=True, exist_ok=True)
                    (tree / path).symlink_to(source)
            if not all((tree / path).exists() for path in links):
                absent.append(name.as_posix())
    return absent


def _names_inputs(path: Path) -> bool:
    is_golden = path.name.endswith(POINTER_SUFFIX) and path.parent.parent.name == GOLDENS
    return is_dvc_file(path) and not is_golden


def _outputs(pointer: Path) -> list[DvcOutput]:
    """A commit with a broken pointer may still run."""
    try:
        return [output for output in outputs_of(pointer) if output.md5]
    except StoreError:
        return []


def _links(name: Path, md5: str, folders: Sequence[Objects]) -> dict[Path, Path]:
    """A folder is linked whole or not at all: with a part of its files, the case would fail for that reason."""
    source = _object(md5, folders)
    if not md5.endswith(".dir") or not source.exists():
        return {name: source}
    members = msgspec.json.decode(source.read_bytes(), type=list[_ListedFile])
    links = {name / member.relpath: _object(member.md5, folders) for member in members}
    return next(({name: path} for path in links.values() if not path.exists()), links)


def _object(md5: str, folders: Sequence[Objects]) -> Path:
    """The second layout is that of DVC 2."""
    places = [path for folder in folders for path in (folder.path(md5), folder.root / md5[:2] / md5[2:])]
    return next(filter(Path.exists, places), places[0])

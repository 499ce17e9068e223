"""Filling the cache from wherever a project has kept goldens: its remotes, then git's history of `.dvc/store`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from gm.errors import StoreError
from gm.store import remote as network
from gm.store.dvc import Dvc
from gm.store.format import md5_of
from gm.store.git import commits, read_blobs


def download(dvc: Dvc, hashes: Collection[str], *, from_git: bool) -> None:
    """A remote's failure is raised only if something is still absent. That an object is nowhere is not an error."""
    errors, remotes = [], [remote for remote in dvc.remotes if remote.folder is None]
    if not remotes and not from_git:
        return
    with dvc.lock("gm-fetch", "DVC's cache cannot be written"):  # of several workers, one fetches for all
        for remote in remotes:
            if absent := _absent(dvc, hashes):
                try:
                    network.fetch(dvc, remote, absent)
                except StoreError as error:
                    errors.append(error)
        if from_git and (absent := _absent(dvc, hashes)):
            _recover_from_git(dvc, absent)
        if errors and _absent(dvc, hashes):
            raise errors[0]


def _absent(dvc: Dvc, hashes: Collection[str]) -> set[str]:
    absent = {md5 for md5 in hashes if not dvc.cache.has(md5)}
    for md5 in absent:
        with contextlib.suppress(OSError):  # DVC would take a damaged object for a whole one
            dvc.cache.path(md5).unlink()
    return absent


def _recover_from_git(dvc: Dvc, hashes: Collection[str]) -> None:
    """An object that was ever committed is there, even if it has since been deleted or damaged."""
    edits = (edit for commit in commits(dvc.root, ".dvc/store") for edit in commit.edits)
    blobs = [edit.new for edit in edits if edit.new and "".join(edit.path.split("/")[-2:]) in hashes]
    try:
        for data in read_blobs(dvc.root, blobs).values():
            if (md5 := md5_of(data)) in hashes:
                dvc.cache.write(md5, data)
    except OSError as error:
        raise StoreError(f"DVC's cache cannot be written: {error}") from error

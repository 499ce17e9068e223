"""A commit's files in a scratch folder. It is no git worktree, so even a kill leaves no trace in the repository."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from gm.bisect import redirect
from gm.bisect.dvc_inputs import link_dvc_inputs
from gm.bisect.scratch import link, make_project
from gm.bisect.trials import CannotRun
from gm.store.git import SHORT_COMMIT, find_commit, git, git_variables
from gm.store.store import Store

# Settings that would run a hook, leave files out, or write to the repository.
_SETTINGS = (f"core.hooksPath={os.devnull}", "core.fsmonitor=", "core.sparseCheckout=false", "core.splitIndex=false")
_SUBMODULE = "160000"  # its mode in a git tree


def make_tree(store: Store, checkout: Path, commit: str, tree: Path) -> list[str]:
    """Write a commit, and link what git does not track. Returns the DVC inputs whose version is not on this machine."""
    repositories = _write_files(checkout, commit, tree, tree.with_suffix(".index"))
    make_project(tree / store.project.root.relative_to(checkout))
    absent = link_dvc_inputs(store, checkout, commit, tree)
    for repository in repositories:
        for name in _listed(repository, "ls-files", "-z", "--others", "--directory"):
            link(checkout, tree, (repository / name).relative_to(checkout))
    return absent


def import_variables(checkout: Path, tree: Path, root: Path, python_path: str) -> dict[str, str]:
    """The environment in which Python imports the project from the tree. `src` comes first, as it does for cases."""
    hook = tree.parent / "hook"
    hook.mkdir(exist_ok=True)
    shutil.copyfile(redirect.__file__, hook / "sitecustomize.py")
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(hook), str(root / "src"), python_path])),
        redirect.CHECKOUT_VARIABLE: str(checkout),
        redirect.TREE_VARIABLE: str(tree),
    }


def _write_files(repository: Path, commit: str, tree: Path, index: Path) -> list[Path]:
    """Returns the repository, and those of its submodules that the user has checked out."""
    tree.mkdir(exist_ok=True)
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    done = subprocess.run(
        ["git", *settings, "--work-tree", str(tree), "read-tree", "--reset", "-u", "--no-recurse-submodules", commit],
        cwd=repository,
        env={**git_variables(), "GIT_INDEX_FILE": str(index)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    index.unlink(missing_ok=True)
    if done.returncode:
        raise CannotRun(f"git could not write its files:\n{done.stderr.strip()}")
    repositories = [repository]
    for row in _listed(repository, "ls-tree", "-r", "-z", commit):
        about, name = row.split("\t", 1)
        mode, _, inner = about.split()
        if mode == _SUBMODULE and (repository / name / ".git").exists():
            if find_commit(repository / name, inner) is None:
                raise CannotRun(f"The submodule {name} lacks its commit {inner[:SHORT_COMMIT]}. Run `git fetch` there.")
            repositories += _write_files(repository / name, inner, tree / name, index)
    return repositories


def _listed(repository: Path, *arguments: str) -> list[str]:
    return [row for row in os.fsdecode(git(repository, *arguments) or b"").split("\0") if row]

"""The few things that gm asks of git. A project works without it, and then has no history.

An empty answer always means that nothing is there: whatever else goes wrong is an error.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gm.errors import StoreError, UsageError

OLDEST_GIT = "2.25"  # that of Ubuntu 20.04
SHORT_COMMIT = 10  # digits shown: enough for git to tell apart the commits of a very large repository
# Every option that a user's git configuration could turn another way is stated. `-c` lists what a merge itself changed.
_LOG = (
    "log -z --raw -c --root --full-history --topo-order --no-abbrev --no-renames --no-follow --no-color "
    "--no-show-signature --encoding=UTF-8 --format=%H%x1f%aI%x1f%an%x1f%s"
)
_SETTINGS = ("-c", "diff.relative=false")  # `--no-relative` came with git 2.28
_NOT_FOUND = 127  # a shell's exit code for a command that it cannot find


@dataclass(frozen=True)
class Edit:
    """What a commit did to one file: its blobs before and after, None where there was no file."""

    path: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Commit:
    id: str
    date: str
    author: str
    subject: str
    edits: list[Edit] = field(default_factory=list)


def git(folder: Path, *arguments: str, given: bytes = b"", no: Collection[int] = ()) -> bytes | None:
    """What git printed. None if it exits with a code in `no`, or if there is no repository that it can open.

    That suits work that can do without a repository. What reads the history calls `in_repository` too.
    """
    done = _run(folder, arguments, given)
    if done.returncode == 0:
        return done.stdout
    if done.returncode in no or _run(folder, ["rev-parse"]).returncode:
        return None
    raise StoreError(
        f"`git {arguments[0]}` failed in {folder}:\n{_complaint(done)}\n"
        f"gm needs git {OLDEST_GIT} or later, and a repository that passes `git fsck`."
    )


def in_repository(folder: Path) -> bool:
    """Whether a folder is in a repository. One that git cannot open, such as another user's, is an error."""
    done = _run(folder, ["rev-parse"])
    if done.returncode and _is_below_git_folder(folder):
        raise StoreError(f"git will not read this repository:\n{_complaint(done)}")
    return not done.returncode


def top_level(folder: Path) -> Path | None:
    printed = _read(folder, "rev-parse", "--show-toplevel")
    return Path(os.fsdecode(printed).rstrip("\n")).resolve() if printed else None


def head_commit(folder: Path) -> str | None:
    """None outside a repository, and before its first commit."""
    printed = _read(folder, "rev-parse", "--verify", "--quiet", "HEAD", no=[1])
    if printed is None:
        git(folder, "symbolic-ref", "HEAD")  # fails for a damaged branch, and not for a new one
    return printed.decode().strip() if printed else None


def listed_files(folder: Path, *options: str) -> list[Path]:
    """What `git ls-files` lists below a folder that is in a repository."""
    if (printed := git(folder, "ls-files", "-z", *options)) is None:
        raise StoreError(f"git could not list the files in {folder}. Run `git status` there to see why.")
    return [folder / os.fsdecode(name) for name in printed.split(b"\0") if name]


def tracked_files(folder: Path) -> set[Path] | None:
    """The files below a folder that are in git's index, or None outside a repository."""
    printed = _read(folder, "ls-files", "-z")
    return None if printed is None else {folder / name for name in os.fsdecode(printed).split("\0") if name}


def is_shallow(folder: Path) -> bool:
    return _read(folder, "rev-parse", "--is-shallow-repository") == b"true\n"


def require_history(folder: Path) -> None:
    if head_commit(folder) is None:
        raise UsageError(f"The history of goldens is kept by git, and {folder} is in no repository with a commit.")


def find_commit(folder: Path, revision: str) -> str | None:
    """The commit that a name such as HEAD~3 stands for, if this clone has it."""
    if revision.startswith("-"):  # `rev-parse` has `--end-of-options` only from git 2.30
        return None
    printed = _read(folder, "rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}", no=[1])
    return printed.decode().strip() if printed else None


def resolve(folder: Path, revision: str) -> str:
    """`find_commit`, for a name that a person gave."""
    require_history(folder)
    commit = find_commit(folder, revision)
    if commit is None:
        hint = (
            "This clone is shallow: run `git fetch --unshallow`." if is_shallow(folder) else "`gm log CASE` lists some."
        )
        raise UsageError(f"git knows no commit {revision!r}. {hint}")
    return commit


def merge_base(folder: Path, one: str, other: str) -> str:
    printed = _read(folder, "merge-base", resolve(folder, one), resolve(folder, other), no=[1])
    if not printed:
        raise UsageError(f"{one} and {other} share no commit in this clone. If it is shallow: `git fetch --unshallow`.")
    return printed.decode().strip()


def tested_commit(folder: Path) -> str | None:
    """HEAD, or the pull request's own commit if HEAD is the merge that GitHub makes to test it, and no clone has."""
    head = head_commit(folder)
    text = (_read(folder, "cat-file", "commit", head) or b"").decode(errors="replace") if head else ""
    merge = re.search(r"^parent (\w+)\nparent (\w+)\n.*?\n\nMerge \2 into \1$", text, re.DOTALL | re.MULTILINE)
    return merge[2] if merge else head


def was_on_branch(folder: Path, commit: str) -> bool:
    """Whether HEAD comes from a commit, or this branch stood at it before a rebase or an amend."""
    if (found := find_commit(folder, commit)) is None:
        return False
    if _read(folder, "merge-base", "--is-ancestor", found, "HEAD", no=[1]) is not None:
        return True
    branch = os.fsdecode(_read(folder, "symbolic-ref", "--quiet", "HEAD", no=[1]) or b"").strip()
    return bool(branch) and found.encode() in (_read(folder, "rev-list", "--walk-reflogs", branch, "--") or b"").split()


def files_at(folder: Path, commit: str, below: str) -> dict[str, str]:
    """A commit's blobs, by their path from `folder`."""
    rows = (row.split("\t", 1) for row in _fields(_read(folder, "ls-tree", "-r", "-z", commit, "--", below)) if row)
    return {path: about.split()[2] for about, path in rows}


def commits(folder: Path, *below: str) -> list[Commit]:
    """The ancestors of HEAD that changed a file below one of some paths, newest first."""
    found: list[Commit] = []
    head = head_commit(folder)
    fields = _fields(_read(folder, *_LOG.split(), head, "--", *below) if head else None)
    for text in fields:
        if (line := text.lstrip("\n")).startswith(":"):
            sides = line.count(":") + 1  # a mode and a blob for each parent, and for the commit itself
            blobs = [blob if blob.strip("0") else None for blob in line.split()[sides : 2 * sides]]
            found[-1].edits.append(Edit(next(fields), blobs[0], blobs[-1]))
        elif line:
            commit, date, author, subject = line.split("\x1f", 3)
            found.append(Commit(commit, date, author, subject))
    return found


def read_blobs(folder: Path, blobs: Iterable[str]) -> dict[str, bytes]:
    asked = "".join(f"{blob}\n" for blob in set(blobs)).encode()
    printed = (asked and _read(folder, "cat-file", "--batch", given=asked)) or b""
    found, at = {}, 0
    while at < len(printed):
        start = printed.index(b"\n", at) + 1
        blob, *about = printed[at:start].decode().split()
        if about == ["missing"]:
            raise StoreError(f"git lacks the file {blob} of this history. Run `git fsck`, or clone again.")
        found[blob] = printed[start : start + int(about[1])]
        at = start + len(found[blob]) + 1
    return found


def _read(folder: Path, *arguments: str, given: bytes = b"", no: Collection[int] = ()) -> bytes | None:
    """`git`, where a repository that cannot be opened is an error."""
    printed = git(folder, *arguments, given=given, no=no)
    if printed is None:
        in_repository(folder)
    return printed


def git_variables() -> dict[str, str]:
    """This process's, without those that would change what gm's commands mean.

    With GIT_LITERAL_PATHSPECS or its like, `*.py` would match nothing. A hook in a linked worktree gets GIT_DIR alone,
    with which git takes any folder for the top.
    """
    alone = () if "GIT_WORK_TREE" in os.environ else ("GIT_DIR",)
    return {name: value for name, value in os.environ.items() if not name.endswith("_PATHSPECS") and name not in alone}


def _run(folder: Path, arguments: Iterable[str], given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    command = ["git", *_SETTINGS, *arguments]
    try:
        return subprocess.run(command, cwd=folder, env=git_variables(), input=given, capture_output=True)
    except OSError as error:
        complaint = f"git cannot be started ({error.strerror}). Install git {OLDEST_GIT} or later."
        return subprocess.CompletedProcess(command, _NOT_FOUND, b"", complaint.encode())


def _complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    return done.stderr.decode(errors="replace").strip() or f"It exited with {done.returncode}."


def _is_below_git_folder(folder: Path) -> bool:
    """Searches as git does. git's own words are the same for a damaged repository as for none."""
    ceilings = [Path(name) for name in os.environ.get("GIT_CEILING_DIRECTORIES", "").split(os.pathsep)]
    for above in (folder, *folder.parents):
        if above != folder and above in ceilings:
            break
        if os.path.isfile(above / ".git") or os.path.isdir(above / ".git/objects"):  # noqa: PTH112, PTH113
            return True
        if os.path.ismount(above):
            break
    return False


def _fields(printed: bytes | None) -> Iterator[str]:
    return iter((printed or b"").decode(errors="replace").split("\0"))

"""Follows a page of the manual as its reader would, and checks that gm prints what the page shows.

To run the whole tutorial in a new folder, with the `gm` that is on PATH:

    python tests/support/tutorial.py

A `python` block is saved under the name in its first line, and a `diff` block edits the file in its first line. In a
`console` block, a command must exit with 1 if the page shows FAIL or REFUSED, and otherwise with 0. Other blocks are
not run.
"""

import doctest
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text(encoding="utf-8")
MACHINE = re.compile(r"cpu[- ]\w+(-|, )torch ?\d+(\.\d+)+|\b[0-9a-f]{8}\b")  # or a revision's hash
NUMBER = re.compile(r"-?\d+([.,]\d+)*(e[-+]\d+)?")


def sections(page, *titles):
    by_title = {part.partition("\n")[0]: part for part in page.split("\n## ")}
    return "\n".join(by_title[title] for title in titles)


FIRST_STEPS = sections(TUTORIAL, "Record", "Break", "Accept")


def follow(text, folder, gm=("gm",)):
    """`gm` is the command that starts gm."""
    blocks = re.findall(r"^```(python|diff|console)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert any(kind == "console" for kind, _ in blocks), "nothing to run"
    for kind, block in blocks:
        if kind == "console":
            for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                _run(*entry.split("\n", 1), folder, gm)
        else:
            path = folder / re.match(r"# (\S+)\n", block)[1]
            path.write_text(block if kind == "python" else _patched(path.read_text(), block))


def is_shown(printed, shown):
    """`...` stands for any text. Machine names may differ, and so may the numbers of an indented line."""
    return doctest.OutputChecker().check_output(_portable(shown), _portable(printed), doctest.ELLIPSIS)


def _portable(output):
    lines = (MACHINE.sub("MACHINE", line.rstrip()) for line in output.splitlines() if line.strip())
    return "".join((NUMBER.sub("N", line) if line.startswith(" ") else line) + "\n" for line in lines)


def _patched(text, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] == sign) for sign in "-+")
    assert text.count(old) == 1, old
    return text.replace(old, new)


def _run(command, shown, folder, gm):
    program, *arguments = shlex.split(command, comments=True)
    done = subprocess.run(
        [*{"gm": gm, "pytest": (sys.executable, "-m", "pytest")}.get(program, [program]), *arguments],
        cwd=folder,
        env=os.environ | {"GM_DEVICE": "cpu"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    print(f"$ {command}\n{done.stdout}", end="")
    assert done.returncode == (1 if re.search(r"^(FAIL|REFUSED) ", shown, re.MULTILINE) else 0), (
        done.stdout + done.stderr
    )
    assert is_shown(done.stdout, shown), f"`{command}` printed:\n{done.stdout}\nThe page shows:\n{shown}"


if __name__ == "__main__":
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "Reader", f"GIT_{role}_EMAIL": "reader@example.invalid"}
    with tempfile.TemporaryDirectory() as new:
        follow(TUTORIAL, Path(new))
    print("The tutorial ran as it is written.")

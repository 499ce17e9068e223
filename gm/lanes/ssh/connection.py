"""Starting the agent through the user's own ssh. No option here bears on how a host's key is checked."""

from __future__ import annotations

import contextlib
import json
import os
import select
import shlex
import shutil
import subprocess
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from gm.lanes import portable
from gm.lanes.portable import LOG_LINES, LaneError
from gm.lanes.portable.wire import PATIENCE, Wire

_MODULES = ("__init__", "wire", "processes", "mirror", "environment", "agent")  # each imports only earlier ones
_READY, _NO_PYTHON = "gm: ready for the agent", "gm: there is no Python"
_PARTING_SECONDS = 10  # for the agent to end its shards, which get 5, and to remove its files
_LOADER = f"""
import json, os, sys, types, zlib
os.write(1, b"{_READY}")
inflate, text = zlib.decompressobj(), b""
while not inflate.eof:
    text += inflate.decompress(os.read(0, 1) or sys.exit(1))
for name, source in json.loads(text.decode()):
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
module.main()
"""
# In braces, so that the shell has read all of it before any of it runs.
_SCRIPT = """{{
for python in python3 python {own}; do
  if "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 6))' </dev/null >/dev/null 2>&1; then
    exec "$python" -I -c {loader}
  fi
done
echo {no_python}; exit 1
}}
"""
_HINTS = {
    "REMOTE HOST IDENTIFICATION HAS CHANGED": "Its host key has changed. Find out why before you trust the new one.",
    "Host key verification failed": "Its host key is not known. Run `ssh {host}` once, and check its fingerprint.",
    "Permission denied": "Without a terminal, ssh cannot ask for a password. Give it a key, as `ssh-add` does.",
}


class Connection:
    """A running agent. `python` is the lane's own, which serves where the machine has no other."""

    def __init__(self, host: str, python: str, log: Path, tell: Callable[[str], None]) -> None:
        self._host, self._log = host, log
        if (ssh := shutil.which("ssh")) is None:
            raise LaneError("It runs over ssh, and there is no `ssh` on PATH here. Install OpenSSH's client.")
        may_ask = os.isatty(0) and os.isatty(2)
        if may_ask:
            tell(f"connecting to {host}. If ssh asks for a password or about a host key, answer it here.")
        options = ["-T", "-o", "RemoteCommand=none", *([] if may_ask else ["-o", "BatchMode=yes"])]
        with log.open("ab") as errors:
            self._ssh = subprocess.Popen(
                # Ctrl-C at the terminal must not end ssh, which has yet to bring back what is finished. The far login
                # shell may be of any kind, so it is given one word, and the script comes as input.
                ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh", ssh, *options, "--", host, "sh"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                start_new_session=not may_ask,  # a jump host's ssh gets no BatchMode, and must find no terminal
            )
        assert self._ssh.stdin is not None and self._ssh.stdout is not None
        self._input, self._output = self._ssh.stdin, self._ssh.stdout
        try:
            self._write(_script(python).encode())
            self._await_loader(None if may_ask else time.monotonic() + PATIENCE)
            self._write(_agent())
        except BaseException:
            self._end(0)
            raise
        self.wire = Wire(self._output.fileno(), self._input.fileno())

    def close(self, *, patiently: bool) -> None:
        self.wire.close()
        self._end(_PARTING_SECONDS * patiently)

    def complaint(self) -> str:
        """What ssh, the far shell and the agent printed."""
        return "\n".join(self._log.read_text(errors="replace").strip().splitlines()[-LOG_LINES:])

    def _end(self, seconds: float) -> None:
        self._input.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._ssh.wait(seconds)
        finally:
            self._ssh.terminate()  # on which it restores the terminal, if it was asking for a password
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._ssh.wait(_PARTING_SECONDS)
            self._ssh.kill()
            self._ssh.wait()

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # the next read finds out why
            while data:
                data = data[os.write(self._input.fileno(), data) :]

    def _await_loader(self, deadline: float | None) -> None:
        """Skips whatever the login shell prints."""
        printed = b""
        while _READY.encode() not in printed:
            if not select.select([self._output], [], [], deadline and max(0, deadline - time.monotonic()))[0]:
                raise self._failure(f"It did not answer within {PATIENCE} seconds.")
            if not (more := self._output.read(select.PIPE_BUF)):
                self._end(_PARTING_SECONDS)
                if _NO_PYTHON.encode() in printed:
                    raise LaneError(
                        f"{self._host} has no `python3` of version 3.6 or later on the PATH of `ssh {self._host}`. "
                        "Install one, or give the lane's `python` as a full path."
                    )
                raise self._failure(printed.decode(errors="replace").strip())
            printed += more

    def _failure(self, detail: str) -> LaneError:
        said = self.complaint()
        hints = (hint for sign, hint in _HINTS.items() if sign in said)
        hint = next(hints, "Check that `ssh {host} true` works.").format(host=self._host)
        return LaneError("\n".join(filter(None, [f"ssh could not start gm on {self._host}. {hint}", said, detail])))


def _script(python: str) -> str:
    paths = [python, f"{python}/bin/python"] if python else []
    own = " ".join(f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path) for path in paths)
    return _SCRIPT.format(own=own, loader=shlex.quote(_LOADER), no_python=shlex.quote(_NO_PYTHON))


def _agent() -> bytes:
    folder = Path(portable.__file__).parent
    sources = [
        (f"{portable.__name__}.{name}".removesuffix(".__init__"), (folder / f"{name}.py").read_text(encoding="utf-8"))
        for name in _MODULES
    ]
    return zlib.compress(json.dumps(sources).encode())

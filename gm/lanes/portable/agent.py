"""The far side of an ssh lane. It takes the working tree, runs the shards, and sends back the files that they write.

1. The caller sends `open`. The agent answers with the files of unfinished runs, then `opened`.
2. The caller sends `remove`, `file` and `link` for the tree, `keep` for the run's own files, then `start`.
3. The agent sends `started`, then `file`, `log` and `ended` as the shards work, then `done`. `stop` cuts that short.
4. The caller sends `bye`, and only then is the run's folder removed.

Whatever goes wrong here is sent as `failed`. The shards end with the connection.
"""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from gm.lanes.portable import LaneError
from gm.lanes.portable.environment import Builder, EnvironmentSpec, cache_folder, try_lock
from gm.lanes.portable.mirror import Mirror, from_wire, listing_hash, to_wire
from gm.lanes.portable.processes import Processes, interpreter, shard_commands
from gm.lanes.portable.wire import CHUNK, PATIENCE, Lost, Wire

_POLL_SECONDS = 0.2  # as the caller's
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ADVICE_WHEN_FULL = "Make room there, or give the lane an `ssh-folder` on another disk."


def main() -> None:
    wire = Wire(0, 1)
    with contextlib.suppress(Lost), contextlib.ExitStack() as stack:
        try:
            _Session(wire, wire.receive(), stack).serve()
        except LaneError as error:
            wire.send("failed", text=str(error))
        except OSError as error:
            advice = _ADVICE_WHEN_FULL if error.errno in _FULL else "Check the lane's `ssh-folder`."
            wire.send("failed", text=f"A file could not be read or written: {error}. {advice}")
    wire.close()


class _Session:
    def __init__(self, wire: Wire, opening: SimpleNamespace, stack: contextlib.ExitStack) -> None:
        """What it holds is released when the stack closes."""
        self._wire, self._opening = wire, opening
        self._cache = (Path(opening.folder).expanduser() if opening.folder else cache_folder()).resolve()
        self._checkout = self._cache / "checkouts" / opening.checkout
        self._mirror = Mirror(_free_slot(self._checkout, stack).resolve())
        self._root = self._mirror.tree / from_wire(opening.root)
        self._run = self._mirror.tree / from_wire(opening.runs) / from_wire(opening.run)
        self._stopped, self._acknowledged = threading.Event(), threading.Event()

    def serve(self) -> None:
        old_runs = self._send_unfinished()
        listing = self._mirror.listing()
        is_same = listing_hash(listing) == self._opening.listing
        self._wire.send("opened", root=to_wire(str(self._root)), listing=None if is_same else listing)
        start = self._receive_tree()
        for folder in old_runs:
            shutil.rmtree(folder, ignore_errors=True)
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: self._stopped.set())
        try:
            commands = self._commands(start)
            outbox = _Outbox(self._wire, self._run)
            outbox.skip_all()
            shards = Processes(commands, self._run, self._root)
        except BaseException:
            shutil.rmtree(self._run, ignore_errors=True)
            raise
        self._follow(shards, len(commands), outbox)
        self._wire.send("done")
        listener.join(PATIENCE)
        if self._acknowledged.is_set():  # otherwise the next run fetches what did not arrive
            shutil.rmtree(self._run, ignore_errors=True)

    def _send_unfinished(self) -> "list[Path]":
        """Send what earlier runs finished after their connection was lost. Returns the runs that can then go."""
        needless = []
        for slot in self._checkout.iterdir():
            for run in (slot / self._mirror.tree.name / from_wire(self._opening.runs)).glob("*/order.json"):
                with contextlib.suppress(FileNotFoundError):  # another session has just removed it
                    known = self._opening.unfinished.get(to_wire(run.parent.name))
                    if known is not None:
                        _Outbox(self._wire, run.parent).send_work(set(known))
                    if known is not None or time.time() - run.stat().st_mtime > self._opening.kept_seconds:
                        needless.append(run.parent)
        return needless

    def _receive_tree(self) -> SimpleNamespace:
        while True:
            message = self._wire.receive()
            if message.kind == "remove":
                for name in message.names:
                    self._mirror.remove(name)
            elif message.kind == "file":
                self._mirror.receive(self._wire, message.name, is_executable=message.is_executable)
            elif message.kind == "link":
                self._mirror.link(message.name, message.target)
            elif message.kind == "keep":
                path = self._run / from_wire(message.name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(message.body)
            else:
                break
        self._mirror.save()
        if self._mirror.aside.exists():
            self._note(f"files that gm had not put there were in the way, and are now in {self._mirror.aside}")
        return message

    def _commands(self, start: SimpleNamespace) -> "list[list[str]]":
        code = self._mirror.tree / from_wire(start.code)
        os.environ["GIT_CEILING_DIRECTORIES"] = str(self._checkout)  # a repository above it is not the project's
        os.environ.update(start.env)
        if start.recipe:
            builder = Builder(self._root, self._cache, _find_uv, lambda to: _copy(code, to), self._note, self._sleep)
            python = str(builder.python(EnvironmentSpec(*start.recipe)))
        else:
            python = interpreter(start.python or "python3", self._root)
        return shard_commands(start.launcher, python, self._root, code, self._run, start.shards)

    def _follow(self, shards: Processes, count: int, outbox: "_Outbox") -> None:
        running = set(range(1, count + 1))
        try:
            self._wire.send("started")
            while running and not self._stopped.wait(_POLL_SECONDS):
                endings = {shard: shards.ending(shard) for shard in running}
                outbox.send_all()  # between the two, so that all of a shard's files arrive before its end does
                for shard in filter(endings.get, endings):
                    running.remove(shard)
                    is_full = shutil.disk_usage(self._run).free < CHUNK
                    self._wire.send("ended", shard=shard, how=f"{endings[shard]}" + ", on a full disk" * is_full)
        finally:
            with contextlib.suppress(OSError):
                (self._run / "stop").touch()
            shards.cancel()
        outbox.send_all()

    def _listen(self) -> None:
        with contextlib.suppress(Lost):
            while self._wire.receive().kind != "bye":
                self._stopped.set()
            self._acknowledged.set()
        self._stopped.set()
        self._wire.close()

    def _sleep(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise Lost

    def _note(self, text: str) -> None:
        self._wire.send("note", text=text)


class _Outbox:
    """Sends each file of a run's folder when it is new or has changed, and each log as it grows."""

    def __init__(self, wire: Wire, run: Path) -> None:
        self._wire, self._run = wire, run
        self._stamps: dict[Path, tuple[int, int, int]] = {}
        self._offsets: dict[Path, int] = {}

    def skip_all(self) -> None:
        self._stamps = {path: _stamp(path) for path in self._files()}

    def send_all(self) -> None:
        for path in self._files():
            with contextlib.suppress(FileNotFoundError):
                stamp = _stamp(path)
                if self._stamps.get(path) != stamp:
                    self._stamps[path] = stamp
                    self._send(path)

    def send_work(self, known: "set[str]") -> None:
        for path in self._files():
            if path.parent.name in ("done", "pending") and self._name(path) not in known:
                self._send(path)

    def _files(self) -> "list[Path]":
        """Outcomes are listed first and sent last, so that none arrives before the files that it names."""
        outcomes = sorted(self._run.glob("done/*.json"))
        others = [Path(folder, name) for folder, _, names in os.walk(self._run) for name in names]
        return [p for p in others if p.parent != self._run / "done" and p.suffix != ".gm-tmp"] + outcomes

    def _send(self, path: Path) -> None:
        fields = {"run": to_wire(self._run.name), "name": self._name(path)}
        with path.open("rb") as file:
            if path.suffix != ".log":
                self._wire.send_file(file, **fields)
                return
            file.seek(self._offsets.get(path, 0))
            for _ in range(file.tell(), path.stat().st_size, CHUNK):
                self._wire.send("log", file.read(CHUNK), **fields)
            self._offsets[path] = file.tell()

    def _name(self, path: Path) -> str:
        return to_wire(path.relative_to(self._run).as_posix())


def _stamp(path: Path) -> "tuple[int, int, int]":
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns


def _free_slot(checkout: Path, stack: contextlib.ExitStack) -> Path:
    """The first copy of a checkout that no other run is using. It is held until the stack closes."""
    checkout.mkdir(mode=0o700, parents=True, exist_ok=True)
    slots = (checkout / str(number) for number in itertools.count(1))
    while True:
        slot = next(slots)
        slot.mkdir(exist_ok=True)
        if try_lock(stack.enter_context((slot / "lock").open("a"))):
            return slot


def _find_uv() -> str:
    """Also where its installers put it, since a shell that ssh starts often has a bare PATH."""
    usual = [Path.home() / ".local/bin", Path.home() / ".cargo/bin", Path(sys.executable).parent]
    found = shutil.which("uv", path=os.pathsep.join([os.environ.get("PATH", os.defpath), *map(str, usual)]))
    if found is None:
        raise LaneError(
            "A lane with `requirements` needs uv, and there is none on PATH or in ~/.local/bin. Install it there "
            "(`python3 -m pip install --user uv`), or give the lane a `python` in place of `requirements`."
        )
    return found


def _copy(code: Path, packages: Path) -> None:
    for path in code.glob("gm*/**/*"):
        if path.is_file() and "__pycache__" not in path.parts:
            copy = packages / path.relative_to(code)
            copy.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                copy.unlink()  # it may be a hard link into uv's cache
            shutil.copyfile(path, copy)

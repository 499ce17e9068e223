"""Shards on another machine. Their files are copied into the run's folder here, as if they shared it."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace

import msgspec

from gm.config import Lane, Project
from gm.lanes.build import recipe_of
from gm.lanes.portable import LaneError
from gm.lanes.portable.mirror import from_wire, listing_hash, to_wire
from gm.lanes.portable.wire import PATIENCE, Lost
from gm.lanes.protocol import Order, RunFolder
from gm.lanes.resume import KEPT_SECONDS
from gm.lanes.snapshot import digest
from gm.lanes.ssh.connection import Connection
from gm.lanes.ssh.working_tree import WorkingTree, is_executable

_FAR_PYTHON = ">=3.10"  # any that gm runs on, so that uv takes one that is there before it downloads one


class SshShards:
    """Call `open`, then `start`, and at last `cancel`, however they ended."""

    def __init__(self, project: Project, lane: Lane, run: RunFolder, code: Path, tell: Callable[[str], None]) -> None:
        self._project, self._lane, self._run, self._tell = project, lane, run, tell
        self._recipe = recipe_of(lane, _FAR_PYTHON) if lane.requirements else None
        with self._explained():
            self._tree = WorkingTree.of(project, lane.send, code)
        self._listing = {name: source.contents for name, source in self._tree.sources.items()}
        self._folders = {to_wire(run.path.name): run.path}  # those that the agent may write to
        self._endings: dict[int, str] = {}
        self._follower: threading.Thread | None = None
        self._is_done = False  # both sides have taken their leave
        self._loss: str | None = None  # how the shards ended that the agent did not report
        self._connection = Connection(lane.ssh, lane.python, run.path / "ssh.log", tell)
        self._wire = self._connection.wire

    def open(self, unfinished: Sequence[RunFolder]) -> None:
        """Claim a copy of the tree, and fetch what these runs had finished there when their connection was lost."""
        self._folders |= {to_wire(old.path.name): old.path for old in unfinished}
        root = self._project.root
        name = re.sub(r"[^\w-]", "_", root.name, flags=re.ASCII)
        with self._explained():
            self._wire.send(
                "open",
                folder=self._lane.ssh_folder,
                checkout=f"{name}-{digest(platform.node().encode(), os.fsencode(root))}",
                root=self._tree.root,
                runs=f"{self._tree.scratch}/runs",
                run=to_wire(self._run.path.name),
                listing=listing_hash(self._listing),
                unfinished={to_wire(old.path.name): list(map(_name, old.path.glob("*/*"))) for old in unfinished},
                kept_seconds=KEPT_SECONDS,
            )
            self._opened = self._receive_until("opened")

    def start(self, order: Order) -> None:
        far_order = msgspec.structs.replace(order, root=self._opened.root)
        with self._explained():
            if self._opened.listing is not None:
                self._send_changes(self._opened.listing)
            self._wire.send("keep", msgspec.json.encode(far_order), name=self._run.order.name)
            for path in self._run.outcomes(kept=True):
                self._wire.send("keep", path.read_bytes(), name=_name(path))
            self._wire.send(
                "start",
                code=self._tree.code,
                launcher=self._lane.launcher,
                python=self._lane.python,
                recipe=self._recipe,
                env=self._lane.env if self._recipe else {},
                shards=order.shards,
            )
            self._receive_until("started")
        for shard in range(1, order.shards + 1):
            self.log(shard).touch()
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()

    def log(self, shard: int) -> Path:
        return self._run.path / f"shard-{shard}.log"

    def ending(self, shard: int) -> str | None:
        loss = self._loss  # first, as it is set after the last ending
        return self._endings.get(shard, loss)

    def cancel(self) -> None:
        """End the shards, and wait for what they had finished. A second Ctrl-C leaves that to the next run."""
        try:
            if self._follower is not None:
                with contextlib.suppress(Lost):
                    self._wire.send("stop")
                self._follower.join(PATIENCE)
        finally:
            self._follower = None
            self._connection.close(patiently=self._is_done)

    def _send_changes(self, theirs: dict[str, str]) -> None:
        changed = {name: source for name, source in self._tree.sources.items() if theirs.get(name) != source.contents}
        if changed:
            size = sum(source.path.stat().st_size for source in changed.values() if source.link is None)
            files = f"{len(changed)} file{'s' * (len(changed) > 1)}"
            self._tell(f"sending {files} ({size / 1e6:.1f} MB) to {self._lane.ssh}:{self._opened.root}")
        self._wire.send("remove", names=sorted(theirs.keys() - self._listing.keys()))
        for name, source in changed.items():
            if source.link is not None:
                self._wire.send("link", name=name, target=source.link)
                continue
            with source.path.open("rb") as file:
                self._wire.send_file(file, name=name, is_executable=is_executable(source.path))

    def _follow(self) -> None:
        try:
            self._receive_until("done")
            self._wire.send("bye")
            self._is_done, self._loss = True, f"was stopped on {self._lane.ssh}"
        except Lost:
            with contextlib.suppress(OSError):
                for path in self._run.path.glob("shard-*.log"):
                    with path.open("a", encoding="utf-8") as log:
                        print(self._connection.complaint(), file=log)
            self._loss = f"lost its connection to {self._lane.ssh}"
        except Exception as error:  # or the run would wait for ever
            self._loss = f"could not be followed ({error})"

    def _receive_until(self, kind: str) -> SimpleNamespace:
        while (message := self._wire.receive()).kind != kind:
            if message.kind == "failed":
                raise LaneError(f"On {self._lane.ssh}: {message.text}")
            if message.kind == "note":
                self._tell(message.text)
            elif message.kind == "ended":
                self._endings[message.shard] = message.how
            elif message.kind == "file":
                self._wire.receive_file(self._path(message))
            elif message.kind == "log":
                with self._path(message).open("ab") as log:
                    log.write(message.body)
        return message

    def _path(self, message: SimpleNamespace) -> Path:
        name = Path(from_wire(message.name))
        if message.run not in self._folders or name.is_absolute() or ".." in name.parts:
            raise LaneError(f"{self._lane.ssh} sent a file that is not of this run: {name}")
        return self._folders[message.run] / name

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Lost as error:
            with contextlib.suppress(Lost):  # an agent that fails hangs up, after it has said why
                self._receive_until("done")
            told = f"The connection to {self._lane.ssh} was lost.\n{self._connection.complaint()}"
            raise LaneError(told.strip()) from error
        except OSError as error:
            advice = 'To leave a file out, give the lane `send = ["!PATH"]`.'
            raise LaneError(f"A file here could not be read or written: {error}. {advice}") from error


def _name(path: Path) -> str:
    """Of a file in a subfolder of a run's folder."""
    return to_wire(f"{path.parent.name}/{path.name}")

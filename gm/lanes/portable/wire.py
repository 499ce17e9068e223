"""Messages and files over a pair of pipes. Each side notices when the other has fallen silent."""

import contextlib
import hashlib
import json
import os
import select
import struct
import threading
import time
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

CHUNK = 2**20  # bytes: bounds the memory that a file takes, and keeps the cost of a message small beside it
PATIENCE = 60  # seconds: outlasts a change of Wi-Fi, and frees a GPU soon after a laptop is closed
_PULSE = PATIENCE / 6  # seconds between signs of life, so that several must go missing
_SIZES = struct.Struct(">II")  # of a message's fields, and of its body
_GRANULARITY = 1  # seconds between looks at the clock while a pipe is idle


class Lost(Exception):
    """The other side is gone."""


class Wire:
    def __init__(self, incoming: int, outgoing: int) -> None:
        self._in, self._out = incoming, outgoing
        self._sending, self._closed = threading.Lock(), threading.Event()
        os.set_blocking(outgoing, False)
        threading.Thread(target=self._pulse, daemon=True).start()

    def close(self) -> None:
        """Nothing is sent after this returns."""
        self._closed.set()
        with self._sending:
            pass

    def send(self, kind: str, body: bytes = b"", **fields: object) -> None:
        head = zlib.compress(json.dumps(dict(fields, kind=kind)).encode())
        left = memoryview(_SIZES.pack(len(head), len(body)) + head + body)
        with self._sending:
            while left:
                self._wait(writing=True)
                try:
                    left = left[os.write(self._out, left) :]
                except BlockingIOError:
                    continue
                except OSError as error:
                    raise Lost from error

    def receive(self) -> SimpleNamespace:
        """The next message: its fields, its `kind` and its `body`."""
        while True:
            head, body = map(self._read, _SIZES.unpack(self._read(_SIZES.size)))
            message = SimpleNamespace(body=body, **json.loads(zlib.decompress(head).decode()))
            if message.kind != "alive":
                return message

    def send_file(self, file: BinaryIO, **fields: object) -> None:
        self.send("file", b"", **fields)
        for chunk in iter(lambda: file.read(CHUNK), b""):
            self.send("chunk", chunk)
        self.send("chunk")

    def receive_file(self, path: Path, *, is_executable: bool = False) -> str:
        """Write the file that a `file` message announced, whole or not at all. Returns the hash of its bytes."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial, hashed = path.with_name(f".{os.urandom(8).hex()}.gm-tmp"), hashlib.sha256()
        try:
            with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o777 if is_executable else 0o666), "wb") as file:
                for chunk in iter(self._chunk, b""):
                    file.write(chunk)
                    hashed.update(chunk)
            partial.replace(path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        return hashed.hexdigest()

    def _chunk(self) -> bytes:
        message = self.receive()
        if message.kind != "chunk":
            raise Lost
        return message.body

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            self._wait(writing=False)
            try:
                more = os.read(self._in, size - len(data))
            except BlockingIOError:
                continue
            except OSError as error:
                raise Lost from error
            if not more:
                raise Lost
            data += more
        return bytes(data)

    def _wait(self, *, writing: bool) -> None:
        deadline = time.monotonic() + PATIENCE
        while not self._closed.is_set() and time.monotonic() < deadline:
            if any(select.select([] if writing else [self._in], [self._out] if writing else [], [], _GRANULARITY)):
                return
        raise Lost

    def _pulse(self) -> None:
        while not self._closed.wait(_PULSE):
            with contextlib.suppress(Lost):
                self.send("alive")

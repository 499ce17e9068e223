"""Being asked to stop, as a CI job is at its time limit."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from gm.cli import journal

INTERRUPTED = 130  # the exit code, as a shell reports Ctrl-C
_PATIENCE_SECONDS = 2  # GitHub Actions kills a job 2.5 s after its SIGTERM


@contextlib.contextmanager
def stoppable(last_words: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Inside, SIGTERM and SIGHUP interrupt as Ctrl-C does. A signal that is ignored, as under `nohup`, stays so.

    Python runs a handler only between instructions, so a kernel that hangs would never be interrupted. Then a thread
    calls `last_words`, with standard output as it is now, and ends the process.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    known = (getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))
    before = {n: old for n in known if (old := signal.getsignal(n)) in (signal.SIG_DFL, signal.default_int_handler)}
    heard, stdout = threading.Event(), (sys.stdout, os.dup(1))
    reader, writer = socket.socketpair()

    def interrupt(number: int, frame: FrameType | None) -> None:
        heard.set()
        raise KeyboardInterrupt

    def watch() -> None:
        with reader:
            while numbers := reader.recv(1):
                if woken >= 0:  # whoever had the wake-ups before still gets them
                    with contextlib.suppress(OSError):
                        os.write(woken, numbers)
                if numbers[0] in before and not heard.wait(_PATIENCE_SECONDS):
                    try:
                        sys.stdout = stdout[0]
                        os.dup2(stdout[1], 1)
                        last_words()
                        journal.note(journal.Finished(INTERRUPTED))
                    finally:
                        os._exit(INTERRUPTED)

    writer.setblocking(False)
    woken = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    (listener := threading.Thread(target=watch, daemon=True)).start()
    for number in before:
        signal.signal(number, interrupt)

    def restore() -> None:
        while before:
            signal.signal(*before.popitem())
            signal.set_wakeup_fd(woken)

    if hasattr(os, "register_at_fork"):  # or the SIGTERM that ends a pool's worker would be taken for this process's
        os.register_at_fork(after_in_child=restore)
    try:
        yield
    finally:
        heard.set()
        restore()
        signal.set_wakeup_fd(woken)
        if listener.is_alive():  # not in a case's fork
            writer.shutdown(socket.SHUT_WR)
            listener.join()  # a signal that it has not confirmed would be sent again, and kill the process as it exits
        writer.close()
        os.close(stdout[1])

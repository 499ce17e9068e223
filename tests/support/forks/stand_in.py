"""A child that has a fork run its command, passes signals on to it, and ends as it ended.

It runs for each command, so it imports only what is built in: `socket` and `signal` would triple its start-up.
"""

import _signal
import _socket
import marshal
import os
import resource
import sys

PASSED_ON = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGUSR1, _signal.SIGUSR2)


def main(address, *command):
    inherited = [int(name) for name in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{name}")]  # noqa: PTH110, PTH208
    server = _socket.socket(_socket.AF_UNIX)
    server.connect(address)
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in inherited)
    server.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    os.umask(mask := os.umask(0))
    server.sendall(marshal.dumps((command, os.getcwd(), dict(os.environ), mask, inherited)))  # noqa: PTH109
    answers = os.fdopen(server.fileno(), "rb", closefd=False)
    fork = int(answers.readline())
    if not fork:
        os.execv(command[0], command)
    for number in PASSED_ON:
        _signal.signal(number, lambda number, _: os.kill(fork, number))
    code = int(answers.readline())
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != _signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])

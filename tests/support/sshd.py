"""A real sshd on loopback, with keys and settings of its own. A folder stands for the far machine's home."""

import contextlib
import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from forks import launch
from troubles import add_lanes, wait_for

SSHD = shutil.which("sshd", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
SSH = shutil.which("ssh")
SERVER = """
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
PidFile none
StrictModes no
UsePAM no
PermitUserRC no
PasswordAuthentication no
KbdInteractiveAuthentication no
SetEnv HOME={folder}
ForceCommand exec /bin/sh {folder}/login
"""
CLIENT = """
Host far
    HostName 127.0.0.1
    Port {port}
    User {user}
    IdentityFile {folder}/user
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {home}/known_hosts
    GlobalKnownHostsFile /dev/null
"""


@dataclass
class Far:
    """One test's view of the server: its `ssh`, which knows the host `far`, and its home there."""

    server: Path
    port: int
    home: Path

    def set_up(self):
        (self.home / "bin").mkdir(parents=True)
        self.configure()
        self.trust("host")
        self.login("")
        ssh = self.home / "bin/ssh"
        ssh.write_text(f'#!/bin/sh\nexec {SSH} -F {self.home}/config "$@"\n')
        ssh.chmod(0o755)
        return self

    def configure(self, first=""):
        settings = CLIENT.format(port=self.port, user=getpass.getuser(), folder=self.server, home=self.home)
        (self.home / "config").write_text(first + settings)

    def trust(self, key):
        line = f"[127.0.0.1]:{self.port} {(self.server / f'{key}.pub').read_text()}" if key else ""
        (self.home / "known_hosts").write_text(line)

    def login(self, lines):
        """What the far shell does first. It always prints a banner, with no newline at its end."""
        variables = fork_settings() | {"HOME": self.home}
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        start = f"export {exports}; cd; printf 'Welcome\\n\\377 to far'"
        (self.server / "login").write_text(f'{start}\n{lines}\nexec /bin/sh -c "$SSH_ORIGINAL_COMMAND"\n')

    def add_lane(self, project, more=""):
        """Its launcher makes each shard a fork, which saves importing torch."""
        shard, folder = [sys.executable, "", "supervisor", "", ""], os.environ.get(launch.SERVERS)
        fork = ["env", f"HOME={Path.home()}", *map(str, launch.as_fork(shard, folder)[: -len(shard)])]
        launcher = fork if folder else []
        lane = f'ssh = "far"\npython = "{sys.executable}"\nlauncher = {json.dumps(launcher)}'
        add_lanes(project, f"[tool.gm.lanes.far]\n{lane}\n{more}")

    def trees(self):
        return sorted(self.home.glob(".cache/gm/checkouts/*/*/tree"))


def fork_settings():
    """The variables that a process must share with the fork server, to become a fork."""
    sys.modules.setdefault("launch", launch)  # the name by which the server, a script, imports it
    from forks.server import start_settings

    return start_settings(os.environ) | {launch.SERVERS: os.environ.get(launch.SERVERS, "")}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(folder):
    """Gives the port."""
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    port, log = free_port(), folder / "log"
    (folder / "config").write_text(SERVER.format(port=port, folder=folder))
    if os.geteuid() == 0 and sys.platform == "linux":  # root's sshd needs the empty folder that its service would make
        Path("/run/sshd").mkdir(exist_ok=True)
    log.touch()
    with subprocess.Popen([SSHD, "-D", "-f", folder / "config", "-E", log]) as server:
        try:
            wait_for(lambda: server.poll() is not None or "listening" in log.read_text())
            assert server.poll() is None, log.read_text()
            yield port
        finally:
            server.terminate()

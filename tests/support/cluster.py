"""A real one-node Slurm, in a temporary folder and on loopback."""

import contextlib
import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from troubles import wait_for

SEARCHED = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
SETTINGS = """
ClusterName=gm
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2000
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=task=1
JobAcctGatherParams=OverMemoryKill
KillWait=5
NodeName=node NodeHostname={host} NodeAddr={address} CPUs=4 RealMemory=8000
PartitionName=main Nodes=node Default=YES State=UP
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@contextlib.contextmanager
def running_cluster():
    tools = {name: shutil.which(name, path=SEARCHED) for name in ("munged", "slurmctld", "slurmd", "sbatch")}
    if not all(tools.values()):
        pytest.skip("needs Slurm: Debian's slurmctld, slurmd, slurm-client and munge")
    prefix, host, address = _loopback_host()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # short enough for sockets
        _configure(folder, host, address)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SQUEUE_", "SCANCEL_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(_daemon(folder, tools["munged"], "--foreground", f"--socket={folder}/munge.socket", *files))
        wait_for((folder / "munge.socket").exists)
        daemons = [
            stack.enter_context(_daemon(folder, *prefix, tools["slurmctld"], "-D")),
            stack.enter_context(_daemon(folder, *prefix, tools["slurmd"], "-D", "-N", "node")),
        ]
        wait_for(lambda: any(d.poll() is not None for d in daemons) or slurm("sinfo", "-h", "-o", "%T") == "idle")
        assert all(daemon.poll() is None for daemon in daemons), (folder / "log").read_text()
        sockets = [found for daemon in daemons for found in psutil.Process(daemon.pid).net_connections()]
        assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} == {address}
        try:
            yield
        finally:
            slurm("scancel", "--partition=main")
            wait_for(lambda: not slurm("squeue", "--noheader"))


def _loopback_host():
    """Slurm listens where the host's name points. If that is not loopback, the daemons get a name of their own."""
    with contextlib.suppress(OSError):
        address = socket.gethostbyname(socket.gethostname())
        if ipaddress.ip_address(address).is_loopback:
            return [], socket.gethostname().partition(".")[0], address
    prefix = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("Slurm would listen beyond loopback: this host's name does not resolve to it")
    return prefix, "localhost", "127.0.0.1"


def _configure(folder, host, address):
    folder.chmod(0o755)
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    with socket.create_server((address, 0)) as first, socket.create_server((address, 0)) as second:
        ports = [server.getsockname()[1] for server in (first, second)]
    text = SETTINGS.format(host=host, address=address, ports=ports, user=getpass.getuser(), folder=folder)
    (folder / "slurm.conf").write_text(text)


@contextlib.contextmanager
def _daemon(folder, *command):
    with (folder / "log").open("ab") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait()

"""A Slurm of our own, all in one folder: a real one on loopback, or a scripted one."""

import getpass
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from support.network import Host
from support.project import until

NODES = ("n1", "n2")
"""Two daemons on this one machine, so that a job can be tried again elsewhere."""
GPUS = 2

_CONF = """\
ClusterName=private
SlurmctldHost={host}({address})
SlurmctldPort={port}
{binding}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
ReturnToService=2
KillWait={kill_wait}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
{nodes}
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


class Slurm:
    def __init__(self, folder, hosts):
        self.folder, self.hosts = Path(folder), hosts
        self.login, *self.nodes = hosts
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}

    def call(self, *argv):
        done = subprocess.run(
            [*self.hosts[self.login].prefix, *argv],
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            timeout=60,
        )
        return done.stdout

    def queue(self):
        """The ids of the jobs that have not ended."""
        return self.call("squeue", "--noheader", "--format=%i").split()

    def idle(self):
        return self.call("sinfo", "--noheader", "--Node", "--format=%T").split() == ["idle"] * len(self.nodes)


def script_slurm(folder, fates):
    """Puts the programs of scripted_slurm.py in `folder`. `fates` is by cell key."""
    source = Path(__file__).with_name("scripted_slurm.py").read_text()
    folder.mkdir(exist_ok=True)
    for name in ("sbatch", "squeue", "scancel", "sinfo", "scontrol"):
        (folder / name).write_text(f"#!{sys.executable} -IS\n{source}")
        (folder / name).chmod(0o755)
    (folder / "fates.json").write_text(json.dumps({f"-{key}-": each for key, each in fates.items()}))


def _free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextmanager
def _daemon(slurm, host, *argv):
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [*slurm.hosts[host].prefix, "setpriv", "--pdeathsig=TERM", *argv], env=os.environ | slurm.env, **quiet
    ) as process:
        try:
            yield
        finally:
            children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()
                for child in psutil.wait_procs(children, timeout=5)[1]:
                    child.kill()


@contextmanager
def private_slurm(folder, *, kill_wait, hosts=None):
    """On loopback, or on `hosts` of support.network, the first of which has the controller."""
    here = socket.gethostname().partition(".")[0]
    slurm = Slurm(folder, hosts or dict.fromkeys((here, *NODES), Host("127.0.0.1")))
    port, *ports = _free_ports(len(slurm.hosts))
    nodes = "\n".join(
        f"NodeName={name} NodeHostname={name if hosts else here} NodeAddr={slurm.hosts[name].address} "
        f"Port={own} CPUs=4 Gres=gpu:{GPUS}"
        for name, own in zip(slurm.nodes, ports, strict=True)
    )
    for name in ("state", *(f"spool-{node}" for node in slurm.nodes)):
        (slurm.folder / name).mkdir(parents=True)
    settings = {"host": slurm.login, "port": port, "user": getpass.getuser(), "kill_wait": kill_wait}
    settings["address"] = slurm.hosts[slurm.login].address
    settings["binding"] = "" if hosts else "CommunicationParameters=NoInAddrAny,NoCtldInAddrAny"
    (slurm.folder / "slurm.conf").write_text(_CONF.format(folder=slurm.folder, nodes=nodes, **settings))
    # Slurm wants a device file for each GPU, and only looks whether it is there.
    for index in range(GPUS):
        (slurm.folder / f"gpu{index}").symlink_to("/dev/null")
    (slurm.folder / "gres.conf").write_text(f"Name=gpu File={slurm.folder}/gpu[0-{GPUS - 1}]\n")
    with ExitStack() as stack:
        stack.enter_context(_daemon(slurm, slurm.login, "slurmctld", "-D", "-c"))
        for node in slurm.nodes:
            stack.enter_context(_daemon(slurm, node, "slurmd", "-D", "-N", node))
        until(slurm.idle, 60)
        try:
            yield slurm
        finally:
            if jobs := slurm.queue():
                slurm.call("scancel", *jobs)
                until(lambda: not slurm.queue(), kill_wait + 30)

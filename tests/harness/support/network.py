"""Hosts with names and addresses of their own, in network namespaces that reach only each other."""

import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

INTERFACE = "fabric0"


@dataclass(frozen=True)
class Host:
    address: str
    prefix: tuple = ()
    """Runs a command there."""

    def run(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)


@contextmanager
def hosts(*names):
    """By name. The first has the switch. Each namespace ends with its last process."""
    with ExitStack() as stack:
        made = {}
        for number, name in enumerate(names, 1):
            script = f"hostname {name}; ip link set lo up; echo; exec cat"
            holder = subprocess.Popen(
                ["unshare", "--net", "--uts", "sh", "-ec", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            assert stack.enter_context(holder).stdout.readline()
            made[name] = host = Host(
                f"10.213.0.{number}", ("nsenter", f"--target={holder.pid}", "--net", "--uts")
            )
            if number == 1:
                host.run(f"ip link add {INTERFACE} type bridge")
            else:
                made[names[0]].run(
                    f"ip link add {name} type veth peer name {INTERFACE} netns {holder.pid}; "
                    f"ip link set {name} master {INTERFACE} up"
                )
            host.run(f"ip address add {host.address}/24 dev {INTERFACE}; ip link set {INTERFACE} up")
        yield made

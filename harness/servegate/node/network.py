"""The address of a node whose cell spans several, and whether the others can be reached from it."""

import socket
from collections.abc import Mapping

import psutil

from servegate.config.site import NAME, Site
from servegate.node.preflight import PreflightCheck
from servegate.record.verdict import Verdict, fault_error

_CONNECT_SECONDS = 10


def address(site: Site) -> str:
    """On the interface that the site names."""
    found = {
        name: each.address
        for name, addresses in psutil.net_if_addrs().items()
        for each in reversed(addresses)
        if each.family == socket.AF_INET
    }
    if site.node.interface not in found:
        cause = f"there is no interface {site.node.interface} with an IPv4 address"
        advice = f"Bring it up, or correct node.interface in {site.file or NAME}."
        raise fault_error(Verdict.NODE, cause, evidence=f"there are: {', '.join(found)}", advice=advice)
    return found[site.node.interface]


def check_reach(listeners: Mapping[str, tuple[str, int]]) -> PreflightCheck:
    """By each node's name, an address at which it listens."""
    for name, (host, port) in listeners.items():
        try:
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
        except OSError as error:
            text = f"node {name} cannot be reached at {host}:{port}: {error.strerror or error}"
            advice = (
                f"Check node.interface in {NAME}, and that no firewall closes node.ports between the nodes."
            )
            return PreflightCheck("network", False, text, advice)
    return PreflightCheck("network", True, f"{len(listeners)} nodes can be reached")

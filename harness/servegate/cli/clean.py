"""Remove the containers and processes that dead runs left behind.

Those of a live run, and those that servegate did not start, are never touched.
"""

import argparse
import os

from servegate import registry
from servegate.config.site import Site, load_site
from servegate.errors import InputError
from servegate.record.verdict import FaultError
from servegate.runtimes.orphans import find_servers, keepalives, my_kept, sweep, unjudged
from servegate.runtimes.process_tree import stop_processes
from servegate.text import escaped

_STOP_SECONDS = 300


def configure(parser: argparse.ArgumentParser) -> None:
    text = "also stop your servers from `serve` and --cell-keep"
    parser.add_argument("--kept", action="store_true", help=text)


def run(args: argparse.Namespace) -> int:
    site, servers = _site(), find_servers()
    keepers = {server: each for server, each in keepalives().items() if each.uids().real == os.getuid()}
    # A keep-alive process in another pid namespace cannot be signalled. It ends once its server has.
    elsewhere = [found for found in my_kept(servers, site) if found.tag.server not in keepers]
    kept = len({*keepers, *(found.tag.server for found in elsewhere)})
    if kept and args.kept:
        print(f"stopping kept servers: {kept}", flush=True)
        stop_processes(list(keepers.values()), _STOP_SECONDS)
        for found in elsewhere:
            found.stop(found.tag.grace_seconds)
    elif kept:
        print(f"kept servers that stay up: {kept}; --kept stops them")
    if not sweep(site, lambda text: print(text, flush=True)):
        print("no orphans")
    for found in unjudged(servers, site):
        why = (
            f"its run cannot be seen from here and has no lock in {site.node.locks}, so it may be alive; "
            "run `servegate clean` where that run was started"
        )
        print(escaped(f"leaving the {found.what} of {found.tag.cell} alone: {why}"))
    try:
        runtime = registry.runtime(site.runtime)
        (runtime if runtime.isolated else registry.runtime("docker")).check_daemon()
    except FaultError as error:
        print(f"containers were not looked at, since {error}")
    return 0


def _site() -> Site:
    """A broken site file must not keep a node from being cleaned."""
    try:
        return load_site()
    except InputError as error:
        print(f"servegate.toml is ignored, since {error}")
        return Site()

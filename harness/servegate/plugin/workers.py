"""What it takes for cells to run under pytest-xdist."""

import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple
from typing import Any

import psutil
import pytest

from servegate.gates.base import Case
from servegate.plugin.collection import Planned

_PLAN = "servegate_plan"


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def is_controller(config: pytest.Config) -> bool:
    return not is_worker(config) and getattr(config.option, "dist", "no") != "no" and bool(config.option.tx)


def configure(config: pytest.Config) -> None:
    """Keep each cell's tests on one worker. Both sides must be told: the controller alone does nothing."""
    option = config.option
    if is_worker(config):
        option.loadgroup = True
    elif is_controller(config):
        if option.cell_canary:
            raise pytest.UsageError("--cell-canary runs one cell before the others; leave out -n, or use -x")
        option.dist = "loadgroup"
        # A new worker would load the model again, and could turn a crash into a quiet pass.
        option.maxworkerrestart = "0"


def ask_for_plan(node: Any, take: Callable[[list[Planned]], None]) -> None:
    """xdist tells its controller only the tests' ids. `take` is called before it does, in another thread."""
    node.workerinput[_PLAN] = channel = node.gateway.newchannel()
    channel.setcallback(lambda sent: take([Planned(test, cell, Case(*case)) for test, cell, case in sent]))


def send_plan(config: pytest.Config, plan: Sequence[Planned]) -> None:
    if channel := getattr(config, "workerinput", {}).get(_PLAN):
        channel.send([(test.nodeid, test.cell, astuple(test.case)) for test in plan])


def hand_out_no_more(config: pytest.Config) -> None:
    """After a worker's death xdist would give its cell to another, to start and report a second time."""
    if session := config.pluginmanager.get_plugin("dsession"):
        session.triggershutdown()


def interrupt(config: pytest.Config) -> None:
    """Pass a signal on. Left to xdist, workers would be killed before their servers have stopped."""
    for worker in psutil.Process().children() if is_controller(config) else ():
        with suppress(psutil.Error):
            worker.send_signal(signal.SIGTERM)

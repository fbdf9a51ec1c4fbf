"""What it takes for cells to run under pytest-xdist."""

import signal
from contextlib import suppress

import psutil
import pytest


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


def hand_out_no_more(config: pytest.Config) -> None:
    """After a worker's death xdist would give its cell to another, to start and report a second time."""
    if session := config.pluginmanager.get_plugin("dsession"):
        session.triggershutdown()


def interrupt(config: pytest.Config) -> None:
    """Pass a signal on. Left to xdist, workers would be killed before their servers have stopped."""
    for worker in psutil.Process().children() if is_controller(config) else ():
        with suppress(psutil.Error):
            worker.send_signal(signal.SIGTERM)

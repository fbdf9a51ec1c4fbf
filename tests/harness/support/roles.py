"""Cells with roles: stand-in workers behind the engines' real routers, and behind a stand-in of ATOM's."""

import json
from contextlib import contextmanager

import psutil
import requests

from support.project import POINT, until
from support.standin import settings_env

ENDLESS = {"long": POINT | {"output": 200000}}


def roles(gpus=0, *, prefill=None, decode=None, router=None):
    """Each role's `standin` holds its own settings of the stand-in."""

    def role(standin=None, **fields):
        return {**({"gpus": gpus} if gpus else {}), "env": settings_env(**(standin or {})), **fields}

    return {"prefill": role(**(prefill or {})), "decode": role(**(decode or {})), "router": router or {}}


def by_test(run, cell):
    return {case["test"]: case for case in run.of(cell)}


def processes(project, key):
    return {each["name"]: each for each in project.result(key)["used"]["processes"]}


def midway(project, key, running, seconds=120):
    """Waits until the cell's last test has been at work for a moment."""
    path = project.results / project.id(key) / "result.json"

    def last_test_runs():
        assert running.poll() is None, running.stdout.read()
        result = json.loads(path.read_text()) if path.exists() else {}
        if not result.get("outcomes") or result["finished"]:
            return False
        return len(result["outcomes"]) == len(result["planned"]) - 1

    until(last_test_runs, seconds)
    until(lambda: "(exclusive)" in path.with_name("debug.log").read_text().rpartition(": passed: ")[2])


def decoding(project, key, count=2):
    """Waits until SGLang's decode worker has so many requests."""
    url = f"{processes(project, key)['decode']['url']}/v1/loads"
    until(lambda: requests.get(url, timeout=10).json()["loads"][0]["num_running_reqs"] == count)


def listener(project, key, name):
    """The process that has this worker's or router's port."""
    port = int(processes(project, key)[name]["url"].rpartition(":")[2])
    ours = (each for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port)
    return psutil.Process(next(ours).pid)


@contextmanager
def started(project, *arguments, **options):
    """A run that is ended if the test fails before it has waited for it."""
    process = project.start(*arguments, **options)
    try:
        yield process
    except BaseException:
        process.terminate()
        project.finish(process)
        raise

"""A server's processes end with it, however they have hidden."""

import psutil
import pytest

from servegate.config.site import Site
from servegate.runtimes import orphans
from servegate.runtimes.base import Tag
from servegate.runtimes.process import ProcessRuntime
from servegate.runtimes.process_tree import ProcessInstance

from support.project import until

HIDE = "env -i setsid sh -c 'echo $$ > {file}; exec sleep 100'"


@pytest.mark.parametrize(
    "script",
    [f"{HIDE} & exec sleep 100", f"({HIDE} >/dev/null 2>&1 &); exec sleep 100", f"{HIDE} & exit 1"],
    ids=["child", "daemon", "child of a crashed server"],
)
def test_a_process_with_a_new_session_and_no_environment_is_stopped(tmp_path, script):
    (file := tmp_path / "pid").touch()
    server = ProcessInstance("server", ["sh", "-c", script.format(file=file)], {}, tmp_path / "log")
    pid = int(until(file.read_text))
    server.stop(5)
    until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE, 10)


@pytest.mark.parametrize(("grace", "seconds"), [("1.5", 1.5), ("", 60), ("nan", 60)])
def test_an_orphan_gets_its_own_cells_time_to_stop(tmp_path, monkeypatch, grace, seconds):
    tag = Tag(tmp_path.name, "a-b", "nobody", grace)
    server, given = ProcessInstance("server", ["sleep", "100"], tag.env, tmp_path / "log"), []
    try:
        (found,) = until(lambda: [each for each in ProcessRuntime.servers() if each.tag == tag])
    finally:
        server.stop(5)
    monkeypatch.setattr(orphans, "find_servers", lambda **_: [])
    monkeypatch.setattr(orphans, "orphans", lambda *_: [orphans.Found(found.tag, "processes", given.append)])
    orphans.sweep(Site(), print)
    assert given == [seconds]

"""What every runtime must do alike: start, logs, stop, kill, orphans, repro.sh, and what a container sees."""

import os
import re
import signal
from contextlib import suppress

import psutil
import pytest
import requests

from support.project import POINT, THEN_SERVE, until

pytestmark = pytest.mark.engines

CONTAINERS = ["docker", "podman", "rootless", "enroot"]
every_runtime = pytest.mark.parametrize("runtime", ["process", *CONTAINERS])
ENDLESS = {"long": POINT | {"requests": 100000}}
SECRET = "s3cret-of-the-site"
AWKWARD = "'quoted' $HOME ${PATH}\n\"second line\" "


def script(project, text, **fields):
    """A custom cell that runs this shell text, and then serves."""
    return project.cell(backend="custom", command=["sh", "-c", text + THEN_SERVE], rehearse=False, **fields)


def await_server(project, process, folder):
    """The one that the results in `folder` record."""

    def answers():
        assert process.poll() is None, process.stdout.read()
        with suppress(FileNotFoundError, TypeError, requests.ConnectionError):
            port = re.search(r"--port (\d+)", (folder / "repro.sh").read_text())[1]
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=30).ok

    until(answers, 240)


def at_work(project, key):
    process = project.start("run", *project.selection(key))
    await_server(project, process, project.results / project.id(key))
    return process


@every_runtime
def test_a_server_starts_logs_and_stops(on, runtime):
    project = on(runtime)
    # On SIGTERM it needs its files, and the time to read them.
    slow = "trap 'sleep 1; python3 -c \"import wave; print(wave.__name__, 6 * 7)\"; exit' TERM"
    told = f'printf "<%s>" "$AWKWARD" "$MY_SECRET"; echo to stderr >&2; {slow}{THEN_SERVE} & wait'
    site = project.root / "servegate.toml"
    site.write_text(f'secrets = ["MY_SECRET"]\n{site.read_text()}')
    project.write(
        sound=project.cell(),
        told=project.cell(
            backend="custom", command=["sh", "-c", told], env={"AWKWARD": AWKWARD}, rehearse=False
        ),
        dies=script(project, "seq 20000; echo the last words; exit 3"),
        absent=project.cell(backend="custom", command=["no-such-program"], rehearse=False),
        deaf=project.cell(
            backend="custom",
            command=["sh", "-c", f"trap '' TERM{THEN_SERVE} & while :; do sleep 1; done"],
            timeouts={"stop": 1},
            rehearse=False,
        ),
    )
    run = project.run(env={"MY_SECRET": SECRET})

    verdicts = {key: run.verdicts(key) for key in ("sound", "told", "dies", "absent", "deaf")}
    assert verdicts == {
        "sound": ["passed"],
        "told": ["passed"],
        "dies": ["crashed"],
        "absent": ["config"],
        "deaf": ["passed"],
    }
    assert project.result("sound")["used"]["runtime"] == project.runtime
    assert '"parsed": true' in (project.results / project.id("sound") / "rehearsal.log").read_text()
    assert "SIGTERM" not in str(project.result("sound")["notes"])
    assert [part in project.log("told") for part in (f"<{AWKWARD}><***>", "to stderr", "wave 42")] == [
        True
    ] * 3
    assert project.log("dies").endswith("20000\nthe last words\n")
    assert "code 3" in run.of("dies")[0].text
    assert "ignored SIGTERM" in str(project.result("deaf")["notes"])
    written = [path for path in project.root.rglob("*") if path.is_file()]
    assert [path for path in written if SECRET.encode() in path.read_bytes()] == []
    project.assert_clean()


@every_runtime
def test_a_killed_server_is_a_crash(on, runtime):
    project = on(runtime)
    project.write(a=project.cell(perf=ENDLESS, rehearse=False))
    process = at_work(project, "a")
    for pid in project.server_pids():
        os.kill(pid, signal.SIGKILL)
    (case,) = project.finish(process).cases
    assert (case["verdict"], "SIGKILL" in case.text) == ("crashed", True)
    project.assert_clean()


@every_runtime
def test_clean_removes_a_dead_runs_server_and_spares_a_live_ones(on, runtime):
    project = on(runtime)
    project.write(a=project.cell(perf=ENDLESS, rehearse=False))
    process = at_work(project, "a")
    project.servegate("clean")
    assert project.server_pids()
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    # Any run of another test may sweep it first.
    assert project.servegate("clean").status == 0
    project.assert_clean()


@every_runtime
def test_repro_sh_starts_the_server_alone_from_a_moved_folder(on, runtime):
    project = on(runtime)
    (template := project.root / "it's a.jinja").write_text("the template")
    inside = template if runtime == "process" else "/etc/chat template"
    project.write(a=script(project, f'cat "{inside}"', mounts=[f"{template.name}:{inside}"]))
    assert project.run().status == 0
    moved = (project.results / project.id("a")).rename(project.root / "down loaded")
    if runtime != "process":
        template.unlink()
    process = project.start(program=("bash", moved / "repro.sh"))
    try:
        await_server(project, process, moved)
    finally:
        for pid in project.server_pids():
            psutil.Process(pid).terminate()
    assert "the template" in process.communicate(timeout=60)[0]
    project.assert_clean()


@pytest.mark.parametrize("runtime", CONTAINERS)
def test_a_container_sees_its_mounts_the_sites_settings_and_only_its_gpus(on, runtime):
    site = 'mounts = ["shared:/mnt/shared"]\nlimits = {nofile = 4000}\nenv = {A = "site", B = "site"}'
    project = on(runtime, gpus=8, container=site)
    for folder in ("shared", "out"):
        (project.root / folder).mkdir()
        (project.root / folder).chmod(0o777)
    project.env["STANDIN_ENROOT_DEV"] = str(project.root / "node/dev")
    facts = (
        "$(ls /dev/dri) $A $B $(ulimit -n) $(ulimit -c) $PYTHONPATH $(touch /mnt/shared/x || echo read-only)"
    )
    cell = script(project, f"echo {facts} > /out/facts", mounts=["out:/out:rw"], env={"B": "cell"}, gpus=2)
    project.write(a=cell, misfit=script(project, "true", mounts=["cells.yaml:/opt/standin"]))
    run = project.run()
    assert (run.verdicts("a"), run.verdicts("misfit")) == (["passed"], ["config"])
    *nodes, rest = (project.root / "out/facts").read_text().split(" ", 2)
    assert [node[:7] for node in nodes] == ["renderD"] * 2
    assert rest == "site cell 4000 0 /opt/standin/modules read-only\n"
    project.assert_clean()


@pytest.mark.parametrize("runtime", CONTAINERS)
def test_a_hung_server_has_its_stacks_read_in_its_container(on, runtime):
    project = on(runtime)
    (spy := project.root / "py-spy").write_text(
        '#!/bin/sh\ntr "\\0" " " < "/proc/$4/cmdline"; ls /opt/standin\n'
    )
    spy.chmod(0o755)
    hangs = {"standin": {"fault": "freeze", "fault_after": 3}, "timeouts": {"stall": 3, "stop": 2}}
    project.write(a=project.cell(mounts=["py-spy:/usr/bin/py-spy"], rehearse=False, **hangs))
    assert project.run().verdicts("a") == ["hung"]
    stacks = [path.read_text() for path in project.results.glob("*/hang/stacks-*")]
    assert [text for text in stacks if "vllm serve" in text and "modules" in text]
    project.assert_clean()

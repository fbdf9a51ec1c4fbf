"""The fault matrix: each fault on a real container gives the right verdict and leaves nothing behind."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from support import fault_matrix
from support.fault_matrix import GPU_FAULT
from support.gpu_tree import GIB
from support.images import docker, standin_image
from support.project import POINT, Project, until

pytestmark = pytest.mark.engines

ENDLESS = {"long": POINT | {"output": 20000, "concurrency": [1, 2]}}


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("matrix"))
    cell = project.container
    project.write(
        **fault_matrix.cells(cell),
        no_program=cell(backend="custom", command=["no-such-program", "{port}"]),
        no_image=cell(image="127.0.0.1:1/absent:v1"),
    )
    return project, project.run()


@pytest.mark.parametrize(
    ("cell", "verdicts", "says"),
    [
        *fault_matrix.EXPECTED,
        ("no_program", ["config"], "no-such-program"),
        ("no_image", ["node"], "connection refused"),
    ],
)
def test_a_fault_gets_its_verdict_and_its_explanation(matrix, cell, verdicts, says):
    fault_matrix.assert_explained(*matrix, cell, verdicts, says)


def test_what_a_fault_leaves_to_read(matrix):
    fault_matrix.assert_recorded(*matrix)


def test_the_matrix_leaves_nothing(matrix):
    matrix[0].assert_clean()


def test_a_dirty_gpu_is_the_nodes_fault_and_its_holder_is_named(node):
    node.tree.set_holder(5, os.getpid(), 100 * GIB)
    cell = {"args": {"--gpu-memory-utilization": 0.88}, "timeouts": {"release": 1}}
    node.write(
        whole=node.container(gpus={"count": 8}, **cell), half=node.container(gpus={"count": 7}, **cell)
    )
    run = node.run()
    assert (run.verdicts("whole"), run.verdicts("half")) == (["node"], ["passed"])
    assert f"pid {os.getpid()}" in run.of("whole")[0].text
    assert node.log("whole") == ""
    assert 5 not in [gpu["index"] for gpu in node.result("half")["used"]["gpus"]]
    node.assert_clean()


def test_vram_that_is_never_released_is_the_nodes_fault(node):
    node.write(a=node.container(gpus={"count": 8}, standin={"start_s": 2}, timeouts={"release": 1}))
    process = node.start("run", *node.selection())
    until(lambda: node.log("a"))
    node.tree.set_vram_used(3, 200 * GIB)
    run = node.finish(process)
    assert (run.status, len(run.cases), node.result("a")["shutdown"]["verdict"]) == (1, 1, "node")
    assert "not released" in run.output
    node.assert_clean()


def test_fewer_gpus_than_the_site_expects_is_no_skip(tmp_path):
    project = Project(tmp_path, gpus=7, node="gpus = 8")
    project.write(a=project.container(gpus={"count": 8}))
    assert project.run().verdicts("a") == ["node"]


def test_an_unreachable_daemon_is_the_nodes_fault(project):
    project.write(a=project.container(), b=project.process())
    run = project.run(env={"DOCKER_HOST": f"unix://{project.root}/no.sock"})
    assert (run.verdicts("a"), run.verdicts("b")) == (["node"], ["passed"])
    assert "daemon cannot be reached" in run.output


@pytest.fixture
def small_disk(tmp_path):
    def mount(size):
        if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]).returncode:
            pytest.skip("needs to mount a tmpfs")
        return folder

    (folder := tmp_path / "small").mkdir()
    yield mount
    subprocess.run(["umount", "-q", folder])


def test_a_full_disk_is_found_before_the_start(project, small_disk):
    project.write(a=project.container())
    run = project.run(f"--cell-results={small_disk('1m')}", "--junitxml=results/junit.xml")
    assert run.verdicts("a") == ["node"]
    assert "disk" in run.cases[0].text
    project.assert_clean()


def test_a_disk_that_fills_midway_is_the_nodes_fault(project, small_disk):
    disk = small_disk("600m")
    project.write(a=project.container(standin={"start_s": 3, "fault": "flood", "fault_after": 3}))
    process = project.start(
        "run", *project.selection(), f"--cell-results={disk}", "--junitxml=results/junit.xml"
    )
    until(lambda: (disk / project.id("a") / "server.log").exists())
    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=1M"], capture_output=True)
    assert project.finish(process).verdicts("a") == ["node"]
    project.assert_clean()


def test_a_gigabyte_of_binary_log_leaves_memory_flat_and_junit_valid(project):
    def peak_of(megabytes):
        flood = {"fault": "flood", "fault_after": 3, "flood_mb": megabytes, "fault_line": GPU_FAULT}
        project.write(a=project.container(standin=flood))
        process, peak = project.start("run", *project.selection()), 0
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, watched.memory_info().rss)
            time.sleep(0.1)
        (case,) = project.finish(process).cases
        # The cause is the log's very last line.
        assert (case["verdict"], GPU_FAULT in case["evidence"]) == ("crashed", True)
        return peak

    small, large = peak_of(1), peak_of(1024)
    log = project.results / project.id("a") / "server.log"
    assert log.stat().st_size > 1e9
    assert large - small < 100e6
    assert (project.results / "junit.xml").stat().st_size < 100e3
    log.unlink()
    project.assert_clean()


def _measuring(project, *flags):
    """A run that is in the middle of its first cell's first point."""
    project.write(
        a=project.container(perf=ENDLESS, standin={"itl_ms": 20}),
        b=project.container(perf=ENDLESS, standin={"itl_ms": 20}),
    )
    process = project.start("run", *project.selection(), *flags)
    until(lambda: "Starting server on" in project.log("a") + project.log("b"))
    return process


@pytest.mark.parametrize("flags", [(), ("-n", "2")], ids=["alone", "xdist"])
@pytest.mark.parametrize("how", ["ctrl_c", "sigterm"])
def test_an_interrupt_stops_gracefully_and_still_writes_results(project, how, flags):
    process = _measuring(project, *flags)
    if how == "ctrl_c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.terminate()
    run = project.finish(process)
    assert run.status == 2
    assert [(case["verdict"], case.status) for case in run.cases] == [("cancelled", "error")] * 4
    assert all(project.result(cell)["finished"] for cell in "ab")
    assert "Shutting down" in project.log("a") + project.log("b")
    project.assert_clean()


def test_a_killed_workers_server_is_removed_and_its_test_is_red(project):
    process = _measuring(project, "-n", "1")
    (worker,) = psutil.Process(process.pid).children()
    worker.kill()
    run = project.finish(process)
    assert run.status == 1
    assert (run.cases[0]["verdict"], run.cases[0].status) == ("cancelled", "error")
    project.assert_clean()


@pytest.mark.parametrize("runtime", ["container", "process"])
@pytest.mark.parametrize("cleaner", ["clean", "run"])
def test_after_kill_9_only_our_orphans_are_removed(tmp_path, runtime, cleaner):
    dead, live = Project(tmp_path / "dead"), Project(tmp_path / "live")
    for each in (dead, live):
        cell = getattr(each, runtime)
        each.write(a=cell(perf=ENDLESS, standin={"itl_ms": 20}), quick=cell())
    stranger = docker("run", "-d", "--init", "--network=none", "--entrypoint=sleep", standin_image(), "300")
    doomed, survivor = (each.start("run", *each.selection("a")) for each in (dead, live))
    try:
        until(lambda: "Starting server on" in dead.log("a") and "Starting server on" in live.log("a"))
        doomed.kill()
        doomed.communicate()
        arguments = ["clean"] if cleaner == "clean" else ["run", *dead.selection("quick")]
        assert dead.servegate(*arguments).status == 0
        dead.assert_clean()
        assert survivor.poll() is None
        assert live.result("a")["outcomes"] == []
        assert docker("inspect", "--format={{.State.Running}}", stranger) == "true"
    finally:
        docker("rm", "-f", stranger)
        survivor.terminate()
        live.finish(survivor)
    assert dead.servegate("report", dead.results / dead.id("a"), "--exit-code").status == 1

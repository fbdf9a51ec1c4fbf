"""The fault matrix and the retries, in this process: on a fake runtime, by a fast clock."""

import os
from functools import partial

import pytest

from servegate import bundled
from servegate.catalog.load import load_catalog

from support import fake_runtime, fault_matrix
from support.clock import speed_up
from support.fault_matrix import GPU_FAULT, TWO_POINTS
from support.project import Run, read_junit

SPEED = 10


def fake_cell(project, **fields):
    # The limits that a cell must not reach, on a clock that runs fast.
    fields["timeouts"] = {"start": 120 * SPEED, "stall": 120 * SPEED} | fields.get("timeouts", {})
    return project.engine(rehearse=False, **fields)


def run_here(project, capfd, *flags):
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - project.env.keys():
            patch.delenv(name)
        for name, value in project.env.items():
            patch.setenv(name, value)
        patch.chdir(project.root)
        speed_up(patch, SPEED)
        # What a catalog may say is worked out once, and must not take in the fake.
        load_catalog()
        started = fake_runtime.install(patch)
        flags = ("--cell-runtime=fake", *project.selection(), *flags)
        status = pytest.main([*map(str, bundled.TESTS), "-pno:cacheprovider", *flags])
    assert all(instance.exit() for instance in started)
    assert project.held_locks() == []
    return Run(status, capfd.readouterr().out, read_junit(project.results / "junit.xml")), started


def test_each_fault_gets_its_verdict_and_its_explanation(project, capfd, subtests):
    cells = fault_matrix.cells(partial(fake_cell, project))
    cells["freeze"]["timeouts"]["stall"] *= SPEED
    project.write(**cells)
    run, started = run_here(project, capfd)
    assert (run.status, len(started)) == (1, len(cells))
    for cell, verdicts, says in fault_matrix.EXPECTED:
        with subtests.test(cell):
            fault_matrix.assert_explained(project, run, cell, verdicts, says)
    fault_matrix.assert_recorded(project, run)
    # The harness's own log goes to the cell's folder, and not into pytest's report.
    assert (
        "starting the server with fake: vllm serve"
        in (project.results / project.id("in_perf") / "debug.log").read_text()
    )
    assert "Captured log" not in run.output


def test_a_retry_is_spent_only_on_what_may_pass(project, capfd):
    crash = {"fault": "crash", "fault_after": 3, "fault_line": GPU_FAULT}
    cell = partial(fake_cell, project, perf=TWO_POINTS)
    project.write(
        once=cell(standin=crash | {"fault_once": project.root / "once"}),
        always=cell(standin=crash),
        misconfigured=cell(args={"--no-such-flag": 1}),
    )
    run, started = run_here(project, capfd, "--cell-retries=1")
    assert [run.verdicts(key) for key in ("once", "always", "misconfigured")] == [
        ["flaky", "passed"],
        ["crashed", "crashed"],
        ["config", "config"],
    ]
    assert len(started) == 2 + 2 + 1

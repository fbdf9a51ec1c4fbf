"""`servegate submit` on a real Slurm, which has no accounting."""

import os
import re
import shutil
import signal

import pytest

from servegate.node.hostlist import hostnames

from support.project import POINT, Project, until
from support.slurm import private_slurm

CELLS = os.environ.get("SERVEGATE_TEST_CELLS", "container")
"""`process` runs these tests without a Docker daemon."""
ENDLESS = {"short": POINT, "long": POINT | {"output": 200000}}
HOSTILE = "<script>alert(1)</script> | `x` ::error::forged =cmd()"

pytestmark = [
    pytest.mark.engines,
    pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs slurmctld and slurmd"),
    *([pytest.mark.docker] if CELLS == "container" else []),
]


@pytest.fixture
def kill_wait():
    """Slurm's default."""
    return 30


@pytest.fixture
def slurm(tmp_path_factory, kill_wait):
    with private_slurm(tmp_path_factory.mktemp("slurm"), kill_wait=kill_wait) as running:
        yield running


@pytest.fixture
def project(tmp_path, slurm):
    # Jobs share a node, so that the cells run side by side and one can wait to be cancelled.
    project = Project(tmp_path, site="[slurm]\npoll = 0.3", node="share_during_perf = true")
    project.env |= slurm.env
    if CELLS == "process":
        project.env["DOCKER_HOST"] = f"unix://{tmp_path}/no-daemon"
    project.cell = getattr(project, CELLS)
    return project


def midway(project, key):
    """Waits until the cell's server has passed its first test, and gives its job's id and node."""
    until(lambda: project.log(key) and project.result(key)["outcomes"], 120)
    used = project.result(key)["used"]
    return used["slurm_job"], used["host"]


def assert_nothing_left(project, slurm):
    until(lambda: not slurm.queue(), 30)
    project.assert_clean(containers=CELLS == "container")


def test_four_cells_end_in_one_junit_file_one_summary_and_nothing_left(project, slurm):
    project.write(
        passes=project.cell(),
        regresses=project.cell(perf={"short": POINT | {"at_least": {"output_tok_s": 1e9}}}),
        crashes=project.cell(standin={"fault": "crash", "fault_after": 3, "fault_line": HOSTILE}),
        cancelled=project.cell(perf=ENDLESS),
    )
    summary = project.root / "summary.md"
    env = {"GITHUB_STEP_SUMMARY": str(summary), "GITHUB_ACTIONS": "true"}
    process = project.start("submit", *project.selection(), "--cell-strict", env=env)
    job, _ = midway(project, "cancelled")
    slurm.call("scancel", job)
    run = project.finish(process)

    assert run.status == 1
    assert [(case["verdict"], case.status) for case in run.cases] == [
        ("passed", "passed"),
        ("regressed", "failure"),
        ("crashed", "error"),
        ("passed", "passed"),
        ("cancelled", "error"),
    ]
    assert run.of("cancelled")[1]["cause"] == f"Slurm job {job} was cancelled"
    assert "removes what was left" not in run.output
    assert len({case["slurm_job"] for case in run.cases}) == 4
    assert list(project.results.rglob("*.xml")) == [project.results / "junit.xml"]
    text = summary.read_text()
    assert re.findall(r"(?m)^## .*", text) == ["## ❌ servegate: 3 of 4 cells red; 2 tests ungated"]
    assert HOSTILE in run.of("crashes")[0].text
    assert not re.search(r"(?m)^\s*::error::forged", run.output)
    assert_nothing_left(project, slurm)


@pytest.mark.parametrize("kill_wait", [3])
def test_a_server_that_outlasts_kill_wait_is_removed_by_a_job_of_its_own(project, slurm):
    project.write(stubborn=project.cell(perf=ENDLESS, standin={"fault": "ignore_sigterm"}))
    process = project.start("submit", *project.selection(), "--no-probe")
    job, node = midway(project, "stubborn")
    slurm.call("scancel", job)
    run = project.finish(process)
    assert run.verdicts("stubborn") == ["passed", "cancelled"]
    assert f"removes what was left on {node}" in run.output
    assert_nothing_left(project, slurm)


def test_a_job_whose_node_goes_down_runs_again_on_the_other(project, slurm):
    project.write(one=project.cell(perf=ENDLESS))
    process = project.start("submit", *project.selection(), "--no-probe")
    first, node = midway(project, "one")
    slurm.call("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    until(lambda: (project.results / project.id("one") / "attempts").exists())
    second, other = midway(project, "one")
    process.send_signal(signal.SIGINT)
    run = project.finish(process)
    assert run.status == 2
    assert other != node
    case = run.of("one")[1]
    assert (case["slurm_job"], case["cause"]) == (second, "the submission was interrupted")
    assert case["attempts"] == f"node on {node}: Slurm job {first} lost its node (NODE_FAIL)"
    assert_nothing_left(project, slurm)


def test_the_warning_before_the_time_limit_stops_a_job_in_good_order_for_a_later_submit(project, slurm):
    site = project.root / "servegate.toml"
    site.write_text(site.read_text().replace("[slurm]", "[slurm]\nmax_minutes = 1"))
    project.write(slow=project.cell(standin={"fault": "never_ready"}))
    command = ("submit", *project.selection(), "--no-probe")
    process = project.start(*command)
    (job,) = until(slurm.queue)
    process.kill()
    process.communicate()
    run = project.servegate(*command)
    assert run.status == 1
    assert [case["cause"] for case in run.cases] == [f"Slurm job {job} reached its time limit"]
    assert "JobState=FAILED" in slurm.call("scontrol", "show", "job", job)
    assert_nothing_left(project, slurm)


def test_gpus_are_asked_of_slurm(project, slurm):
    project.write(fits=project.cell(gpus={"count": 2}), too_big=project.cell(gpus={"count": 8}))
    run = project.servegate("submit", *project.selection(), "--no-probe")
    # Slurm's two are only names, as the job's own check of the hardware finds.
    assert (run.verdicts("fits"), run.verdicts("too_big")) == (["skipped"], ["config"])
    job = slurm.call("scontrol", "show", "job", run.of("fits")[0]["slurm_job"])
    assert "gpu:2" in job
    assert "Requeue=0" in job
    assert "Requested node configuration is not available" in run.of("too_big")[0].text


def test_a_job_longer_than_its_partition_allows_is_config_at_once(project, slurm):
    slurm.call("scontrol", "update", "partitionname=main", "maxtime=5")
    project.write(long=project.cell())
    run = project.servegate("submit", *project.selection(), "--no-probe")
    assert run.verdicts("long") == ["config"]
    assert "PartitionTimeLimit" in run.of("long")[0].text
    assert slurm.queue() == []


def test_a_job_stays_on_the_listed_nodes_of_the_sites_partition(project, slurm):
    site = project.root / "servegate.toml"
    site.write_text(site.read_text().replace("[slurm]", '[slurm]\npartition = "main"\nnodelist = "n[2]"'))
    project.write(one=project.cell(gpus={"count": 1}))
    run = project.servegate("submit", *project.selection(), "--no-probe")
    assert [(case["verdict"], case["node"]) for case in run.cases] == [("skipped", "n2")]


def test_lists_of_nodes_are_read_as_slurm_reads_them(slurm):
    for hosts in ("n1", "a,b c", "gpu[01-04,07],login1", "n[8-11]", "n[098-101]", "r[1-2]n[1,3]"):
        assert hostnames(hosts) == set(slurm.call("scontrol", "show", "hostnames", hosts).split()), hosts

"""Retries, repeats, `repro`, and servers that are kept."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess

import psutil
import pytest
import requests

from servegate.node.gpus import GIB
from servegate.runtimes.orphans import keepalives

from support.project import POINT, Project, until

pytestmark = pytest.mark.engines

TWO_POINTS = {"short": POINT | {"concurrency": [1, 2]}}


def test_only_faults_that_may_not_recur_are_retried(project):
    once = {"fault": "crash", "fault_after": 3, "fault_once": project.root / "once"}
    project.write(
        once=project.process(perf=TWO_POINTS, standin=once),
        always=project.process(standin={"fault": "exit_start"}),
        certain=project.process(
            standin={
                "fault": "exit_start",
                "fault_line": "mla_gluon[bh16bn128] requires batch_size=1, got 128",
            }
        ),
        slow=project.process(perf={"short": POINT | {"at_least": {"output_tok_s": 1e9}}}),
    )
    run = project.run("--cell-retries=2")
    cells = ("once", "always", "certain", "slow")
    assert [run.verdicts(cell) for cell in cells] == [
        ["flaky", "passed"],
        ["crashed"],
        ["crashed"],
        ["regressed"],
    ]
    assert [len(project.result(cell)["attempts"]) for cell in cells] == [1, 2, 0, 0]
    assert (run.status, run.of("once")[0].status) == (1, "error")
    first_try = project.results / project.id("once") / "attempts" / "1"
    assert json.loads((first_try / "result.json").read_text())["outcomes"][0]["verdict"] == "crashed"
    assert (first_try / "server.log").stat().st_size
    assert (first_try / "repro.sh").exists()
    assert project.servegate("repro", first_try).verdicts("once") == ["passed"]
    project.assert_clean(containers=False)


def test_repeats_give_a_failure_rate(project):
    project.write(a=project.process(standin={"fault": "exit_start", "fault_once": project.root / "once"}))
    run = project.run("--cell-repeat=3")
    assert run.verdicts("a") == ["crashed", "passed", "passed"]
    assert "1 of 3" in run.output
    for source in (project.results, project.results / project.id("a")):
        report = project.finish(project.start("report", source, "--exit-code"))
        assert (report.status, "1 of 3" in report.output) == (1, True)


def test_lf_reruns_only_the_failed_cells(project):
    once = {"fault": "exit_start", "fault_once": project.root / "once"}
    project.write(fine=project.process(), once=project.process(standin=once))
    assert project.run().status == 1
    run = project.run("--lf")
    assert (run.status, run.verdicts("fine"), run.verdicts("once")) == (0, [], ["passed"])


def test_repro_needs_only_the_artifacts(tmp_path):
    there, here = Project(tmp_path / "there"), Project(tmp_path / "here")
    there.write(a=there.container(perf=TWO_POINTS))
    there.run("--cell-set", "args.--max-num-seqs=7")
    before = there.result("a")
    artifacts = shutil.move(there.results / there.id("a"), here.root / "downloaded artifacts")
    shutil.rmtree(there.root)
    # The branch has moved on since.
    here.checkpoint("acme/tiny", "b" * 40)
    here.model = there.model
    run = here.servegate("repro", artifacts, "--test=short-c2")
    after = here.result("a")
    assert (run.status, [case["concurrency"] for case in run.cases]) == (0, ["2"])
    for field in ("image_digest", "revision", "env", "seed", "overridden"):
        assert after["used"][field] == before["used"][field]
    assert after["used"]["argv"][-2:] == ["--max-num-seqs", "7"]
    assert here.servegate("repro", artifacts, "--test=short-c3").status == 4


def test_the_printed_command_and_the_script_both_reproduce_a_failure(project):
    line = "boom `touch pwned` $(touch pwned) 'x'"
    project.write(a=project.container(standin={"fault": "exit_start", "fault_line": line}))
    command = project.run().cases[0]["repro"].split()
    project.catalog.unlink()
    assert project.servegate(*command[1:]).verdicts("a") == ["crashed"]
    script = project.results / project.id("a") / "repro.sh"
    done = subprocess.run([script], cwd=project.root, capture_output=True, text=True, timeout=120)
    assert (done.returncode, line in done.stdout + done.stderr) == (1, True)
    assert not (project.root / "pwned").exists()


def test_a_command_with_a_relative_path_is_reproduced_from_another_folder(tmp_path):
    there, here = Project(tmp_path / "there"), Project(tmp_path / "here")
    cell = there.process()
    (there.root / "serve.sh").write_text('exec "$@"')
    there.write(a=cell | {"command": ["sh", "serve.sh", *cell["command"]]})
    assert there.run().status == 0
    there.catalog.unlink()
    assert here.servegate("repro", there.results / there.id("a")).verdicts("a") == ["passed"]
    assert str(there.root / "serve.sh") in (there.results / there.id("a") / "repro.sh").read_text()


def test_the_command_that_a_failed_serve_prints_runs(project):
    project.write(a=project.process(standin={"fault": "exit_start"}))
    served = project.servegate("serve", project.id("a"), f"--cell-catalog={project.catalog}")
    command = served.output.rpartition("servegate repro")[2].split()
    assert (served.status, project.servegate("repro", *command).verdicts("a")) == (1, ["crashed"])


def test_the_command_that_a_users_failed_test_prints_runs(project):
    project.write(a=project.process(perf={}))
    (project.root / "test_mine.py").write_text("def test_it(server): assert False")
    (case,) = project.run("test_mine.py").cases
    assert project.servegate(*shlex.split(case["repro"])[1:]).verdicts("a") == ["regressed"]


OWN_TESTS = """
import pytest

@pytest.mark.parametrize("said", ["5", "6"])
def test_sum(server, said): assert server.chat("What is 2 + 3?") == said

def test_point(perf_point):
    perf_point.require("limits")
    assert perf_point.perf.requests > 1000
"""


def test_own_tests_are_reproduced_with_the_shipped_ones_or_alone(project):
    project.write(a=project.process())
    (tests := project.root / "test_mine.py").write_text(OWN_TESTS)
    first = project.run("--own-tests", tests, "-n", "1")
    assert first.verdicts("a") == ["passed", "regressed", "passed", "regressed"]
    assert 'classname="tests.perf.test_perf"' in (project.results / "junit.xml").read_text()
    folder = shutil.copytree(project.results / project.id("a"), project.root / "kept")
    again = project.servegate("repro", folder)
    assert [(each.name, each.status) for each in again.cases] == [(e.name, e.status) for e in first.cases]
    one = project.servegate(*shlex.split(first.cases[1]["repro"])[1:])
    assert [(case.name, case.status) for case in one.cases] == [(first.cases[1].name, "failure")]
    tests.unlink()
    elsewhere = project.servegate("repro", folder)
    assert (elsewhere.status, "test_mine.py: no such file" in elsewhere.output) == (4, True)


def test_the_users_addopts_change_neither_the_selection_nor_a_reproduction(project):
    project.write(a=project.process(perf={}), b=project.process())
    (project.root / "test_mine.py").write_text("def test_it(server): assert server.cell.env['A'] == 'ini'")
    addopts = f"{' '.join(project.selection('b'))} --cell-set=env.A=ini -k other"
    (project.root / "pytest.ini").write_text(f"[pytest]\naddopts = {addopts}")
    first = project.servegate("run", "--own-tests=.", f"--cell={project.id('a')}", "--cell-set=env.A=own")
    folder = project.results / project.id("a")
    for run in (first, project.servegate("repro", folder)):
        assert (run.verdicts("a"), run.verdicts("b")) == (["regressed"], [])
    assert "has the tests test_mine.py::test_it" in project.servegate("repro", folder, "--test=it").output


def test_the_script_tells_how_to_run_an_own_test_on_its_server(project):
    project.write(a=project.process())
    (project.root / "test_mine.py").write_text(OWN_TESTS)
    assert project.run("--own-tests=test_mine.py", "-k", "test_point").verdicts("a") == ["regressed"]
    folder = shutil.copytree(project.results / project.id("a"), project.root / "FOLDER")
    (words,) = re.findall(r"#   servegate (.*)", (folder / "repro.sh").read_text())
    server = project.start(program=[folder / "repro.sh"])
    try:
        until(lambda: _answers(words.rpartition("=")[2]))
        assert project.servegate(*words.split()).verdicts("a") == ["passed", "regressed"]
        assert len(project.starts()) == 2
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.communicate()


def test_a_kept_servers_lease_lasts_until_its_vram_is_free(tmp_path):
    node = Project(tmp_path, gpus=1, node="lease_wait = 1\nkeep = 600")
    node.write(a=node.process(gpus={"count": 1}), b=node.process(gpus={"count": 1}))
    assert node.servegate("serve", node.id("a"), f"--cell-catalog={node.catalog}").status == 0
    server = psutil.Process(node.starts()[0]["pid"])
    (keeper,) = [each for each in keepalives().values() if str(node.root) in each.cmdline()[-1]]
    node.tree.set_vram_used(0, 200 * GIB)
    keeper.terminate()
    until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
    (blocked,) = node.servegate("run", *node.selection("b")).cases
    node.tree.set_vram_used(0, 0)
    assert f"the kept server of {node.id('a')}" in blocked.text
    node.assert_clean(containers=False)


def _answers(url):
    try:
        return requests.get(f"{url}/health", timeout=5).ok
    except requests.ConnectionError:
        return False


@pytest.mark.parametrize("runtime", ["container", "process"])
def test_a_served_cell_stays_up_and_holds_its_gpus_until_it_is_dismissed(tmp_path, runtime):
    node = Project(tmp_path, gpus=8, node="lease_wait = 1")
    node.write(a=getattr(node, runtime)(gpus={"count": 8}), b=node.process(gpus={"count": 1}))
    served = node.servegate("serve", node.id("a"), f"--cell-catalog={node.catalog}")
    url = served.output.split()[-1]
    try:
        assert (served.status, _answers(url)) == (0, True)
        assert node.servegate("clean").status == 0
        (blocked,) = node.servegate("run", *node.selection("b")).cases
        assert (blocked["verdict"], node.id("a") in blocked.text, _answers(url)) == ("node", True, True)
    finally:
        node.servegate("clean", "--kept")
    assert not _answers(url)
    assert node.servegate("run", *node.selection("b")).status == 0
    node.assert_clean()


def test_a_kept_server_goes_when_its_lease_expires(tmp_path):
    project = Project(tmp_path, node="keep = 6")
    project.write(a=project.container())
    run = project.run("--cell-keep")
    assert (run.status, len(project.containers())) == (0, 1)
    until(lambda: not project.containers())
    project.assert_clean()

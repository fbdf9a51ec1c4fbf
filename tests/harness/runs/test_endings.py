"""Runs that end early still account for every test, once."""

import json
import os
import signal

import psutil
import pytest

from support.project import POINT, until

COMMON = {"cell", "verdict", "gate", "image", "repro"}
ENDLESS = {"long": POINT | {"concurrency": [1, 2], "requests": 100000}}


def test_a_killed_workers_cell_is_not_started_again_and_every_test_is_reported(project):
    gate = project.root / "go"
    waiting = project.process()
    waiting["command"] = [
        "sh",
        "-c",
        f'until [ -e {gate} ]; do sleep 0.1; done; exec "$@"',
        "sh",
        *waiting["command"],
    ]
    doomed = project.process(perf={"long": ENDLESS["long"] | {"concurrency": [1, 2, 3]}})
    project.write(doomed=doomed, waiting=waiting | {"perf": {"short": POINT | {"concurrency": [1, 2]}}})
    process = project.start("run", *project.selection(), "-n", "2")
    (start,) = until(project.starts)
    psutil.Process(start["pid"]).parent().kill()
    gate.touch()
    run = project.finish(process)
    assert (run.status, run.verdicts("doomed"), run.verdicts("waiting")) == (
        1,
        ["cancelled"] * 3,
        ["passed"] * 2,
    )
    assert [(case["test"], case.status) for case in run.of("doomed")] == [
        (f"long-c{n}", "error") for n in "123"
    ]
    assert all(case.properties.keys() >= COMMON for case in run.cases)
    assert len(project.starts()) == 2
    project.assert_clean(containers=False)


@pytest.mark.parametrize("flags", [(), ("-n", "1")], ids=["alone", "xdist"])
@pytest.mark.parametrize("when", ["collection", "other_test"])
@pytest.mark.engines
def test_ctrl_c_before_any_cell_is_an_interruption(project, when, flags):
    project.write(a=project.process())
    pause = "pathlib.Path('paused').touch(); time.sleep(60)"
    body = pause if when == "collection" else f"def test_slow(): {pause}"
    (project.root / "test_slow.py").write_text(f"import pathlib, time\n{body}\n")
    process = project.start("run", *project.selection("a"), "test_slow.py", "--no-loadscope-reorder", *flags)
    until((project.root / "paused").exists)
    os.killpg(process.pid, signal.SIGINT)
    run = project.finish(process, timeout=100)
    assert (run.status, "Traceback" in run.output, "INTERNALERROR" in run.output) == (2, False, False)
    assert {case["cause"] for case in run.of("a")} <= {"the run was interrupted"}
    assert run.verdicts("a") == [each["verdict"] for each in project.result("a")["outcomes"]] == ["cancelled"]
    project.assert_clean(containers=False)


def test_ctrl_c_ends_a_users_test_that_waits_for_a_quiet_node(project):
    project.write(a=project.process(perf=ENDLESS), b=project.process(perf={}))
    (project.root / "test_mine.py").write_text(
        "import pathlib, time\n"
        "def test_first(server): pathlib.Path('up').touch()\n"
        "def test_pause(cell):\n"
        "    while not pathlib.Path('go').exists(): time.sleep(0.05)\n"
        "def test_second(server): pass\n"
    )
    junit = project.root / "mine"
    mine = project.start("run", *project.selection("b"), "test_mine.py", f"--cell-results={junit}")
    until((project.root / "up").exists)
    measuring = project.start("run", *project.selection("a"))
    try:
        until(lambda: any("alone" in text and '"admitted":true' in text for text in _tickets(project)))
        (project.root / "go").touch()
        until(lambda: any("work of" in text and '"admitted":false' in text for text in _tickets(project)))
        mine.send_signal(signal.SIGINT)
        run = project.finish(mine, results=junit, timeout=60)
    finally:
        measuring.terminate()
        project.finish(measuring)
    assert (run.status, run.verdicts("b")) == (2, ["passed", "passed", "cancelled"])
    project.assert_clean(containers=False)


def _tickets(project):
    return [path.read_text() for path in (project.root / "locks").glob("quiet-*.lock")]


def test_results_that_cannot_be_written_are_red_without_a_traceback(project):
    project.write(a=project.process())
    run = project.run(f"--cell-results={project.catalog}")
    assert (run.status, "cannot write the junit file" in run.output, project.starts()) == (1, True, [])
    assert json.loads(project.catalog.read_text())["cells"]
